"""Requests that test a server's tokenizer and cache, which its settings do not describe."""

import secrets

from levsgl.engine.base import ScoringPrompt
from levsgl.engine.sglang.client import GenerateClient
from levsgl.engine.sglang.transport import Transport
from levsgl.errors import ModelError
from levsgl.prompt.chat_template import ChatTemplateRenderer

_TOKENIZER_PROBE = "Calibrated thresholds: 12,345.678 naïve  决定\n\tYes, no."
# The value is arbitrary, but the requests of one probe must reach the same cache.
_ROUTING_KEY = 0


async def check_tokenizer(transport: Transport, chat_template: ChatTemplateRenderer) -> None:
    """Raise `ModelError` unless the server's token ids equal those of `chat_template`."""
    tokenizer = chat_template.tokenizer
    text = chat_template.prompt_tokenizer.restore_added_tokens(
        chat_template.render([("user", _TOKENIZER_PROBE), ("assistant", "A")])
    )
    expected_ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    # SGLang restores add_bos_token and add_eos_token where transformers drops them. They apply
    # only to text, and levsgl sends token ids.
    accepted_ids = [tokenizer(text)["input_ids"]] + [
        [*bos_ids, *expected_ids, *eos_ids]
        for bos_ids in ([], [tokenizer.bos_token_id])
        for eos_ids in ([], [tokenizer.eos_token_id])
    ]
    if await transport.tokenize(text) not in accepted_ids:
        raise ModelError(
            f"the tokenizer of {tokenizer.name_or_path} is not the one that "
            f"{transport.name} uses; name the right one with tokenizer= (--tokenizer)"
        )


async def can_reuse_partial_prefix(client: GenerateClient) -> bool:
    """Return whether the server reuses any prefix of a cached prompt. False for hybrid models."""
    token_id = client.sentinel_token_id
    prefix = tuple(token_id - secrets.randbelow(100) for _ in range(13))
    for suffix in ((token_id,) * 3, (token_id - 1,)):
        [output] = await client.fetch_logprobs([ScoringPrompt(prefix, suffix, ())], _ROUTING_KEY)
    return output.computed_token_count == 1


async def is_cache_salt_honoured(client: GenerateClient) -> bool:
    row = ScoringPrompt((client.sentinel_token_id,) * 160, (), ())
    for _ in range(2):
        [output] = await client.fetch_logprobs([row], _ROUTING_KEY, secrets.token_hex(8))
    return output.computed_token_count == row.length
