"""Splits a text into sentences, with their offsets."""

import re

_BOUNDARY_PATTERN = re.compile(r"""[.!?…]["')\]]?\s+|[\u3002\uff01\uff1f]\s*|\n\s*""")


def split_sentences(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each sentence or line. Together they cover all of `text`."""
    ends = sorted({len(text), *(match.end() for match in _BOUNDARY_PATTERN.finditer(text))})
    return list(zip([0, *ends], ends, strict=False))
