"""SIGKILL or a full disk during a command leaves every stored file whole."""

import itertools
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import levsgl
from levsgl.cli.main import main
from levsgl.evaluation.runs import read_run
from levsgl.training.storage import read_state
from levsgl.utils.files import read_json
from tests.support.faults import run_with_fault
from tests.support.profiles import get_fits, write_task

KILLED = -signal.SIGKILL


@pytest.fixture
def options(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task(Path("colour.jsonl"), "colour", 24)
    write_task(Path("shade.jsonl"), "shade", 12)
    return [f"--model={tiny_model_directory()}", "--device=cpu"]


@pytest.fixture
def train_command(options):
    """The command that adds a second stage to the finished run in `adapter`."""
    command = ["train", "colour.jsonl", *options, "--out=adapter", "--max-steps=1", "--rank=2"]
    command += ["--batch-size=2"]
    assert main(command) == 0
    Path("costs.json").write_text('{"colour": {"red": {"blue": 5}}}')
    return [*command, "--costs=costs.json", "--tuning-steps=1"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def assert_write_error(outcome, name):
    exit_status, errors = outcome
    assert exit_status == 1
    assert errors.splitlines()[-1].startswith("levsgl: cannot write")
    assert name in errors.splitlines()[-1] and "File too large" in errors


def test_interrupted_calibrate_keeps_the_profile_and_releases_its_lock(options, tmp_path):
    options += ["--out=profile.json", "--save=run.jsonl"]
    assert main(["calibrate", "colour.jsonl", *options]) == 0
    assert main(["eval", "shade.jsonl", *options[:2], "--save=run.jsonl"]) == 0
    files, command = read_files("."), ["calibrate", "shade.jsonl", *options]
    assert run_with_fault(command, tmp_path, max_file_bytes=300, is_killed=True)[0] == KILLED
    assert run_with_fault(command, tmp_path, kill_at_rename=0)[0] == KILLED
    assert_write_error(run_with_fault(command, tmp_path, max_file_bytes=300), "profile.json")
    assert read_files(".") == files
    assert main(command) == 0
    assert len(get_fits(levsgl.Profile.load("profile.json"))) == 2


def test_interrupted_eval_keeps_the_saved_answers_and_resumes(options, tmp_path):
    command = ["eval", "colour.jsonl", *options, "--save=run.jsonl"]
    assert run_with_fault(command, tmp_path, max_file_bytes=100, is_killed=True)[0] == KILLED
    assert not Path("run.jsonl").exists()
    assert run_with_fault(command, tmp_path, max_file_bytes=1500, is_killed=True)[0] == KILLED
    answers_after_kill = read_run("run.jsonl")[1]
    assert_write_error(run_with_fault(command, tmp_path, max_file_bytes=2500), "run.jsonl")
    assert 0 < len(answers_after_kill) < len(read_run("run.jsonl")[1]) < 24
    assert main(command) == 0
    answers = read_run("run.jsonl")[1]
    assert len(answers) == 24
    assert answers_after_kill == {key: answers[key] for key in answers_after_kill}


def test_train_killed_before_each_rename_leaves_whole_files_and_resumes(train_command, tmp_path):
    shutil.copytree("adapter", "initial")
    profile = levsgl.Profile.load("adapter/calibration.json")
    for rename_index in itertools.count():
        shutil.rmtree("adapter")
        shutil.copytree("initial", "adapter")
        exit_status, _ = run_with_fault(train_command, tmp_path, kill_at_rename=rename_index)
        assert read_state(Path("adapter"), torch.device("cpu"))["losses"]
        assert load_file("adapter/adapter_model.safetensors")
        assert all(map(read_json, Path("adapter").glob("*.json")))
        assert profile in map(levsgl.Profile.load, Path("adapter").glob("calibration*.json"))
        if exit_status != KILLED:
            break
        assert main(train_command) == 0
        with levsgl.load("adapter", device="cpu") as decider:
            assert {x.effort for x in decider.profile.calibrations} == {"low", "high", "auto"}
    assert (exit_status, rename_index > 4) == (0, True)


def test_train_interrupted_inside_a_write_changes_no_file(train_command, tmp_path):
    files = read_files("adapter")
    outcome = run_with_fault(train_command, tmp_path, max_file_bytes=2000, is_killed=True)
    assert outcome[0] == KILLED
    assert_write_error(run_with_fault(train_command, tmp_path, max_file_bytes=2000), "training.pt")
    assert read_files("adapter") == files
    assert list(Path("adapter").glob(".*.tmp")) == []


def test_export_to_a_full_disk_leaves_no_directory(trained_adapter, tmp_path):
    command = ["export", trained_adapter[0], "--out=merged"]
    assert_write_error(run_with_fault(command, tmp_path, max_file_bytes=10_000), "merged")
    assert list(tmp_path.iterdir()) == []
