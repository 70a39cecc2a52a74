import shutil
from dataclasses import replace
from functools import partial

import pytest

import levsgl
from levsgl.workflows.train import train


def test_train_rejects_evaluation_overlap_and_unrelated_output_directory(
    tiny_model_directory, colour_task_path, tmp_path
):
    items = levsgl.read_tasks(colour_task_path)
    with pytest.raises(levsgl.DataError, match="1 evaluation states are also training states"):
        train(
            items,
            tmp_path / "out",
            evaluation=[replace(items[0], state=items[0].state.upper() + "!")],
        )
    with pytest.raises(levsgl.DataError, match="not a training run"):
        train(items, tiny_model_directory())


def test_train_rerun_keeps_added_fits_and_further_steps_need_replace(
    trained_adapter, tiny_model_directory, colour_task_path, tmp_path
):
    directory = shutil.copytree(trained_adapter[0], tmp_path / "adapter")
    items, profile_path = levsgl.read_tasks(colour_task_path), directory / "calibration.json"
    with levsgl.load(directory, device="cpu") as decider:
        profile = levsgl.calibrate(decider, items[:60], certify=0.5, out=profile_path).profile
    assert profile.depends_on_precision
    run_training = partial(train, items, directory, model=tiny_model_directory(), device="cpu")
    result = run_training(trained_adapter[1])
    assert (result.calibration, result.notes[0][:27]) == ({}, "Kept the stored calibration")

    (tmp_path / "costs.json").write_text('{"colour": {"red": {"blue": 5}}}')
    arguments = replace(trained_adapter[1], costs=str(tmp_path / "costs.json"), tuning_steps=1)
    with pytest.raises(levsgl.CalibrationError, match="added after training"):
        run_training(arguments)
    with levsgl.load(directory, device="cpu") as decider:
        assert decider.profile == profile

    assert run_training(arguments, replace=True).calibration.keys() == {"low", "high", "auto"}
    assert levsgl.Profile.load(directory / f"calibration.{profile.id}.json") == profile
