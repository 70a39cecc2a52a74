import pytest

import levsgl
from levsgl.display import terminal


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("labels", "(calibrated on its labels)"),
        ("general", "(general calibration only)"),
        ("none", "(not calibrated)"),
        (None, "(calibration unknown)"),
    ],
)
def test_displays_show_calibration_kind_and_profile_id(architecture, expected, capsys):
    result = levsgl.Result(
        model="model",
        answers={"q": levsgl.NoulAnswer(noul=0.7, x_calibration=architecture)},
        usage={"input_tokens": 3, "output_tokens": 0},
        x_profile_id="0123abcd",
    )
    terminal.show_result(result)
    for output in (capsys.readouterr().out, result._repr_html_()):
        assert expected in output
        assert "profile 0123abcd" in output
