import pytest

import levsgl
from levsgl.training.arguments import TrainingArguments
from levsgl.workflows.train import train
from tests.support.data import COLOUR_QUESTION


@pytest.mark.parametrize("architecture", ["gemma3-multimodal", "gemma4", "lfm2", "phi"])
def test_trained_adapter_loads_and_changes_both_exits(
    tiny_model_directory, colour_task_path, tmp_path, architecture
):
    items = levsgl.read_tasks(colour_task_path)[:60]
    arguments = TrainingArguments(max_steps=12, batch_size=8, learning_rate=0.01)
    result = train(
        items, tmp_path / "out", arguments, model=tiny_model_directory(architecture), device="cpu"
    )
    assert sum(result.losses[-1]) < sum(result.losses[0])
    request = ("today red", {"colour": COLOUR_QUESTION})
    with (
        levsgl.load(
            tiny_model_directory(architecture), calibration=False, device="cpu"
        ) as base_decider,
        levsgl.load(tmp_path / "out", calibration=False, device="cpu") as decider,
    ):
        results = [decider.system_one(*request, effort=effort) for effort in ("low", "high")]
        results.append(base_decider.system_one(*request))
    assert len({round(result.probabilities["colour"]["red"], 4) for result in results}) == 3
