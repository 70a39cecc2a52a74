import json
import subprocess
import sys

import pytest

import levsgl
from tests.support.data import NOUL
from tests.support.models import ARCHITECTURES

SOURCE = f"""
import json, sys
import levsgl
from levsgl.cli.startup import defer_dependency_imports

answers = []
for model in sys.argv[1:]:
    with defer_dependency_imports():
        decider = levsgl.load(model, calibration=False, device="cpu")
    with decider:
        answers.append(decider.system_one("A text.", {NOUL}).nouls["q"].noul)
print(json.dumps([answers, "IPython" in sys.modules]))
"""


def test_every_family_answers_the_same_with_deferred_imports(tiny_model_directory):
    directories, expected_answers = list(map(tiny_model_directory, ARCHITECTURES)), []
    for directory in directories:
        with levsgl.load(directory, calibration=False, device="cpu") as decider:
            expected_answers.append(decider.system_one("A text.", NOUL).nouls["q"].noul)
    output = subprocess.check_output([sys.executable, "-c", SOURCE, *directories], timeout=300)
    answers, has_imported_ipython = json.loads(output)
    assert answers == pytest.approx(expected_answers, abs=1e-5)
    assert not has_imported_ipython
