"""Trains on labelled items, and writes a calibrated adapter that `levsgl.load` opens."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import RootModel

from levsgl.calibration.per_question import MIN_STATE_COUNT
from levsgl.data.tasks import TaskItem
from levsgl.defaults import FormatSource, get_default_training_model, select_format, select_model
from levsgl.errors import DataError, ModelError
from levsgl.evaluation.calibration_result import CalibrationResult
from levsgl.models.checkpoint import SETTINGS_FILE_NAME, CheckpointSettings, open_checkpoint
from levsgl.models.decision_checkpoints import READOUT_FILE_NAME
from levsgl.models.device import select_device
from levsgl.models.identity import ModelIdentity
from levsgl.models.registry import find_model_family
from levsgl.models.weights import load_config
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.request import Effort
from levsgl.training.arguments import TrainingArguments
from levsgl.training.examples import BatchSampler
from levsgl.training.losses import CostMatrices
from levsgl.training.storage import STATE_FILE_NAME, lock_run_directory, read_identity, read_state
from levsgl.training.trainer import Trainer
from levsgl.utils.files import read_model, read_text, write_atomically
from levsgl.workflows.exit_calibration import calibrate_exits, check_no_added_fits

_CHECKED_CODES_KEY = "the label codes"
_MAX_HELD_OUT_STATE_COUNT = 500


@dataclass(frozen=True)
class TrainingResult:
    losses: list[tuple[float, float]]
    """The cross-entropy of the low and the high exit at each step."""
    calibration: dict[Effort, CalibrationResult]
    """The efforts that this run calibrated. A stored calibration of the same weights is kept."""
    notes: list[str]
    """What happened to the stored profile."""


def train(
    items: Sequence[TaskItem],
    output_directory: str | Path,
    arguments: TrainingArguments | None = None,
    *,
    model: str | Path | None = None,
    evaluation: Sequence[TaskItem] = (),
    prompt_format: FormatSource = None,
    device: str | None = None,
    replace: bool = False,
) -> TrainingResult:
    """Train both exits, then calibrate each. The same call resumes an interrupted run.

    `evaluation` holds the items that the result will be evaluated on; none may be trained on.
    `replace` allows further steps that invalidate fits added to the directory's profile.
    """
    arguments, output_directory = arguments or TrainingArguments(), Path(output_directory)
    torch_device = select_device(device)
    _check_no_overlap(items, evaluation)
    if (
        output_directory.exists()
        and not (output_directory / STATE_FILE_NAME).exists()
        and (output_directory.is_file() or any(output_directory.glob("[!.]*")))
    ):
        raise DataError(
            f"{output_directory} exists and is not a training run; choose another --out"
        )
    training_items, held_out_items = _split_items(items, arguments)
    costs = _read_costs(arguments.costs, items) if arguments.costs else None
    default_model = get_default_training_model(torch_device.type)
    stored_identity, checks_codes = _read_stored_settings(output_directory)
    base_checkpoint = open_checkpoint(*select_model(model, None, [stored_identity], default_model))
    config = load_config(base_checkpoint)
    if base_checkpoint.base:
        raise ModelError(
            f"{base_checkpoint.name} is an adapter; train on its base, or on its levsgl export"
        )
    if base_checkpoint.readout_token_ids:
        raise ModelError(
            f"cannot train {base_checkpoint.name}: {READOUT_FILE_NAME} replaces its LM head"
        )
    if not find_model_family(config):
        raise ModelError(
            f"the embedded engine has no early exit for this {config.model_type} model"
        )
    exit_depth = arguments.exit_depth or config.num_hidden_layers // 2
    if not 0 < exit_depth < config.num_hidden_layers:
        raise ModelError(
            f"exit_depth must be from 1 to {config.num_hidden_layers - 1}, not {exit_depth}"
        )
    prompt_builder = base_checkpoint.create_prompt_builder(
        select_format(prompt_format, base_checkpoint, [stored_identity]).flatten()
    )
    prompt_builder.checks_codes &= checks_codes
    batches = BatchSampler(
        training_items,
        prompt_builder,
        config.max_position_embeddings,
        arguments.batch_size,
        arguments.seed,
    )
    text_token_ids = (
        prompt_builder.chat_template.prompt_tokenizer.encode(read_text(arguments.text))
        if arguments.text
        else ()
    )
    item_fields = [
        [i.state, [q.fingerprint() for q in i.questions.values()], i.targets] for i in items
    ]
    job = asdict(arguments) | {
        "text": _hash_value(text_token_ids),
        "the data": _hash_value(item_fields),
        _CHECKED_CODES_KEY: prompt_builder.checks_codes or None,
    }
    # The second stage may be added to a finished run.
    del job["costs"], job["tuning_steps"]

    identity = base_checkpoint.build_identity(prompt_builder)
    supervised_step_count = arguments.max_steps or 2 * batches.steps_per_epoch
    with lock_run_directory(output_directory):
        trainer = Trainer(
            base_checkpoint, torch_device, arguments, exit_depth, output_directory, job, identity
        )
        if len(trainer.losses) < trainer.count_steps(supervised_step_count, costs) and not replace:
            check_no_added_fits(output_directory, held_out_items)
        trainer.fit(batches, supervised_step_count, text_token_ids, costs)
        losses = trainer.losses
        del trainer
        settings = CheckpointSettings(
            format=prompt_builder.format,
            exit_depth=exit_depth,
            has_checked_codes=prompt_builder.checks_codes,
        )
        write_atomically(
            output_directory / SETTINGS_FILE_NAME, settings.model_dump_json(indent=1, by_alias=True)
        )
        calibration = calibrate_exits(output_directory, held_out_items, device)
    return TrainingResult(losses, calibration.fits, calibration.notes)


def _read_stored_settings(output_directory: Path) -> tuple[ModelIdentity | None, bool]:
    """Return the identity of the run to resume, if any, and whether its label codes are checked."""
    if not (output_directory / STATE_FILE_NAME).exists():
        return None, True
    state = read_state(output_directory, select_device("cpu"))
    return read_identity(state, ""), bool(state["job"].get(_CHECKED_CODES_KEY))


def _check_no_overlap(items: Sequence[TaskItem], evaluation: Sequence[TaskItem]) -> None:
    items_by_state = {item.state_key: item for item in items}
    if overlapping_pairs := [
        (item, items_by_state[item.state_key])
        for item in evaluation
        if item.state_key in items_by_state
    ]:
        evaluation_item, training_item = overlapping_pairs[0]
        raise DataError(
            f"{len(overlapping_pairs)} evaluation states are also training states, such as "
            f"{evaluation_item.task} item {evaluation_item.id} and {training_item.task} item "
            f"{training_item.id}; remove them from one side"
        )


def _split_items(
    items: Sequence[TaskItem], arguments: TrainingArguments
) -> tuple[list[TaskItem], list[TaskItem]]:
    state_keys = sorted({item.state_key for item in items})
    if len(state_keys) < 2 * MIN_STATE_COUNT:
        raise DataError(
            f"{len(state_keys)} labelled states are too few; training needs {2 * MIN_STATE_COUNT}"
        )
    if not 0 < arguments.held_out < 1:
        raise DataError(f"held_out must be between 0 and 1, not {arguments.held_out}")
    held_out_count = min(
        max(MIN_STATE_COUNT, int(arguments.held_out * len(state_keys))), _MAX_HELD_OUT_STATE_COUNT
    )
    held_out_keys = set(random.Random(arguments.seed).sample(state_keys, held_out_count))
    training_items = [item for item in items if item.state_key not in held_out_keys]
    return training_items, [item for item in items if item.state_key in held_out_keys]


def _read_costs(path: str, items: Sequence[TaskItem]) -> CostMatrices:
    costs = read_model(RootModel[dict[str, dict[str, dict[str, float]]]], path, "cost matrix").root
    valid_options = {
        (name, option) for i in items for name, q in i.questions.items() for option in q.options
    }
    for name, cost_matrix in costs.items():
        predicted_options = [option for row in cost_matrix.values() for option in row]
        for option in [*cost_matrix, *predicted_options]:
            if (name, option) not in valid_options:
                raise DataError(f"{path}: no question {name!r} has an option {option!r}")
    return costs


def _hash_value(value: object) -> str:
    return hashlib.sha256(format_as_line(value, (",", ":")).encode()).hexdigest()
