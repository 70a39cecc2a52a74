"""Tokenization in which callers' text never becomes a control token.

A private copy of the tokenizer stores each added token under an unguessable alias. The chat
template's own text is rewritten to use the aliases, and callers' text is left as it is. One
ordinary `encode` of the whole then gives exactly the model's ids, and reads `<|im_end|>` in a
state as plain characters.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
from tokenizers import Tokenizer
from tokenizers.models import BPE

from levsgl.errors import TooManyTokensError

_OVERLAP_CHARACTERS = 40
_SLICE_CHARACTERS = 32_768


@dataclass(frozen=True, slots=True)
class TokenizedPrefix:
    """A text that is tokenized once and shared by its continuations.

    Tokens can merge across the boundary, so `token_ids` omits the last 3. A continuation is
    tokenized after `overlap_text`, the end of `text`. If the result starts with `overlap_ids`, the
    remainder is exactly what follows `token_ids` in the tokenization of the full text.
    """

    text: str = ""
    token_ids: tuple[int, ...] = ()
    overlap_text: str = ""
    overlap_ids: tuple[int, ...] = ()
    token_count: int = 0
    """The token count of `text` alone."""


EMPTY_PREFIX = TokenizedPrefix()


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._original_tokenizer = tokenizer
        tokenizer_config = orjson.loads(tokenizer.to_str())
        tokenizer_config.update(truncation=None, padding=None, post_processor=None)
        self._alias_prefix = f"\ue000{secrets.token_hex(6)}"
        self._aliases: dict[str, str] = {}
        original_ids = {}
        for token in tokenizer_config["added_tokens"]:
            # Some vocabularies add runs of white space as tokens; those are ordinary text.
            if token["content"].strip():
                alias = f"{self._alias_prefix}{token['id']}\ue001"
                self._aliases[token["content"]], original_ids[alias] = alias, token["id"]
                token["content"] = alias
        self._tokenizer = Tokenizer.from_str(orjson.dumps(tokenizer_config).decode())
        # JSON can change a Unigram score's last bit, which is enough to break a tie differently.
        self._tokenizer.model = tokenizer.model
        self.boundary = f"{self._alias_prefix}\ue001"
        """Text that no token spans, and that yields no token itself."""
        self._tokenizer.add_special_tokens([self.boundary])
        self._boundary_id = self._tokenizer.token_to_id(self.boundary)
        self.is_bpe = isinstance(tokenizer.model, BPE)
        self._original_ids = {
            self._tokenizer.token_to_id(alias): token_id for alias, token_id in original_ids.items()
        }
        unknown_token_ids = {
            tokenizer_config["model"].get("unk_id"),
            tokenizer.token_to_id(tokenizer_config["model"].get("unk_token") or ""),
        }
        self._control_ids = (
            frozenset(original_ids.values()) - unknown_token_ids - set(self._original_ids)
        )
        tokens_by_length = sorted(self._aliases, key=len, reverse=True)
        self._added_token_pattern = re.compile(
            "|".join(map(re.escape, tokens_by_length)) or r"(?!)"
        )

    def alias_added_tokens(self, text: str) -> str:
        """Return template `text` with its added tokens aliased, to encode as control tokens."""
        return self._added_token_pattern.sub(lambda match: self._aliases[match[0]], text)

    def restore_added_tokens(self, text: str) -> str:
        """Return `text` with each alias replaced by its added token, and without boundaries."""
        text = text.replace(self.boundary, "")
        return re.sub(
            f"{self._alias_prefix}(\\d+)\ue001", lambda match: self.decode([int(match[1])]), text
        )

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._original_tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def encode(self, text: str) -> tuple[int, ...]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        # The batch call releases the GIL, so a server's event loop keeps running.
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._restore_token_ids(encoding.ids) for encoding in encodings]

    def _restore_token_ids(self, token_ids: list[int]) -> tuple[int, ...]:
        if self._boundary_id in token_ids:
            token_ids = [token_id for token_id in token_ids if token_id != self._boundary_id]
        if not self._control_ids.isdisjoint(token_ids):
            # Unigram models also list control tokens as ordinary pieces, which text can match.
            token_ids = [
                subword_id
                for token_id in token_ids
                for subword_id in self._split_control_token(token_id)
            ]
        return tuple(map(self._original_ids.get, token_ids, token_ids))

    def _split_control_token(self, token_id: int) -> list[int]:
        if token_id not in self._control_ids:
            return [token_id]
        model = self._tokenizer.model
        return [subword.id for char in self.decode([token_id]) for subword in model.tokenize(char)]

    def check_token_limit(self, max_token_count: int, text: str, limit_message: str) -> None:
        """Raise if `text` far exceeds `max_token_count`, without tokenizing all of it."""
        if len(text) > 8 * max_token_count:
            self.check_token_count(max_token_count, text, limit_message)

    def check_token_count(self, max_token_count: int, text: str, limit_message: str) -> None:
        """Raise as soon as the slices of `text` exceed `max_token_count`."""
        token_count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            # A slice boundary can split a word and add a few tokens.
            token_count += len(self.encode(text[start : start + _SLICE_CHARACTERS])) - 8
            if token_count > max_token_count:
                raise TooManyTokensError(
                    f"the text has over {token_count:,} tokens ({len(text):,} characters); "
                    f"{limit_message}"
                )

    def tokenize_prefix(self, text: str, parent: TokenizedPrefix = EMPTY_PREFIX) -> TokenizedPrefix:
        """Return `text` tokenized, reusing the tokens of `parent` if `text` starts with it."""
        [(parent, suffix_ids)] = self.encode_continuations([self.split_prefix(parent, text)])
        token_ids = parent.token_ids + suffix_ids
        # Only BPE merges are local. Other models tokenize each continuation with the full text.
        overlap_length = _OVERLAP_CHARACTERS if self.is_bpe else len(text)
        while overlap_length < len(text):
            overlap_text = text[-overlap_length:]
            overlap_ids = self.encode(overlap_text)
            matching_count = 0
            while (
                matching_count < min(len(overlap_ids), len(token_ids))
                and overlap_ids[-1 - matching_count] == token_ids[-1 - matching_count]
            ):
                matching_count += 1
            if matching_count > 3:
                return TokenizedPrefix(
                    text, token_ids[:-3], overlap_text, overlap_ids[:-3], len(token_ids)
                )
            overlap_length *= 4
        return TokenizedPrefix(text, token_ids[:-3], text, token_ids[:-3], len(token_ids))

    @staticmethod
    def split_prefix(prefix: TokenizedPrefix, text: str) -> tuple[TokenizedPrefix, str]:
        """Return `prefix` and the rest of `text`, or an empty prefix if `text` does not match."""
        return (
            (prefix, text[len(prefix.text) :])
            if text.startswith(prefix.text)
            else (EMPTY_PREFIX, text)
        )

    def encode_continuations(
        self, parts: Sequence[tuple[TokenizedPrefix, str]]
    ) -> list[tuple[TokenizedPrefix, tuple[int, ...]]]:
        """Return, for each prefix and suffix in `parts`, a prefix and the token ids after it."""
        continuation_ids = self.encode_all(
            [prefix.overlap_text + suffix for prefix, suffix in parts]
        )
        return [
            (prefix, token_ids[len(prefix.overlap_ids) :])
            if token_ids[: len(prefix.overlap_ids)] == prefix.overlap_ids
            else (EMPTY_PREFIX, self.encode(prefix.text + suffix))
            for (prefix, suffix), token_ids in zip(parts, continuation_ids, strict=True)
        ]
