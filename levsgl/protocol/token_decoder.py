"""Decodes token ids, and reduces to the vocabulary that a pickled trace needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.decoders import Decoder

type Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True, slots=True)
class TokenDecoder:
    tokenizer: "Tokenizer"

    def __call__(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(token_ids), skip_special_tokens=False))


@dataclass(frozen=True, slots=True)
class _SubsetDecoder:
    tokens_by_id: dict[int, str | None]
    decoder: "Decoder | None"

    def __call__(self, token_ids: Sequence[int]) -> str:
        # Like the tokenizer, this skips an id outside the vocabulary.
        tokens = [token for i in token_ids if (token := self.tokens_by_id[i]) is not None]
        return str(self.decoder.decode(tokens)) if self.decoder else " ".join(tokens)


def restrict_vocabulary(decode: Decode, sequences: Iterable[Sequence[int]]) -> Decode:
    """Return `decode` for only the ids in `sequences`. A whole tokenizer pickles to megabytes."""
    if not isinstance(decode, TokenDecoder):
        return decode
    tokenizer = decode.tokenizer
    token_ids = {token_id for sequence in sequences for token_id in sequence}
    return _SubsetDecoder({i: tokenizer.id_to_token(i) for i in token_ids}, tokenizer.decoder)
