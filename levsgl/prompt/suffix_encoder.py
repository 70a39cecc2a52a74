"""Tokenizes questions so that their tokens can be reused after another state.

Only a suffix's first word can merge with the text before it. So the suffix is tokenized alone and
cached, and its first word is tokenized again with the end of each state. A BPE sequence is valid
if every adjacent pair of tokens is, so the two parts join exactly where they share a token.
"""

import re
from collections.abc import Sequence

from levsgl.prompt.text_cache import TextCache
from levsgl.prompt.tokenizer import PromptTokenizer, TokenizedPrefix

type TokenIds = tuple[int, ...]

# No pre-tokenizer continues a word past this point, whatever came before.
_FIRST_WORD_PATTERN = re.compile(r".{0,40}?[A-Za-z](?=[ \n:,.?])", re.DOTALL)


class SuffixEncoder:
    """Each cache partition has its own instance, because timing reveals the cached texts."""

    def __init__(self, prompt_tokenizer: PromptTokenizer) -> None:
        self._prompt_tokenizer = prompt_tokenizer
        self._cache = TextCache[TokenIds]()

    def encode(
        self, parts: Sequence[tuple[TokenizedPrefix, str]]
    ) -> list[tuple[TokenizedPrefix, TokenIds]]:
        """Return `PromptTokenizer.encode_continuations(parts)`, reusing cached suffix tokens."""
        prompt_tokenizer = self._prompt_tokenizer
        matches = [
            _FIRST_WORD_PATTERN.match(suffix) if prompt_tokenizer.is_bpe and prefix.text else None
            for prefix, suffix in parts
        ]
        cached_ids = self._encode_cached(
            {text for match in matches if match for text in (match[0], match.string)}
        )
        # The branches of a fork usually begin with the same word, so this has few entries.
        first_words = {
            (id(prefix), match[0]): (prefix, match[0])
            for (prefix, _), match in zip(parts, matches, strict=True)
            if match
        }
        encoded_first_words = dict(
            zip(
                first_words,
                prompt_tokenizer.encode_continuations([*first_words.values()]),
                strict=True,
            )
        )
        results: dict[int, tuple[TokenizedPrefix, TokenIds]] = {}
        for index, match in enumerate(matches):
            if match:
                prefix, start_ids = encoded_first_words[id(parts[index][0]), match[0]]
                word_ids, suffix_ids = cached_ids[match[0]], cached_ids[match.string]
                if start_ids[-1:] == word_ids[-1:] and suffix_ids[: len(word_ids)] == word_ids:
                    results[index] = prefix, start_ids + suffix_ids[len(word_ids) :]
        if remaining_indices := [index for index in range(len(parts)) if index not in results]:
            continuations = prompt_tokenizer.encode_continuations(
                [parts[index] for index in remaining_indices]
            )
            results.update(zip(remaining_indices, continuations, strict=True))
        return [results[index] for index in range(len(parts))]

    def _encode_cached(self, texts: set[str]) -> dict[str, TokenIds]:
        token_ids = {text: ids for text in texts if (ids := self._cache.get(text))}
        if uncached_texts := list(texts - token_ids.keys()):
            for text, ids in zip(
                uncached_texts, self._prompt_tokenizer.encode_all(uncached_texts), strict=True
            ):
                token_ids[text] = self._cache.add(text, ids)
        return token_ids
