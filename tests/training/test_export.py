import json
import shutil

import pytest

import levsgl
from levsgl.training.arguments import TrainingArguments
from levsgl.training.export import export
from levsgl.training.losses import compute_exit_logprobs
from levsgl.workflows.train import train
from tests.support.data import (
    COLOUR_QUESTION,
    QUESTIONS,
    STATE,
    assert_close,
)
from tests.support.models import ReferenceModel


def test_low_effort_matches_truncated_export_and_uses_separate_cache(
    trained_adapter, exported_directories, batches
):
    with (
        levsgl.load(trained_adapter[0]) as decider,
        levsgl.load(exported_directories[1]) as truncated_decider,
    ):
        low_result, high_result = (
            decider.system_one(STATE, QUESTIONS, effort=effort) for effort in ("low", "high")
        )
        assert low_result.usage == high_result.usage
        ReferenceModel(exported_directories[0]).assert_matches(high_result)
        ReferenceModel(exported_directories[1]).assert_matches(low_result)
        assert_close(low_result, truncated_decider.system_one(STATE, QUESTIONS))
        assert truncated_decider.system_one(STATE, {"q": COLOUR_QUESTION}).x_calibrated
    score_examples = [example for example in batches.get_batch(0) if example.name == "mood"]
    exits = compute_exit_logprobs(ReferenceModel(exported_directories[0]).model, score_examples, 2)
    assert exits.low_logprobs[0].tolist() == pytest.approx(
        low_result.trace.branches[2].logprobs, abs=1e-3
    )
    assert exits.high_logprobs[0].tolist() == pytest.approx(
        high_result.trace.branches[2].logprobs, abs=1e-3
    )


def test_trained_hybrid_model_matches_its_export(tiny_model_directory, colour_task_path, tmp_path):
    train(
        levsgl.read_tasks(colour_task_path),
        tmp_path / "out",
        TrainingArguments(max_steps=2),
        model=tiny_model_directory("qwen3.5-multimodal"),
        device="cpu",
    )
    with levsgl.load(tmp_path / "out") as decider:
        ReferenceModel(export(tmp_path / "out", tmp_path / "export")[1]).assert_matches(
            decider.system_one(STATE, QUESTIONS, effort="low")
        )


def test_apus_checkpoint_uses_apus_prompt_format(tiny_model_directory, tmp_path):
    model_directory = shutil.copytree(tiny_model_directory("qwen3.5-multimodal"), tmp_path / "apus")
    (model_directory / "depth_config.json").write_text(
        json.dumps({"prompt_version": "jev.dynamic.prompt.v2", "exit_depth": 2, "full_depth": 4})
    )
    expected_options = [
        ("choice", list(QUESTIONS["team"]["criteria"].values())),
        ("noul", ["The stated proposition is true.", "The stated proposition is false."]),
        ("choice", QUESTIONS["mood"]["criteria"]),
    ]
    with levsgl.load(model_directory, calibration=False) as decider:
        result = decider.system_one({"text": "café"}, QUESTIONS, effort="low")
        with pytest.raises(levsgl.LimitError, match="allows 16"):
            decider.system_one(
                "x", {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(17)))}}
            )
    for branch, question, (primitive, descriptions) in zip(
        result.trace.branches, QUESTIONS.values(), expected_options, strict=True
    ):
        labels = list("ABC"[: len(descriptions)])
        task = {
            "primitive": primitive,
            "instructions": question["instructions"],
            "criteria": [
                {"label": label, "description": description}
                for label, description in zip(labels, descriptions, strict=True)
            ],
        }
        user_message = f'Shared state:\n{{"text": "café"}}\n\n{json.dumps(task, sort_keys=True)}\n'
        user_message += f"Return only the selected letter: {', '.join(labels)}.\nAnswer:"
        assert result.trace.prompt(branch).endswith(
            f"user\n{user_message}<|im_end|>\n<|im_start|>assistant\n"
        )
        assert branch.codes == labels
    ReferenceModel(export(model_directory, tmp_path / "export")[1]).assert_matches(result)
