"""Opens the files that levsgl 0.1.0 wrote (see `write_fixtures.py`) and expects its results."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import levsgl
from levsgl.cli.main import main
from levsgl.decider import Decider
from levsgl.training.arguments import TrainingArguments
from levsgl.training.examples import BatchSampler
from levsgl.training.export import export
from levsgl.workflows.train import train

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
QUESTIONS = json.loads((FIXTURE_DIRECTORY / "questions.json").read_text())
OPTIONS = [
    "rows.csv",
    "--questions=questions.json",
    "--column=text",
    "--model=model",
    "--device=cpu",
    "--format=format.toml",
    "--calibration=profile.json",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


@pytest.fixture
def requested_states(monkeypatch):
    """The states of all `system_one` calls, in call order."""
    states, system_one = [], Decider.system_one

    def record_state(self, state, *args, **kwargs):
        states.append(state)
        return system_one(self, state, *args, **kwargs)

    monkeypatch.setattr(Decider, "system_one", record_state)
    return states


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def change_rope_theta():
    config = json.loads(Path("model/config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 500.0
    Path("model/config.json").write_text(json.dumps(config))


def test_certified_profile_and_prompt_format_reproduce_the_released_answer():
    with levsgl.load(
        "model", calibration="profile.json", prompt_format="format.toml", device="cpu"
    ) as decider:
        result = decider.system_one("item red", {"q": QUESTIONS["colour"] | {"x_coverage": 0.8}})
    answer, expected = result.answers["q"], EXPECTED_RESULTS["answer"]
    assert answer.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
    assert (answer.x_set, result.x_calibrated) == (expected["x_set"], True)


def test_profile_round_trip_is_byte_identical():
    levsgl.Profile.load("profile.json").save("copy.json")
    assert Path("copy.json").read_text() == Path("profile.json").read_text()


@pytest.mark.parametrize("effort", ["low", "high"])
def test_adapter_applies_its_settings_and_profile(effort):
    with levsgl.load("adapter", device="cpu") as decider:
        result = decider.system_one("item red", QUESTIONS, effort=effort)
    assert result.probabilities["colour"] == pytest.approx(EXPECTED_RESULTS[effort], abs=1e-4)
    assert result.x_calibrated


def test_adapter_exports_with_its_profile():
    for effort, directory in zip(("high", "low"), export("adapter", "export"), strict=True):
        with levsgl.load(directory, device="cpu") as decider:
            result = decider.system_one("item red", QUESTIONS)
        assert result.probabilities["colour"] == pytest.approx(EXPECTED_RESULTS[effort], abs=1e-4)
        assert result.x_calibrated


def test_saved_run_resumes_without_requests_and_then_detects_config_change(
    requested_states, capsys
):
    command = ["eval", *OPTIONS, "--save=run.jsonl", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["macro"] == pytest.approx(
        EXPECTED_RESULTS["metrics"]
    )
    assert requested_states == []
    change_rope_theta()
    assert main(command) == 1
    assert "was saved with the model config" in capsys.readouterr().err


def test_cached_run_is_moved_to_the_platform_cache_and_resumed(requested_states, monkeypatch):
    monkeypatch.setattr("levsgl.evaluation.runs.LEGACY_CACHE_DIRECTORY", Path("cache"))
    assert [main(["eval", *OPTIONS]) for _ in range(2)] == [0, 0]
    assert (requested_states, list(Path("cache").iterdir())) == ([], [])
    change_rope_theta()
    assert main(["eval", *OPTIONS]) == 0
    assert len(requested_states) == 40


def test_interrupted_batch_resumes_at_the_first_missing_row(requested_states):
    assert main(["batch", *OPTIONS, "--out=interrupted.csv"]) == 0
    rows, expected_rows = read_csv("interrupted.csv"), read_csv("finished.csv")
    assert set(requested_states) - {"-"} == {row["text"] for row in expected_rows[25:]}
    for row, expected_row in zip(rows, expected_rows, strict=True):
        expected_probability = float(expected_row.pop("colour.probability"))
        assert float(row.pop("colour.probability")) == pytest.approx(expected_probability, abs=1e-3)
        assert row == expected_row


def test_interrupted_training_resumes_to_the_released_losses(monkeypatch):
    steps, get_batch = [], BatchSampler.get_batch
    monkeypatch.setattr("levsgl.training.trainer.has_native_cpu_bfloat16", lambda: False)
    monkeypatch.setattr(
        BatchSampler, "get_batch", lambda self, i: steps.append(i) or get_batch(self, i)
    )
    items = levsgl.read_tasks("rows.csv", questions="questions.json", column="text")
    arguments = TrainingArguments(max_steps=6, rank=2, batch_size=4, learning_rate=0.02)
    losses = train(items, "interrupted", arguments, model="model", device="cpu").losses
    assert steps == [3, 4, 5]
    assert losses == [pytest.approx(pair, abs=1e-3) for pair in EXPECTED_RESULTS["losses"]]
    change_rope_theta()
    with pytest.raises(levsgl.DataError, match="was trained with the model config"):
        train(items, "interrupted", arguments, model="model", device="cpu")
