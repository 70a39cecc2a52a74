"""The hyperparameters of a training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingArguments:
    """The field names are also the flags of `levsgl train` and keys in `training.pt`."""

    max_steps: int | None = None
    """The number of supervised optimizer steps. Default: two epochs."""
    exit_depth: int | None = None
    """The number of layers that low effort runs. Default: half of the model's."""
    batch_size: int = 16
    learning_rate: float = 5e-4
    rank: int = 16
    """The LoRA rank."""
    seed: int = 0
    held_out: float = 0.1
    """The fraction of states, up to 500 states, reserved for calibration."""
    text: str | None = None
    """The path of a text file for a language-modelling loss at full depth, every fourth step."""
    costs: str | None = None
    """The path of a JSON cost matrix. It enables the cost-sensitive second stage."""
    tuning_steps: int = 100
    """The number of optimizer steps in the second stage."""
