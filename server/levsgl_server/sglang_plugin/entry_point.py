"""The entry point that SGLang loads on every launch. It acts only under `levsgl launch`."""

import json
import os
from argparse import Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

OPTIONS_VARIABLE = "LEVSGL_LAUNCH"
"""Holds the parsed options of `levsgl launch`, as JSON."""
_LAUNCH_SERVER_TARGET = "sglang.srt.entrypoints.http_server.launch_server"
_FROM_CLI_ARGS_TARGET = "sglang.srt.server_args.ServerArgs.from_cli_args"
_EXTEND_TARGET = (
    "sglang.srt.layers.attention.torch_native_backend"
    ".TorchNativeAttnBackend._run_sdpa_forward_extend"
)


def _enable_hidden_states(_server_args_class: type, arguments: Namespace) -> None:
    """Linear heads need the last hidden state. A mode that the user chose includes it."""
    if not (arguments.return_hidden_states_mode or arguments.enable_return_hidden_states):
        arguments.return_hidden_states_mode = "last"


def register() -> None:
    if OPTIONS_VARIABLE not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from levsgl_server.sglang_plugin.api_keys import set_internal_key
    from levsgl_server.sglang_plugin.cached_attention import run_extend_attention

    def mount_before_launch(server_args: "ServerArgs", *_: object, **__: object) -> None:
        from levsgl.errors import LevsglError
        from levsgl_server.sglang_plugin.mount import mount_app

        try:
            mount_app(server_args, json.loads(os.environ[OPTIONS_VARIABLE]))
        except LevsglError as error:
            raise SystemExit(f"levsgl: {error}") from None

    HookRegistry.register(_FROM_CLI_ARGS_TARGET, set_internal_key, HookType.BEFORE)
    HookRegistry.register(_FROM_CLI_ARGS_TARGET, _enable_hidden_states, HookType.BEFORE)
    HookRegistry.register(_LAUNCH_SERVER_TARGET, mount_before_launch, HookType.BEFORE)
    HookRegistry.register(_EXTEND_TARGET, run_extend_attention, HookType.AROUND)
