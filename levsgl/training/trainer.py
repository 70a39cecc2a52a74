"""The optimisation loop, with a checkpoint from which a later run resumes exactly."""

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from transformers import PreTrainedModel

from levsgl.errors import DataError, ModelError
from levsgl.models.checkpoint import Checkpoint
from levsgl.models.device import has_native_cpu_bfloat16
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.models.weights import load_weights
from levsgl.training.arguments import TrainingArguments
from levsgl.training.examples import BatchSampler, TrainingExample, split_into_microbatches
from levsgl.training.losses import (
    CostMatrices,
    ExitLogprobs,
    compute_cross_entropy,
    compute_decision_loss,
    compute_exit_logprobs,
    compute_supervised_loss,
)
from levsgl.training.storage import (
    STATE_FILE_NAME,
    read_identity,
    read_state,
    write_adapter,
    write_state,
)
from levsgl.utils.progress import print_progress_message, track_progress

_SECONDS_BETWEEN_SAVES = 60
_LOG_INTERVAL_STEPS = 25
_TEXT_INTERVAL_STEPS, _TEXT_TOKEN_COUNT = 4, 256
_TUNING_RATE_FACTOR = 0.1
_MAX_MICROBATCH_TOKENS = {"cpu": 768, "cuda": 2048}


class Trainer:
    def __init__(
        self,
        base_checkpoint: Checkpoint,
        device: torch.device,
        arguments: TrainingArguments,
        exit_depth: int,
        output_directory: Path,
        job: Mapping[str, object],
        identity: ModelIdentity,
    ) -> None:
        """Resume from `output_directory` if it has a checkpoint, which must match `job`.

        `identity` is that of `base_checkpoint`, under the prompt format to train in.
        """
        use_bfloat16 = (
            torch.cuda.is_bf16_supported()
            if device.type == "cuda"
            else device.type == "cpu" and has_native_cpu_bfloat16()
        )
        # An Accelerator's mixed precision setting is global, and would clash with the caller's.
        self._accelerator = Accelerator(device_placement=False)
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, use_bfloat16)
        dtype = torch.bfloat16 if use_bfloat16 and device.type == "cuda" else torch.float32
        self._model = load_weights(base_checkpoint, dtype, device)
        if use_bfloat16 and device.type == "cpu":
            _prepare_for_cpu_autocast(self._model)
        torch.manual_seed(arguments.seed)
        config = LoraConfig(
            r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear"
        )
        self._adapter = get_peft_model(self._model, config)
        is_local = Path(base_checkpoint.name).is_dir()
        config.base_model_name_or_path = (
            str(Path(base_checkpoint.name).resolve()) if is_local else base_checkpoint.name
        )
        config.revision = base_checkpoint.revision
        self._parameters = [p for p in self._adapter.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=0.0, fused=True)
        self._arguments, self._exit_depth = arguments, exit_depth
        self._output_directory, self._job, self._identity = output_directory, job, identity
        self._max_microbatch_tokens = _MAX_MICROBATCH_TOKENS.get(
            device.type, _MAX_MICROBATCH_TOKENS["cpu"]
        )
        self._costs: CostMatrices | None = None
        self._reference_weights: list[torch.Tensor] = []
        """The weights after the supervised stage, once the second stage has started."""
        self.losses: list[tuple[float, float]] = []
        """The cross-entropy of the low and the high exit at each step so far."""
        if (output_directory / STATE_FILE_NAME).exists():
            self._load_state()

    def count_steps(self, supervised_step_count: int, costs: CostMatrices | None) -> int:
        """Return the number of steps in both stages, including those already run."""
        return supervised_step_count + (0 if costs is None else self._arguments.tuning_steps)

    def fit(
        self,
        batches: BatchSampler,
        supervised_step_count: int,
        text_token_ids: tuple[int, ...],
        costs: CostMatrices | None,
    ) -> None:
        """Run the supervised stage, then with `costs` the second stage, and save the adapter."""
        step_count, first_step = self.count_steps(supervised_step_count, costs), len(self.losses)
        tuning_step_count = step_count - supervised_step_count
        if self._reference_weights and (costs != self._costs or first_step > step_count):
            raise DataError(
                f"{self._output_directory} was tuned with other costs or steps; use another --out"
            )
        self._costs, last_save_time = costs, time.monotonic()
        for step in track_progress(range(first_step, step_count), step_count, "steps", first_step):
            is_tuning = step >= supervised_step_count
            rate_factor = (
                _TUNING_RATE_FACTOR
                * _compute_rate_factor(step - supervised_step_count, tuning_step_count)
                if is_tuning
                else _compute_rate_factor(step, supervised_step_count)
            )
            self._run_step(batches, step, rate_factor, text_token_ids, costs if is_tuning else None)
            if (step + 1) % _LOG_INTERVAL_STEPS == 0:
                low_loss, high_loss = torch.tensor(self.losses[-_LOG_INTERVAL_STEPS:]).mean(0)
                print_progress_message(
                    f"step {step + 1} of {step_count}: "
                    f"loss {low_loss:.3f} low, {high_loss:.3f} high"
                )
            if time.monotonic() - last_save_time > _SECONDS_BETWEEN_SAVES:
                self._save_state()
                last_save_time = time.monotonic()
        self._save_state()
        write_adapter(self._output_directory, self._adapter)

    def _run_step(
        self,
        batches: BatchSampler,
        step: int,
        rate_factor: float,
        text_token_ids: tuple[int, ...],
        costs: CostMatrices | None,
    ) -> None:
        """Accumulate gradients over microbatches, so memory is independent of the batch size."""
        batch, losses = batches.get_batch(step), torch.zeros(2)
        for microbatch in split_into_microbatches(batch, self._max_microbatch_tokens):
            microbatch_fraction = len(microbatch) / len(batch)
            loss, exits = self._compute_loss(microbatch, costs)
            self._accumulate_gradients(microbatch_fraction * loss, step)
            exit_losses = [compute_cross_entropy(logprobs, microbatch).item() for logprobs in exits]
            losses += microbatch_fraction * torch.tensor(exit_losses)
        if text_token_ids and step % _TEXT_INTERVAL_STEPS == 0:
            generator = random.Random(f"{self._arguments.seed} text {step}")
            start = generator.randint(0, max(0, len(text_token_ids) - _TEXT_TOKEN_COUNT))
            input_ids = torch.tensor(
                [text_token_ids[start : start + _TEXT_TOKEN_COUNT]], device=self._model.device
            )
            with self._autocast(), disable_input_dtype_casting(self._model):
                loss = self._model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
            self._accumulate_gradients(loss, step)
        self._accelerator.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.param_groups[0]["lr"] = rate_factor * self._arguments.learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append((losses[0].item(), losses[1].item()))

    def _compute_loss(
        self, microbatch: list[TrainingExample], costs: CostMatrices | None
    ) -> tuple[torch.Tensor, ExitLogprobs]:
        if costs is not None:
            # A separate autocast block, because each caches the weights that it has cast.
            with self._use_reference_weights(), self._autocast():
                reference_exits = compute_exit_logprobs(self._model, microbatch, self._exit_depth)
        with self._autocast(), disable_input_dtype_casting(self._model):
            exits = compute_exit_logprobs(self._model, microbatch, self._exit_depth)
        if costs is None:
            return compute_supervised_loss(exits, microbatch), exits
        return compute_decision_loss(exits, reference_exits, microbatch, costs), exits

    def _accumulate_gradients(self, loss: torch.Tensor, step: int) -> None:
        if not loss.isfinite():
            raise ModelError(f"the loss is not finite at step {step + 1}; lower --learning-rate")
        self._accelerator.backward(loss)

    @contextmanager
    def _use_reference_weights(self) -> Iterator[None]:
        current_weights = [parameter.data for parameter in self._parameters]
        self._reference_weights = self._reference_weights or [
            weight.clone() for weight in current_weights
        ]
        self._set_weights(self._reference_weights)
        with torch.no_grad():
            yield
        self._set_weights(current_weights)

    def _set_weights(self, weights: list[torch.Tensor]) -> None:
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.data = weight

    def _save_state(self) -> None:
        state = {
            "job": dict(self._job),
            "identity": self._identity.model_dump(),
            "weights": [parameter.data for parameter in self._parameters],
            "optimizer": self._optimizer.state_dict(),
            "anchor": self._reference_weights,
            "costs": self._costs,
            "losses": self.losses,
        }
        write_state(self._output_directory, state)

    def _load_state(self) -> None:
        directory = self._output_directory
        state = read_state(directory, self._model.device)
        stored_job = state["job"]
        if mismatch := find_mismatch(read_identity(state, self._identity.model), self._identity):
            raise DataError(
                f"cannot resume {directory}: it was trained with {mismatch}; use another --out"
            )
        for key, value in self._job.items():
            if stored_job.get(key) != value:
                raise DataError(f"cannot resume {directory}: {key} changed; use another --out")
        self._set_weights(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._reference_weights = state["anchor"]
        self._costs, self.losses = state["costs"], state["losses"]


def _prepare_for_cpu_autocast(model: PreTrainedModel) -> None:
    """Cast the frozen matrices once, not at each step, and avoid the slow fused attention."""
    model.set_attn_implementation("eager")
    for module in model.get_decoder().get_submodule("layers").modules():
        if isinstance(module, torch.nn.Linear):
            module.bfloat16()


def _compute_rate_factor(step: int, step_count: int) -> float:
    """Return the learning rate's multiplier: linear warmup over 5% of the steps, then decay."""
    # transformers' linear schedule starts at 0 and has another slope, so it would alter results.
    return min((step + 1) / max(1, step_count // 20), (step_count - step) / step_count)
