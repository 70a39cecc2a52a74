"""Reads a model directory's metadata: its identity, prompt format and early exit."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from levsgl.errors import ModelError, get_first_line
from levsgl.models.decision_checkpoints import (
    MARKER_FILE_NAMES,
    READOUT_FILE_NAME,
    DecisionCheckpoint,
    ScalingFields,
    read_decision_checkpoint,
)
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.chat_template import load_chat_template
from levsgl.prompt.format import PromptFormat, load_format
from levsgl.protocol.request import ChoiceQuestion
from levsgl.utils.fields import create_optional_field
from levsgl.utils.files import read_json, read_model, read_text
from levsgl.utils.hashing import hash_json

SETTINGS_FILE_NAME = "levsgl.json"
PROFILE_FILE_NAME = "calibration.json"
ADAPTER_CONFIG_FILE_NAME = "adapter_config.json"
_CONFIG_FILE_NAME = "config.json"
_CHAT_TEMPLATE_FILE_NAME = "chat_template.jinja"
_TOKENIZER_FILE_NAME = "tokenizer.json"
_TOKENIZER_CONFIG_FILE_NAME = "tokenizer_config.json"
_METADATA_FILE_NAMES = (
    _CONFIG_FILE_NAME,
    SETTINGS_FILE_NAME,
    PROFILE_FILE_NAME,
    ADAPTER_CONFIG_FILE_NAME,
    *MARKER_FILE_NAMES,
)
# Paths, library versions and switches that have no effect on logprobs.
_UNHASHED_CONFIG_KEYS = frozenset(
    {
        "_name_or_path",
        "base_model_name_or_path",
        "inference_mode",
        "peft_version",
        "revision",
        "transformers_version",
        "use_cache",
    }
)
_SAMPLE_COUNT, _SAMPLE_BYTES = 512, 16_384


class CheckpointSettings(BaseModel):
    """The contents of `levsgl.json`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    format: PromptFormat
    exit_depth: int | None = None
    """The number of decoder layers that effort "low" runs."""
    has_checked_codes: bool = False
    """False for weights that levsgl 0.1 trained, which keep the label codes that they learned."""
    is_untrained_exit: bool = create_optional_field(False)
    """True for a truncated export that only a profile's heads can read."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A directory or a Hugging Face repository."""
    revision: str | None
    settings: CheckpointSettings
    directory: Path
    """The local directory that holds its metadata files."""
    config_hash: str | None = None
    """A hash of `config.json`, which for an adapter is its base model's."""
    adapter_config_hash: str | None = None
    base: str | None = None
    """The name of a LoRA adapter's base model."""
    base_revision: str | None = None
    temperatures: ScalingFields = field(default_factory=dict)
    readout_token_ids: tuple[int, ...] = ()
    """These two are those of `DecisionCheckpoint`."""

    @property
    def weights(self) -> tuple[str, str | None]:
        """The name and revision of the full weights."""
        return (self.base, self.base_revision) if self.base else (self.name, self.revision)

    @property
    def profile_path(self) -> Path | None:
        """The calibration profile that `levsgl train` or `levsgl export` wrote, if any."""
        path = self.directory / PROFILE_FILE_NAME
        return path if path.exists() and (self.directory / SETTINGS_FILE_NAME).exists() else None

    def hash_weights(self) -> str:
        """Return a key for data derived from the weights.

        A directory's `revision` covers only samples of its files, so their times are included.
        """
        directories = [Path(name) for name in (self.name, self.base) if name]
        paths = sorted(
            path
            for directory in directories
            for pattern in ("*.safetensors", "*.bin")
            for path in directory.glob(pattern)
        )
        hashes = [self.revision, self.base_revision, self.config_hash, self.adapter_config_hash]
        return hash_json([hashes, [path.stat().st_mtime_ns for path in paths]])

    def create_prompt_builder(
        self, prompt_format: PromptFormat, tokenizer_name: str | None = None
    ) -> PromptBuilder:
        """Return a builder on its tokenizer, or on that of the model `tokenizer_name`."""
        # An adapter's chat template overrides its base's.
        template = _read_chat_template(self.directory) if self.base and not tokenizer_name else None
        source = (tokenizer_name, None) if tokenizer_name else self.weights
        if template and (self.directory / _TOKENIZER_FILE_NAME).exists():
            source = (self.name, self.revision)
        chat_template = load_chat_template(*source, prompt_format.chat_template or template)
        builder = PromptBuilder(
            chat_template, prompt_format, checks_codes=self.settings.has_checked_codes
        )
        if self.readout_token_ids:
            self._check_readout_codes(builder)
        return builder

    def _check_readout_codes(self, builder: PromptBuilder) -> None:
        """Raise unless the codes are the readout's: any other token's logit would be zero."""
        answer_formats = [
            (x.noul, x.choice, x.score) for x in (builder.format, self.settings.format)
        ]
        options = dict.fromkeys(map(str, range(builder.format.max_options)))
        token_ids = builder.render_question(
            ChoiceQuestion(type="choice", criteria=options)
        ).label_token_ids
        if (
            answer_formats[0] != answer_formats[1]
            or token_ids != self.readout_token_ids[: len(token_ids)]
        ):
            raise ModelError(
                f"the format {builder.format.name} does not give the token ids of "
                f"{READOUT_FILE_NAME}, which is all that {self.name} can predict"
            )

    def build_identity(self, prompt_builder: PromptBuilder) -> ModelIdentity:
        """Return its identity under the prompts of `prompt_builder`, without numerics."""
        return ModelIdentity(
            model=Path(self.name).resolve().name if Path(self.name).is_dir() else self.name,
            revision=self.revision,
            format=prompt_builder.format.identity,
            base_revision=self.base_revision,
            config_hash=self.config_hash,
            adapter_config_hash=self.adapter_config_hash,
            chat_template_hash=prompt_builder.chat_template.hash_template(),
            tokenizer_hash=prompt_builder.chat_template.hash_tokenizer(),
        )


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Open a directory, or a Hugging Face repository at `revision`, without loading weights."""
    directory, resolved_revision = _resolve_directory(name, revision)
    if (directory / SETTINGS_FILE_NAME).exists():
        settings = read_model(
            CheckpointSettings, directory / SETTINGS_FILE_NAME, "levsgl checkpoint"
        )
        checkpoint = Checkpoint(name, resolved_revision, settings, directory)
    else:
        details = read_decision_checkpoint(directory) or DecisionCheckpoint(load_format("default"))
        checkpoint = Checkpoint(
            name,
            resolved_revision,
            CheckpointSettings(
                format=details.format, exit_depth=details.exit_depth, has_checked_codes=True
            ),
            directory,
            temperatures=details.temperatures,
            readout_token_ids=details.readout_token_ids,
        )
    if not (directory / ADAPTER_CONFIG_FILE_NAME).exists():
        return replace(checkpoint, config_hash=_hash_model_config(name, directory))
    adapter_config = _read_config(directory / ADAPTER_CONFIG_FILE_NAME)
    if not (base_name := adapter_config.get("base_model_name_or_path")):
        raise ModelError(f"the {ADAPTER_CONFIG_FILE_NAME} of {name} has no base_model_name_or_path")
    if not Path(name).is_dir():
        file_names = (_CHAT_TEMPLATE_FILE_NAME, _TOKENIZER_CONFIG_FILE_NAME, _TOKENIZER_FILE_NAME)
        _download_files(name, resolved_revision, file_names)
    training_revision = adapter_config.get("revision")
    base_directory, base_revision = _resolve_directory(base_name, training_revision)
    if Path(base_name).is_dir() and (
        mismatch := find_mismatch(
            ModelIdentity(model=base_name, revision=training_revision),
            ModelIdentity(model=base_name, revision=base_revision),
        )
    ):
        raise ModelError(
            f"the weights in {base_name} have changed: {name} was trained on {mismatch}"
        )
    base_details = read_decision_checkpoint(base_directory)
    if base_details and base_details.readout_token_ids:
        raise ModelError(f"cannot merge {name}: {READOUT_FILE_NAME} replaces its base's LM head")
    if (
        base_details
        and not (directory / SETTINGS_FILE_NAME).exists()
        and not read_decision_checkpoint(directory)
    ):
        settings = checkpoint.settings.model_copy(update={"format": base_details.format})
        checkpoint = replace(checkpoint, settings=settings)
    return replace(
        checkpoint,
        config_hash=_hash_model_config(base_name, base_directory),
        adapter_config_hash=_hash_adapter_config(adapter_config),
        base=base_name,
        base_revision=base_revision,
    )


def hash_weight_files(directory: Path) -> str | None:
    """Return a hash of samples of the weight files in `directory`, or None if it has none."""
    digest = hashlib.sha256()
    paths = sorted(directory.glob("*.safetensors")) or sorted(directory.glob("*model*.bin"))
    for path in paths:
        try:
            size_bytes = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size_bytes, max(size_bytes // _SAMPLE_COUNT, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()[:40] if paths else None


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise ModelError(f"{path} is not a JSON object")
    return config


def _hash_model_config(name: str, directory: Path) -> str:
    # The file, and not the loaded config, whose defaults change with the transformers version.
    if not (directory / _CONFIG_FILE_NAME).exists():
        raise ModelError(
            f"{name} holds no {_CONFIG_FILE_NAME} or {ADAPTER_CONFIG_FILE_NAME}, "
            "so it is not a model"
        )
    config = _read_config(directory / _CONFIG_FILE_NAME)
    return hash_json({key: config[key] for key in config.keys() - _UNHASHED_CONFIG_KEYS})


def _hash_adapter_config(config: Mapping[str, object]) -> str:
    # peft writes sets in an arbitrary order, and each of its versions adds disabled options.
    return hash_json(
        {
            key: sorted(value) if key.endswith("_modules") and isinstance(value, list) else value
            for key, value in config.items()
            if value and key not in _UNHASHED_CONFIG_KEYS
        }
    )


def _read_chat_template(directory: Path) -> str | None:
    if (directory / _CHAT_TEMPLATE_FILE_NAME).exists():
        return read_text(directory / _CHAT_TEMPLATE_FILE_NAME)
    if not (directory / _TOKENIZER_CONFIG_FILE_NAME).exists():
        return None
    template = _read_config(directory / _TOKENIZER_CONFIG_FILE_NAME).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template or None


def _resolve_directory(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the local directory of the model `name`, and its commit or weights hash."""
    if Path(name).is_dir():
        return Path(name), hash_weight_files(Path(name))
    if name.startswith((".", "/", "~")):
        raise ModelError(f"there is no directory {name}")
    directory = _download_files(name, revision, _METADATA_FILE_NAMES)
    return directory, directory.name


def _download_files(name: str, revision: str | None, file_names: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(file_names)))
    except GatedRepoError:
        raise ModelError(
            f"{name} is a gated model; request access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"{name!r} is neither a directory nor a public Hugging Face model; "
            "if it is private, run `hf auth login` or set HF_TOKEN"
        ) from None
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        raise ModelError(
            f"{name!r} is not a directory, and Hugging Face did not provide it: "
            f"{get_first_line(error)}"
        ) from None
