"""References: how the workflow holds a value without holding its text.

A reference is JSON:

- a string is the key of a stored value;
- null, a boolean or a number is itself;
- an object is an object of references;
- a list starts with one of the tags below, which says how to build the value.
"""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from rondel_core import limits
from rondel_core.errors import StepError
from rondel_core.messages.python_values import flatten
from rondel_core.text import compact_json

Ref = Any

WORD = "word"  # [WORD, text]: a word of the engine's own, such as a stop reason
LIST = "list"  # [LIST, key]: the stored value is a list of references
ITEMS = "items"  # [ITEMS, key]: the stored value is a list of [first index, key of a page of items]
ITEM = "item"  # [ITEM, key, index]: one item of such a list
SO_FAR = "so_far"  # [SO_FAR, loop path, length]: a loop's finished iterations, null for the rest
TURNS = "turns"  # [TURNS, key]: a conversation as [{party, name, text}]
THREAD = "thread"  # [THREAD, key]: a conversation as [{role, text}]
SEQUENCE = "sequence"  # [SEQUENCE, references]
JOINED = "joined"  # [JOINED, separator, references]: one text, made of those that are not empty
TYPED = "typed"  # [TYPED, reference, key of its shape], and for one item of a list, its index

_PAGE_ITEMS = 256
_PAGE_BYTES = 256 * 1024


def word(text: str) -> Ref:
    return [WORD, text]


class UnsavedValues(Mapping[str, str]):
    """Values on their way to the store, as key and JSON. Equal values share a key."""

    @abstractmethod
    def __setitem__(self, key: str, body: str) -> None: ...

    def add(self, value: Any) -> str:
        return self._add_json(compact_json(value))

    def add_checked(self, value: Any, what: str) -> Ref:
        """Add a user's or a model's value, within the size limit. Null needs no storing."""
        if value is None:
            return None
        return self._add_json(_within_limit(compact_json(value), what))

    def add_typed(self, value: Any, what: str) -> Ref:
        """Add a Python value, so that a function can get it back as it was."""
        try:
            plain, shape = flatten(value)
            ref = self.add_checked(plain, what)
        except ValueError as error:
            raise StepError(
                f"{what} cannot be stored: {error}. Use JSON values, pydantic models, dataclasses, dates or decimals.",
                code="UNSTORABLE_VALUE",
            ) from None
        return ref if shape is None else [TYPED, ref, self.add(shape)]

    def add_items(self, items: Iterable[Any]) -> tuple[str, int]:
        """Add a list in pages, so that one item can be read without the rest. Gives its key and length."""
        pages: list[tuple[int, str]] = []
        page: list[str] = []
        count = size = 0

        def close_page() -> None:
            pages.append((count - len(page), self._add_json(f"[{','.join(page)}]")))
            page.clear()

        for item in items:
            count += 1
            if count > limits.ITEMS:
                raise StepError(
                    f"The list is over the limit of {limits.ITEMS:,} items.", code="LIMIT_EXCEEDED"
                )
            page.append(_within_limit(compact_json(item), f"Item {count}"))
            size += len(page[-1])
            if len(page) == _PAGE_ITEMS or size >= _PAGE_BYTES:
                close_page()
                size = 0
        if page:
            close_page()
        return self.add(pages), count

    def _add_json(self, body: str) -> str:
        key = hashlib.blake2b(body.encode(), digest_size=12).hexdigest()
        self[key] = body
        return key


class NewValues(dict[str, str], UnsavedValues):
    """Held in memory."""


def _within_limit(body: str, what: str) -> str:
    if len(body) * 4 > limits.VALUE_BYTES and len(body.encode()) > limits.VALUE_BYTES:
        raise StepError(
            f"{what} is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB for one value.",
            code="LIMIT_EXCEEDED",
        )
    return body
