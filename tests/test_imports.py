"""Which dependencies each entry point imports."""

import subprocess
import sys

import pytest

REQUIRES_LAZY_IMPORTS = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.mark.parametrize(
    ("statement", "deferred_modules"),
    [
        ("import levsgl", {"numpy", "pydantic", "sglang", "torch"}),
        ("import levsgl.cli.script", {"numpy", "pydantic", "sglang", "torch"}),
        (
            "import levsgl; levsgl.testing.FakeDecider({'q': True})"
            ".system_one('a', {'q': levsgl.Noul(instructions='?')})",
            {"torch", "transformers"},
        ),
        pytest.param(
            "import levsgl; levsgl.calibrate",
            {"scipy", "sklearn", "torch"},
            marks=REQUIRES_LAZY_IMPORTS,
        ),
        pytest.param(
            "import levsgl; levsgl.evaluate",
            {"scipy", "sklearn", "torch"},
            marks=REQUIRES_LAZY_IMPORTS,
        ),
    ],
)
def test_large_dependencies_are_imported_on_first_use(statement, deferred_modules):
    command = [sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"]
    imported_modules = subprocess.check_output(command, text=True, timeout=120).split()
    assert deferred_modules.isdisjoint(imported_modules)
