from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import levsgl
from levsgl.training import trainer
from levsgl.training.arguments import TrainingArguments
from levsgl.training.examples import BatchSampler
from levsgl.training.losses import compute_exit_logprobs
from levsgl.workflows.train import train
from tests.support.data import (
    COLOUR_QUESTION,
    STATE,
    generate_colour_rows,
    generate_prose,
    write_json_lines,
)


def test_training_reduces_loss_and_calibrates_both_exits(trained_adapter, tmp_path):
    losses = torch.tensor(trained_adapter[2].losses)
    assert (losses[-10:].mean(0) < 0.5 * losses[:10].mean(0)).all()
    items = levsgl.read_tasks(
        write_json_lines(tmp_path / "new.jsonl", generate_colour_rows(40, seed=2))
    )
    with levsgl.load(trained_adapter[0]) as decider:
        for effort in ("low", "high"):
            assert levsgl.evaluate(decider, items, effort=effort).macro["accuracy"] > 0.9
            assert decider.system_one(STATE, {"q": COLOUR_QUESTION}, effort=effort).x_calibrated
            untrained_question = {"q": COLOUR_QUESTION | {"instructions": "Which shade?"}}
            answer = decider.system_one(STATE, untrained_question, effort=effort).answers["q"]
            assert answer.x_calibration == "general"


def test_microbatch_losses_match_full_batch(
    tiny_model_directory, colour_task_path, tmp_path, monkeypatch
):
    padded_token_counts = []

    def run_training(max_tokens):
        def record_exits(model, microbatch, exit_depth):
            padded_token_counts.append(
                len(microbatch) * max(example.prompt.length for example in microbatch)
            )
            return compute_exit_logprobs(model, microbatch, exit_depth)

        monkeypatch.setattr("levsgl.training.trainer.has_native_cpu_bfloat16", lambda: False)
        monkeypatch.setattr("levsgl.training.trainer.compute_exit_logprobs", record_exits)
        monkeypatch.setattr("levsgl.training.trainer._MAX_MICROBATCH_TOKENS", {"cpu": max_tokens})
        items, output_directory = levsgl.read_tasks(colour_task_path), tmp_path / str(max_tokens)
        return train(
            items,
            output_directory,
            TrainingArguments(max_steps=5),
            model=tiny_model_directory(),
            device="cpu",
        ).losses

    microbatch_losses = run_training(200)
    assert max(padded_token_counts) <= 200
    torch.testing.assert_close(microbatch_losses, run_training(10_000), atol=1e-3, rtol=0)


@pytest.mark.parametrize("failure_step", [3, 8])
def test_resumed_training_matches_uninterrupted_training(
    tiny_model_directory, colour_task_path, tmp_path, monkeypatch, failure_step
):
    (tmp_path / "text.txt").write_text(generate_prose(400))
    (tmp_path / "costs.json").write_text('{"colour": {"red": {"blue": 5}}}')
    arguments = TrainingArguments(
        max_steps=6,
        tuning_steps=4,
        text=str(tmp_path / "text.txt"),
        costs=str(tmp_path / "costs.json"),
    )
    items, get_batch = levsgl.read_tasks(colour_task_path), BatchSampler.get_batch

    def run_training(name, arguments=arguments):
        return train(
            items, tmp_path / name, arguments, model=tiny_model_directory(), device="cpu"
        ).losses

    expected_losses = run_training("uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(
            BatchSampler,
            "get_batch",
            lambda self, step: get_batch(self, step) if step < failure_step else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            run_training("resumed")
    with pytest.raises(levsgl.DataError, match="rank changed"):
        run_training("resumed", replace(arguments, rank=4))
    monkeypatch.setattr(
        BatchSampler,
        "get_batch",
        lambda self, step: get_batch(self, step) if step >= failure_step else 1 / 0,
    )
    assert run_training("resumed") == expected_losses
    expected_weights, actual_weights = (
        load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(expected_weights, actual_weights)
