"""Label codes: for each option, one distinct token at the answer position."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from levsgl.errors import ModelError
from levsgl.prompt.chat_template import ChatTemplateRenderer
from levsgl.prompt.code_checks import CodeChecker
from levsgl.prompt.format import AnswerFormat

_LETTER_CODES = [
    "".join(code)
    for length in (1, 2)
    for code in itertools.product(string.ascii_uppercase, repeat=length)
]
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,}")
_MAX_WORD_LENGTH = 48
_MAX_KEYWORDS_PER_NAME = 12
_MIN_KEYWORD_FRACTION = 0.75

CodeKind = Literal["own", "keywords", "letters"]


class LabelCode(NamedTuple):
    word: str
    token_text: str
    """The text of `word`'s first token."""
    token_id: int

    @property
    def is_single_token(self) -> bool:
        return self.token_text.strip() == self.word


class Codebook:
    """Finds codes for one type of question, checking each against the tokenizer."""

    def __init__(self, chat_template: ChatTemplateRenderer, answer_format: AnswerFormat) -> None:
        self._prompt_tokenizer = chat_template.prompt_tokenizer
        self._style, self._code_prefix = answer_format.codes, " " * answer_format.space
        self._context_text = chat_template.render(
            [("user", "?"), ("assistant", answer_format.answer)]
        )[-120:]
        self._find_code = lru_cache(maxsize=16_384)(self._find_code_uncached)

    def assign_codes(
        self, names: Sequence[str], order: Sequence[int], *, is_checked: bool = True
    ) -> tuple[CodeKind, list[LabelCode]]:
        """Return the kind of code, and the code of each option in `names`, sorted by `order`.

        Unless `is_checked`, words are used even where they mislead, as by levsgl 0.1.
        """
        checker = CodeChecker(names) if is_checked and self._style == "words" else None
        if option_codes := self._assign_option_codes(names, checker):
            return "own", [option_codes[i] for i in order]
        if self._style == "words" and (keywords := self._assign_keyword_codes(names, checker)):
            return "keywords", [keywords[i] for i in order]
        # A letter that is an option's name would stand for two options.
        excluded_words = {name.strip().upper() for name in names} if checker else set()
        return "letters", self._assign_letter_codes(len(names), set(), excluded_words)

    def _assign_option_codes(
        self, names: Sequence[str], checker: CodeChecker | None
    ) -> list[LabelCode] | None:
        """Return the codes of the format's style, or None unless their tokens are distinct."""
        if self._style == "letters":
            return None
        if self._style == "words":
            words = [_capitalize_first(name).replace("_", " ") for name in names]
        else:
            words = list(map(str, range(len(names)))) if self._style == "digits" else self._style
        codes: dict[int, LabelCode] = {}
        for index, word in enumerate(words[: len(names)]):
            code = self._find_code(word[:_MAX_WORD_LENGTH])
            if (
                not code
                or code.token_id in codes
                or not (code.is_single_token or self._style == "words")
                or (checker and not checker.is_unambiguous(index, code.token_text))
            ):
                return None
            codes[code.token_id] = code._replace(word=word)
        return list(codes.values()) if len(codes) == len(names) else None

    def _assign_keyword_codes(
        self, names: Sequence[str], checker: CodeChecker | None
    ) -> list[LabelCode] | None:
        """Return the rarest word of each name, or None if a name has no usable word.

        This is for names whose first token is unusable. Small models are less accurate with
        letters. Without `checker`, a quarter of the names may get a letter instead.
        """
        words = [
            list(dict.fromkeys(_WORD_PATTERN.findall(name.lower())))[:_MAX_KEYWORDS_PER_NAME]
            for name in names
        ]
        word_counts = Counter(word for name_words in words for word in name_words)
        keyword_codes: dict[int, LabelCode] = {}
        used_token_ids: set[int] = set()
        # Names with the fewest words are assigned first, so the option order has no effect.
        for index in sorted(range(len(names)), key=lambda i: (len(words[i]), names[i])):
            for word in sorted(words[index], key=lambda word: (word_counts[word], -len(word))):
                code = self._find_code(_capitalize_first(word[:_MAX_WORD_LENGTH]))
                if (
                    code
                    and code.token_id not in used_token_ids
                    and word_counts[word] < len(names)
                    and (not checker or checker.is_unambiguous(index, code.token_text))
                ):
                    keyword_codes[index] = code
                    used_token_ids.add(code.token_id)
                    break
        if len(keyword_codes) < (1 if checker else _MIN_KEYWORD_FRACTION) * len(names):
            return None
        letter_codes = iter(
            self._assign_letter_codes(len(names) - len(keyword_codes), used_token_ids, set())
        )
        return [keyword_codes.get(index) or next(letter_codes) for index in range(len(names))]

    def _assign_letter_codes(
        self, code_count: int, used_token_ids: set[int], excluded_words: set[str]
    ) -> list[LabelCode]:
        valid_codes = (
            code
            for code in map(self._find_code, _LETTER_CODES)
            if code
            and code.is_single_token
            and code.token_id not in used_token_ids
            and code.word not in excluded_words
        )
        codes = list(itertools.islice(valid_codes, code_count))
        if len(codes) < code_count:
            raise ModelError(
                f"the tokenizer has only {len(codes)} single-token label codes "
                f"for {code_count} options"
            )
        return codes

    def _find_code_uncached(self, word: str) -> LabelCode | None:
        """Return `word`'s code, or None if its token merges with the prompt or is punctuation."""
        text, decode = self._code_prefix + word, self._prompt_tokenizer.decode
        context_ids, extended_ids = self._prompt_tokenizer.encode_all(
            [self._context_text, self._context_text + text]
        )
        if extended_ids[: len(context_ids)] != context_ids or len(extended_ids) == len(context_ids):
            return None
        token_id = extended_ids[len(context_ids)]
        token_text = decode([*context_ids[-1:], token_id])[len(decode(context_ids[-1:])) :]
        is_informative = text.startswith(token_text) and any(map(str.isalnum, token_text))
        return LabelCode(word, token_text, token_id) if is_informative else None


def _capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]
