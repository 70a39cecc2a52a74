"""Decides whether a word's token can stand for an option without misleading the model."""

import re
from collections import Counter
from collections.abc import Sequence

_NEGATIONS = frozenset(
    "no not non none nor neither never nothing nobody cannot without except anti "  # noqa: SIM905
    "cant dont doesnt didnt isnt wasnt arent wont hasnt havent "
    "nicht kein keine ohne ne pas sans aucun sin nunca não nao sem "
    "senza niet geen не нет без".split()
)
_FUNCTION_WORDS = _NEGATIONS | frozenset(
    "a an the this that these those some any each every all both either other another such "  # noqa: SIM905
    "i me my we us our you your he him his she her it its they them their "
    "who whom whose what which when where why how there here "
    "am is are was were be been being do does did has have had "
    "can could may might must shall should will would "
    "and or but if as so than then because while about above after against at before below "
    "between by down during for from in into of off on onto out over per through to under until "
    "up upon via with very too quite rather more most less least "
    "der die das ein eine le la les un une de du des el los las una il".split()
)
# As the first word of a name, such as "none of these", each means that option.
_CATCH_ALL_WORDS = frozenset({"none", "nothing", "nobody", "neither", "other"})
_WORD_PATTERN = re.compile(r"[^\W_]+")
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
_CONTRACTION_PATTERN = re.compile("n['\u2019]t", re.IGNORECASE)
_MAX_TOKEN_LENGTH = 32


def _split_words(name: str) -> list[str]:
    name = _CONTRACTION_PATTERN.sub(" not", _CAMEL_CASE_PATTERN.sub(" ", name))
    return _WORD_PATTERN.findall(name.casefold())


class CodeChecker:
    """Checks codes against all the option `names` of one question."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._words = [_split_words(name) for name in names]
        self._option_counts = Counter(
            prefix
            for words in self._words
            for prefix in {
                word[:length]
                for word in words
                for length in range(1, min(len(word), _MAX_TOKEN_LENGTH) + 1)
            }
        )
        """For each start of a word, the number of options that have such a word."""

    def is_unambiguous(self, index: int, token_text: str) -> bool:
        """Whether `token_text`, which starts a word of option `index`, means that option alone."""
        code, words = token_text.strip().casefold(), self._words[index]
        if code == self._names[index].strip().casefold():
            return True
        if code in _CATCH_ALL_WORDS and words[:1] == [code]:
            return self._option_counts[code] == 1
        is_negated = (
            not _NEGATIONS.isdisjoint(words) or f"{code}less" in words or "free" in words[1:]
        )
        return not is_negated and code not in _FUNCTION_WORDS and self._option_counts[code] <= 1
