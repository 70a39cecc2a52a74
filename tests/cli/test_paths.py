import os
import shlex
from pathlib import Path

import pytest

from levsgl.cli.main import build_parser, main
from levsgl.cli.paths import check_output_paths


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("model", "adapter"):
        Path(directory).mkdir()
    for name in (
        *("rows.csv", "q.json", "profile.json", "run.jsonl", "format.toml", "out.csv.resume"),
        *("model/config.json", "model/calibration.json", "model/run.jsonl"),
    ):
        Path(name).write_text(f"content of {name}")
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path": "model"}')
    Path("symbolic.csv").symlink_to("rows.csv")
    Path("dangling.html").symlink_to("new.jsonl")
    Path("linked").symlink_to(tmp_path)
    os.link("rows.csv", "hard.csv")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "eval rows.csv --report rows.csv",
        "eval rows.csv --report symbolic.csv",
        "eval symbolic.csv --report rows.csv",
        "eval rows.csv --report hard.csv",
        "eval rows.csv --report linked/model/../rows.csv",
        "eval q.json rows.csv --save rows.csv",
        "eval rows.csv --against run.jsonl --save run.jsonl",
        "eval rows.csv --against run.jsonl --report run.jsonl",
        "eval rows.csv --calibration profile.json --report profile.json",
        "eval rows.csv --format format.toml --report format.toml",
        "eval rows.csv --model model --report model/config.json",
        "eval rows.csv --model adapter --report model/config.json",
        "batch rows.csv --questions q.json --out q.json --overwrite",
        "batch rows.csv --questions q.json --out hard.csv --overwrite",
        "batch rows.csv --questions out.csv.resume --out out.csv",
        "batch rows.csv --questions q.json --calibration profile.json --out profile.json",
        "calibrate rows.csv --questions q.json --out q.json",
        "calibrate rows.csv --calibration profile.json --out new.json --save profile.json",
        "train rows.csv --model model --out linked/model",
        "train rows.csv --costs model/calibration.json --out model",
        "export adapter --out adapter",
    ],
)
def test_output_onto_input_is_refused_before_any_work(command, capsys):
    expected_files = read_files()
    assert main(shlex.split(command)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "would overwrite" in line
    assert read_files() == expected_files


@pytest.mark.parametrize(
    "command",
    [
        "eval rows.csv --save run.jsonl --report run.jsonl",
        "eval rows.csv --save new.jsonl --report linked/new.jsonl",
        "eval rows.csv --save new.jsonl --report dangling.html",
        "calibrate rows.csv --out new.json --save new.json",
    ],
)
def test_two_outputs_at_one_path_are_refused(command, capsys):
    assert main(shlex.split(command)) == 1
    assert "are the same file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "calibrate rows.csv --calibration profile.json --out profile.json --save run.jsonl",
        "calibrate rows.csv --model model --out model/calibration.json",
        "eval rows.csv rows.csv --model model --save model/run.jsonl --report new.html",
        "batch rows.csv --questions q.json --out out.csv",
        "train rows.csv --model model --out adapter",
    ],
)
def test_profile_update_and_distinct_outputs_are_allowed(command):
    assert check_output_paths(build_parser().parse_args(shlex.split(command))) is None
