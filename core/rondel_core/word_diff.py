"""How one text became another, word by word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from rapidfuzz.distance import Indel

Piece = tuple[Literal["same", "removed", "added"], str]

# Splits text into words. Each word includes the whitespace after it, so that the diff does not match spaces
# by themselves. In Chinese and Japanese, each character counts as a word.
_WORDS = re.compile(r"(?:[\u3000-\u9fff]|[^\s\u3000-\u9fff]+)\s*|\s+")
_LINES = re.compile(r".*\n|.+")
_MOST_PAIRS = 20_000**2
"""The limit on old units (words or lines) times new units. The diff needs one bit of memory a pair."""


def word_diff(old: str, new: str) -> list[Piece]:
    pieces = (piece for piece in _compared(old, new, (_WORDS, _LINES)) if piece[1])
    return [
        (kind, "".join(text for _, text in alike)) for kind, alike in groupby(pieces, lambda piece: piece[0])
    ]


def _compared(old: str, new: str, units: tuple[re.Pattern[str], ...]) -> Iterator[Piece]:
    """Yield the diff of two texts, split by the first of `units` that stays within `_MOST_PAIRS`.

    When the texts are split into lines, the lines that differ are compared again by the word. If no unit
    stays within the limit, the old text is shown as replaced by the new.
    """
    for unit in units:
        before, after = unit.findall(old), unit.findall(new)
        head = _shared_length(before, after)
        tail = _shared_length(before[head:][::-1], after[head:][::-1])
        if (len(before) - head - tail) * (len(after) - head - tail) <= _MOST_PAIRS:
            break
    else:
        yield from _replaced(old, new)
        return
    numbers: dict[str, int] = {}
    numbered = ([numbers.setdefault(each, len(numbers)) for each in side] for side in (before, after))
    old_at = new_at = 0
    for block in Indel.opcodes(*numbered).as_matching_blocks():
        removed, added = "".join(before[old_at : block.a]), "".join(after[new_at : block.b])
        yield from _replaced(removed, added) if unit is _WORDS else _compared(removed, added, (_WORDS,))
        old_at, new_at = block.a + block.size, block.b + block.size
        yield "same", "".join(before[block.a : old_at])


def _shared_length(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (one, other) in pairs if one != other), min(len(first), len(second)))


def _replaced(old: str, new: str) -> Iterator[Piece]:
    """Yield the pieces that show `old` being replaced by `new`.

    A first word that both texts share, and whitespace that both end with, are marked as unchanged. So a word
    is not shown as changed when only the space after it differs.
    """
    old_word, new_word = (re.split(r"\s", text, maxsplit=1)[0] for text in (old, new))
    head = len(old_word) if old_word == new_word else 0
    space = _shared_length(*(list(reversed(text[max(head, len(text.rstrip())) :])) for text in (old, new)))
    yield "same", old[:head]
    yield "removed", old[head : len(old) - space]
    yield "added", new[head : len(new) - space]
    yield "same", old[len(old) - space :]
