"""Calls SGLang's tokenizer manager directly, from inside `sglang.launch_server`."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.managers.io_struct import CloseSessionReqInput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from starlette.exceptions import HTTPException

from levsgl.engine.base import Prompt
from levsgl.engine.sglang.server_info import ServerInfo
from levsgl.engine.sglang.transport import Transport, build_request_error


class InProcessTransport(Transport):
    name = "this process"

    def __init__(self, manager: TokenizerManager) -> None:
        self._manager = manager

    async def connect(self) -> None:
        server_args = self._manager.server_args
        # Newer releases keep the raw flags in the fields, apart from what they resolve to.
        is_resolvable = hasattr(server_args, "resolved_dict")
        settings = server_args.resolved_dict() if is_resolvable else vars(server_args)
        self.server_info = ServerInfo.from_settings(
            settings | {"max_req_input_len": self._manager.max_req_input_len}
        )

    async def generate(
        self, prompts: Sequence[Prompt], fields: Mapping[str, Any], routing_key: int
    ) -> list[dict[str, Any]]:
        request_ids = [secrets.token_hex(16) for _ in prompts]
        input_ids = [[*prefix, *suffix] for prefix, suffix in prompts]
        request = GenerateReqInput(input_ids=input_ids, rid=request_ids, **fields)
        generation = asyncio.ensure_future(anext(self._manager.generate_request(request, None)))
        try:
            # Shielded, so that the manager still knows the requests when told to abort them.
            outputs: list[dict[str, Any]] = await asyncio.shield(generation)
        except asyncio.CancelledError:
            for request_id in request_ids:
                self._manager.abort_request(request_id)
            generation.cancel()
            raise
        except ValueError as error:
            raise build_request_error(400, str(error)) from None
        except HTTPException as error:
            raise build_request_error(error.status_code, str(error.detail)) from None
        return outputs

    async def tokenize(self, text: str) -> list[int]:
        return list(self._manager.tokenizer(text)["input_ids"])

    async def close_session(self, session_id: str) -> None:
        await self._manager.close_session(CloseSessionReqInput(session_id=session_id), None)

    async def close(self) -> None:
        pass
