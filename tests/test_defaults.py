"""Stored work selects its model and format, and is never applied to other label codes."""

import json
import shutil
from pathlib import Path

import pytest

import levsgl
from levsgl.calibration.profile import read_shipped_profiles
from levsgl.cli.main import main
from levsgl.defaults import CPU_TRAINING_MODEL, DEFAULT_REVISIONS, select_model
from levsgl.models.checkpoint import CheckpointSettings, open_checkpoint
from levsgl.models.identity import ModelIdentity
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import build_questions_first_format, load_format
from tests.support.data import COLOUR_QUESTION, write_json_lines

RELEASED_FORMAT = load_format("default-0.1")
NEGATED_QUESTION = {"type": "choice", "criteria": {"not important": None, "not sure": None}}
QUESTIONS = {"triage": NEGATED_QUESTION, "colour": COLOUR_QUESTION}


def test_released_default_format_keeps_its_identity():
    assert RELEASED_FORMAT.identity == "default@124ae32c6599" != load_format("default").identity


@pytest.mark.parametrize(
    ("model", "stored_fields", "expected"),
    [
        (None, {}, ("old/model", "abc")),
        ("old/model", {}, ("old/model", "abc")),
        ("named/model", {}, ("named/model", None)),
        (None, {"model": "directory"}, ("new/model", None)),
        (None, {"is_verified": False}, ("new/model", None)),
    ],
)
def test_stored_identity_selects_its_model_unless_one_is_named(model, stored_fields, expected):
    identity = ModelIdentity(**{"model": "old/model", "revision": "abc"} | stored_fields)
    assert select_model(model, None, [None, identity], "new/model") == expected


def test_released_default_model_keeps_its_format_and_shipped_profile(
    tiny_model_directory, monkeypatch
):
    revision = DEFAULT_REVISIONS[CPU_TRAINING_MODEL]
    monkeypatch.setattr("levsgl.models.checkpoint.hash_weight_files", lambda _: revision)
    [profile] = [x for x in read_shipped_profiles() if x.identity.model == CPU_TRAINING_MODEL]
    with levsgl.load(tiny_model_directory(), device="cpu") as decider:
        assert (decider.profile, decider.identity.format) == (profile, RELEASED_FORMAT.identity)


@pytest.mark.parametrize(
    ("stored_format", "format_name"),
    [
        (RELEASED_FORMAT, None),
        (RELEASED_FORMAT, "default"),
        (build_questions_first_format(RELEASED_FORMAT), None),
        (build_questions_first_format(RELEASED_FORMAT), "questions-first"),
    ],
)
def test_profile_selects_its_version_of_a_format(tiny_model_directory, stored_format, format_name):
    checkpoint = open_checkpoint(str(tiny_model_directory()))
    identity = checkpoint.build_identity(checkpoint.create_prompt_builder(stored_format))
    options = {"calibration": levsgl.Profile(identity=identity, calibrations=[]), "device": "cpu"}
    with levsgl.load(tiny_model_directory(), prompt_format=format_name, **options) as decider:
        assert decider.prompt_builder.format == stored_format
    with levsgl.load(
        tiny_model_directory(), prompt_format=format_name or stored_format, device="cpu"
    ) as decider:
        assert decider.with_profile(options["calibration"]).prompt_builder.format == stored_format
    with pytest.raises(levsgl.CalibrationError, match="the prompt format"):
        levsgl.load(tiny_model_directory(), prompt_format="sglang", **options)


def test_work_for_other_weights_selects_nothing(tiny_model_directory):
    fields = {"format": RELEASED_FORMAT.identity, "engine": "cpu, bfloat16"}
    identity = ModelIdentity(model="old/model", revision="abc", **fields)
    with levsgl.load(tiny_model_directory(), device="cpu", stored_work=identity) as decider:
        assert decider.identity.format == load_format("default").identity
        assert decider.identity.precision == "float32"


def test_work_on_revised_codes_is_redone_and_other_work_is_kept(
    tiny_model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    labels = [
        {"triage": "not sure", "colour": "red"},
        {"triage": "not important", "colour": "blue"},
    ]
    rows = [{"state": f"{i}", "questions": QUESTIONS, "labels": labels[i % 2]} for i in range(40)]
    write_json_lines(Path("task.jsonl"), rows)
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    options = [f"--model={tiny_model_directory()}", "--device=cpu"]
    calibrate = ["calibrate", "task.jsonl", "--out=profile.json", "--save=run.jsonl", *options]
    batch = ["batch", "task.jsonl", "--questions=questions.json", "--out=out.csv", *options]
    with monkeypatch.context() as patch:
        patch.setattr(
            PromptBuilder, "checks_codes", property(lambda _: False, lambda *_: None), False
        )
        assert main([*calibrate, "--format=default-0.1"]) == 0
        assert main([*batch, "--column=state", "--format=default-0.1"]) == 0
    profile_text = Path("profile.json").read_text()
    Path("profile.json").write_text(profile_text.replace('codes": true', 'codes": false'))

    def get_calibration_kind(name):
        with levsgl.load(
            tiny_model_directory(), calibration="profile.json", device="cpu"
        ) as decider:
            return decider.system_one("text", {name: QUESTIONS[name]}).answers[name].x_calibration

    assert get_calibration_kind("colour") == "labels"
    with pytest.raises(levsgl.CalibrationError, match=r"'triage'.*recalibrate"):
        get_calibration_kind("triage")
    assert main([*batch, "--column=state"]) != 0
    assert "answers to triage used label codes" in capsys.readouterr().err
    line_count = len(Path("run.jsonl").read_text().splitlines())
    assert main([*calibrate, "--sample=30"]) == 0
    assert len(Path("run.jsonl").read_text().splitlines()) == line_count + 30
    assert "Discarded the stored fit of 'triage'" in capsys.readouterr().out
    assert get_calibration_kind("triage") == "labels"


def test_weights_trained_by_the_release_keep_their_codes(tiny_model_directory, tmp_path):
    directory = shutil.copytree(tiny_model_directory(), tmp_path / "model")
    settings = CheckpointSettings(format=RELEASED_FORMAT)
    (directory / "levsgl.json").write_text(settings.model_dump_json(exclude_defaults=True))
    with levsgl.load(directory, device="cpu") as decider:
        result = decider.partitioned("key").system_one("text", {"q": NEGATED_QUESTION})
    assert result.trace.branches[0].codes == [" Important", " Sure"]
