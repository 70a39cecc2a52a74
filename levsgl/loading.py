"""`load` and `connect`: assembling a decider on one of the two engines."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from levsgl.calibration.profile import Profile
from levsgl.decider import Decider
from levsgl.defaults import (
    FormatSource,
    StoredWork,
    filter_stored_works,
    find_default_profile,
    find_numerics_identity,
    get_default_model,
    read_checkpoint_profile,
    select_format,
    select_model,
)
from levsgl.engine.base import Engine, get_common_prefix_length
from levsgl.engine.sglang.engine import SglangEngine
from levsgl.engine.sglang.routing import RoutingPolicy
from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.engine.sglang.transport import SystemOneServerError
from levsgl.errors import CalibrationError, ModelError, UnsupportedError
from levsgl.models.checkpoint import Checkpoint, open_checkpoint
from levsgl.models.decision_checkpoints import UnsupportedCheckpointError, read_decision_checkpoint
from levsgl.models.identity import ModelIdentity
from levsgl.models.weights_probe import add_probe_probabilities
from levsgl.program.sample_prompts import build_sample_prompts
from levsgl.prompt.builder import PromptBuilder
from levsgl.protocol.request import Effort
from levsgl.utils.files import read_json

CalibrationSource = str | Path | Profile | Literal[False] | None

_log = logging.getLogger("levsgl")


def load(
    model: str | Path | None = None,
    *,
    revision: str | None = None,
    calibration: CalibrationSource = None,
    prompt_format: FormatSource = None,
    device: str | None = None,
    dtype: str | None = None,
    cache_gib: float | None = None,
    cuda_graphs: bool = False,
    stored_work: StoredWork = None,
) -> Decider:
    """Run a Hugging Face model, or a checkpoint directory, in this process.

    `calibration` defaults to the profile that came with the model, if any; False turns it off.
    `cuda_graphs` compiles the model and replays each step from a graph. `stored_work`, or else
    the profile, supplies the settings that it depends on, where they are not given.
    """
    calibration = _read_profile(calibration)
    _reject_empty_strings(model=model, revision=revision, prompt_format=prompt_format)
    try:
        from levsgl.engine.embedded.factory import build_engine, check_cuda_graph_support
        from levsgl.engine.embedded.int8_factory import build_int8_engine, should_try_int8
        from levsgl.models.device import FLOAT_DTYPES, select_device, select_float_dtype
        from levsgl.models.weights import load_config, load_weights
    except ModuleNotFoundError as error:
        raise ModelError(f"the embedded engine needs {error.name}; install it") from None

    torch_device = select_device(device)
    stored_works = [stored_work, calibration or None]
    default_model = get_default_model(torch_device.type)
    checkpoint = open_checkpoint(*select_model(model, revision, stored_works, default_model))
    stored_works = filter_stored_works(stored_works, checkpoint)
    config = load_config(checkpoint)
    own_profile = read_checkpoint_profile(checkpoint) if calibration is None else None
    numerics_identity = find_numerics_identity([*stored_works, own_profile])
    if not dtype and numerics_identity and numerics_identity.precision in (*FLOAT_DTYPES, "int8"):
        dtype = numerics_identity.precision
    is_int8_tried = bool(dtype or not numerics_identity) and should_try_int8(
        dtype, config, torch_device
    )
    float_dtype = select_float_dtype(
        None if is_int8_tried else dtype, torch_device, getattr(config, "hidden_size", 0)
    )
    if cuda_graphs:
        check_cuda_graph_support(config, torch_device)
    prompt_builder = checkpoint.create_prompt_builder(
        select_format(prompt_format, checkpoint, stored_works)
    )

    def start_engine() -> Engine:
        engine, exit_depth = None, checkpoint.settings.exit_depth
        if profile := calibration or own_profile:
            exit_depth = exit_depth or profile.exit_depth
        if is_int8_tried:
            engine = build_int8_engine(
                partial(load_weights, checkpoint, None, torch_device),
                checkpoint.hash_weights(),
                build_sample_prompts(prompt_builder.chat_template, checkpoint.settings.format),
                exit_depth,
                cache_gib,
                is_required=bool(dtype),
            )
        load_model = partial(load_weights, checkpoint, float_dtype, torch_device)
        return engine or build_engine(load_model, exit_depth, cache_gib, cuda_graphs)

    identity = checkpoint.build_identity(prompt_builder)
    return _build_decider(checkpoint, prompt_builder, identity, calibration, start_engine)


def connect(
    url: str = "http://127.0.0.1:30000",
    *,
    api_key: str | None = None,
    low_url: str | None = None,
    tokenizer: str | Path | None = None,
    calibration: CalibrationSource = None,
    prompt_format: FormatSource = None,
    timeout: float = 600.0,
    stored_work: StoredWork = None,
) -> Decider:
    """Decide on a running SGLang server or router, or on a levsgl server.

    `low_url` is a second server, on the truncated export, for `effort="low"`. `tokenizer` names
    the model as this machine can find it, when the server's path for it does not exist here.
    `timeout` bounds each HTTP call. The key defaults to `SGLANG_API_KEY`, or for a levsgl server
    to `LEVSGL_ENDPOINT_KEY`.
    """
    from levsgl.remote import RemoteDecider

    if not url.rstrip("/").endswith("/v1/systemone"):
        with suppress(SystemOneServerError):
            return connect_to_sglang(
                url, api_key, low_url, tokenizer, calibration, prompt_format, timeout, stored_work
            )
    if any(x is not None for x in (low_url, tokenizer, calibration, prompt_format, stored_work)):
        raise UnsupportedError(
            "a levsgl server has its own model, format and profile; pass only api_key and timeout"
        )
    return RemoteDecider(url, api_key or os.environ.get("LEVSGL_ENDPOINT_KEY"), timeout)


def connect_to_sglang(
    url: str,
    api_key: str | None = None,
    low_url: str | None = None,
    tokenizer: str | Path | None = None,
    calibration: CalibrationSource = None,
    prompt_format: FormatSource = None,
    timeout: float = 600.0,
    stored_work: StoredWork = None,
) -> Decider:
    from levsgl.engine.sglang.http_transport import HttpTransport

    _reject_empty_strings(url=url, low_url=low_url)
    api_key = api_key or os.environ.get("SGLANG_API_KEY")
    urls: dict[Effort, str] = {"high": url, "low": low_url} if low_url else {"high": url}
    transports = {effort: HttpTransport(urls[effort], api_key, timeout) for effort in urls}
    return attach_to_sglang(
        SglangEngine(transports), tokenizer, calibration, prompt_format, stored_work
    )


def attach_to_sglang(
    engine: SglangEngine,
    tokenizer: str | Path | None = None,
    calibration: CalibrationSource = None,
    prompt_format: FormatSource = None,
    stored_work: StoredWork = None,
) -> Decider:
    """Return a decider on `engine`, after checking the servers' model and tokenizer."""
    try:
        calibration = _read_profile(calibration)
        _reject_empty_strings(tokenizer=tokenizer, prompt_format=prompt_format)
        server_info = engine.fetch_server_info()
        checkpoint, prompt_builder = _open_served_model(
            server_info, tokenizer, prompt_format, [stored_work, calibration or None]
        )
        engine.verify_servers(prompt_builder.chat_template)
        engine.served_exit_depth = _read_layer_count(engine.get_low_model())
        engine.routing_policy = _build_routing_policy(prompt_builder)
        identity = _build_server_identity(server_info, checkpoint, prompt_builder)
        decider = _build_decider(checkpoint, prompt_builder, identity, calibration, lambda: engine)
        decider.model_aliases = (server_info.served_model_name, server_info.model)
        return decider
    except BaseException:
        engine.close()
        raise


def check_calibration_source(calibration: object) -> None:
    """Raise `CalibrationError` unless `calibration` is a path, a `Profile`, False or None."""
    is_valid_type = calibration is False or isinstance(calibration, str | Path | Profile | None)
    if not is_valid_type or calibration == "":
        raise CalibrationError(
            f"calibration is {calibration!r:.80}; name a profile, omit it for the model's default, "
            "or disable it with False (--calibration none)"
        )


def _read_profile(calibration: CalibrationSource) -> Profile | Literal[False] | None:
    check_calibration_source(calibration)
    return Profile.load(calibration) if isinstance(calibration, str | Path) else calibration


def _reject_empty_strings(**arguments: object) -> None:
    """Raise for an empty string, such as an unset shell variable, which would mean the default."""
    for name, value in arguments.items():
        if value == "":
            raise ModelError(f"{name} is an empty string; give a value, or omit it for the default")


def _open_served_model(
    server_info: ServerInfo,
    tokenizer: str | Path | None,
    format_source: FormatSource,
    stored_works: Sequence[StoredWork],
) -> tuple[Checkpoint, PromptBuilder]:
    """Open the server's model, or the local copy that `tokenizer` names."""
    name = str(tokenizer or server_info.model)
    revision = server_info.revision if name == server_info.model else None
    is_own_tokenizer = tokenizer or server_info.tokenizer == server_info.model
    with _suggest_tokenizer_argument():
        checkpoint = open_checkpoint(name, revision)
    if not tokenizer:
        stored_works = filter_stored_works(stored_works, checkpoint)
    elif Path(server_info.model).is_dir():
        read_decision_checkpoint(Path(server_info.model))  # Raises for one that cannot be run.
    prompt_format = select_format(format_source, checkpoint, stored_works)
    with _suggest_tokenizer_argument():
        tokenizer_name = None if is_own_tokenizer else server_info.tokenizer
        return checkpoint, checkpoint.create_prompt_builder(prompt_format, tokenizer_name)


@contextmanager
def _suggest_tokenizer_argument() -> Iterator[None]:
    try:
        yield
    except UnsupportedCheckpointError:
        raise
    except ModelError as error:
        raise ModelError(
            f"{error}; name a copy of the server's model with tokenizer= (--tokenizer)"
        ) from None


def _read_layer_count(model: str | None) -> int | None:
    """Return the depth of the truncated export `model`, if its directory exists here."""
    path = Path(model or "", "config.json")
    return read_json(path).get("num_hidden_layers") if model and path.is_file() else None


def _build_server_identity(
    server_info: ServerInfo, checkpoint: Checkpoint, prompt_builder: PromptBuilder
) -> ModelIdentity:
    identity = checkpoint.build_identity(prompt_builder)
    if checkpoint.name == server_info.model and checkpoint.revision:
        return identity
    if Path(checkpoint.name).name == Path(server_info.model).name:
        # It is presented as a copy, but a name proves nothing: the probe prompts check it.
        return identity.model_copy(update={"is_verified": False})
    # Another model with the same tokenizer says nothing about the served weights or config.
    model_path = Path(server_info.model)
    return ModelIdentity(
        model=model_path.resolve().name if model_path.is_dir() else server_info.model,
        revision=server_info.revision,
        format=identity.format,
        chat_template_hash=identity.chat_template_hash,
        tokenizer_hash=identity.tokenizer_hash,
        is_verified=False,
    )


def _build_routing_policy(prompt_builder: PromptBuilder) -> RoutingPolicy:
    chat_template = prompt_builder.chat_template
    first_ids, second_ids = (
        chat_template.prompt_tokenizer.encode(
            chat_template.render(prompt_builder.render_opening_messages(state))
        )
        for state in ("a", "0")
    )
    return RoutingPolicy(
        get_common_prefix_length(first_ids, second_ids),
        prompt_builder.format.layout != "questions_first",
    )


def _build_decider(
    checkpoint: Checkpoint,
    prompt_builder: PromptBuilder,
    identity: ModelIdentity,
    calibration: Profile | Literal[False] | None,
    start_engine: Callable[[], Engine],
) -> Decider:
    """Start the engine, add its numerics to `identity`, and select the profile."""
    if checkpoint.settings.is_untrained_exit:
        raise ModelError(
            f"{checkpoint.name} is a truncated model that cannot answer alone; name its server "
            "with low_url (--sglang-low), beside the full model's"
        )
    profile = calibration or None
    is_probe_required = not identity.is_verified or bool(
        profile and not profile.identity.is_verified
    )
    if profile and not is_probe_required:
        profile.check_identity(identity)  # Fails before the weights load.
    engine = start_engine()
    engine.trained_exit_depth = checkpoint.settings.exit_depth
    try:
        identity = identity.model_copy(
            update={"numerics": engine.numerics, "legacy_numerics": engine.legacy_numerics}
        )
        if is_probe_required:
            identity = add_probe_probabilities(identity, Decider(engine, prompt_builder, identity))
        if profile:
            profile.check_identity(identity)
        elif calibration is None:
            profile = find_default_profile(checkpoint, identity)
        decider = Decider(engine, prompt_builder, identity, profile, strict=bool(calibration))
    except BaseException:
        engine.close()
        raise
    if profile and not identity.is_verified and not profile.identity.probe_probabilities:
        _log.warning(
            "levsgl: cannot verify that the server's %s has the weights that the calibration "
            "profile was fitted on: the profile holds no probe answers",
            identity.model,
        )
    return decider
