"""Checking, before a run starts, that a batch's items have what its steps read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rondel_core.errors import StepError, did_you_mean
from rondel_core.languages.expressions import expression_reads, holds
from rondel_core.languages.expressions.values import to_number
from rondel_core.languages.field_reads import FieldPath
from rondel_core.planning.item_reads import ItemRead, Test
from rondel_core.planning.plan import Finding
from rondel_core.text import counted, excerpt

_MISSING = object()


def outcome_of(tests: Iterable[Test], names: Mapping[str, Any]) -> bool | None:
    """Whether a step behind these tests will run, or None if that depends on more than `names`."""
    outcome: bool | None = True
    for source, wanted in tests:
        with suppress(StepError):
            if _variables_in(source) <= names.keys():
                if holds(source, names) != wanted:
                    return False
                continue
        outcome = None
    return outcome


@lru_cache(maxsize=512)
def _variables_in(source: str) -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in expression_reads(source))


@dataclass
class _Gap:
    """The items that lack a field where the flow may read it."""

    read: ItemRead
    first: int
    count: int = 0
    is_certain: bool = False
    """Whether the flow is sure to read the field for at least one of these items."""


class ItemCheck:
    def __init__(
        self, reads: Sequence[ItemRead], known: Mapping[str, Any], item_names: Sequence[str]
    ) -> None:
        """`known` holds the variables whose values are final. `item_names` are the variables for the item."""
        self.reads = reads
        self._known, self._item_names = known, item_names
        self._by_path: dict[FieldPath, list[ItemRead]] = {}
        for read in reads:
            self._by_path.setdefault(read.field.path, []).append(read)
        self._by_path.pop((), None)
        self._numeric = [read for read in reads if read.field.as_number and read.field.path]
        self._found: set[FieldPath] = set()
        self._fields: dict[str, None] = {}
        self._gaps: dict[FieldPath, _Gap] = {}
        self._not_numbers: dict[FieldPath, tuple[ItemRead, int, str]] = {}

    @property
    def wanted(self) -> set[str]:
        """The top-level fields of an item that the flow reads."""
        return {path[0] for path in self._by_path}

    def watching(self, items: Iterable[Any]) -> Iterator[Any]:
        for number, item in enumerate(items, 1):
            self.see(number, item)
            yield item

    def see(self, number: int, item: Any) -> None:
        if isinstance(item, dict) and len(self._fields) < 1000:
            self._fields |= dict.fromkeys(item)
        for path, reads in self._by_path.items():
            if _at(item, path) is not _MISSING:
                self._found.add(path)
                continue
            outcomes = [(read, self.reaches(read, item)) for read in reads if not read.field.optional]
            if reached := [read for read, outcome in outcomes if outcome is not False]:
                gap = self._gaps.setdefault(path, _Gap(reached[0], number))
                gap.count += 1
                gap.is_certain |= any(outcome for _, outcome in outcomes)
        for read in self._numeric:
            value = _at(item, read.field.path)
            is_text = isinstance(value, str) and math.isnan(to_number(value))
            if is_text and any(map(str.isdigit, value)) and self.reaches(read, item) is not False:
                self._not_numbers.setdefault(read.field.path, (read, number, value))

    def reaches(self, read: ItemRead, item: Any) -> bool | None:
        """Whether the flow gets to this read for this item, or None if that cannot be told yet."""
        context = read.field.context
        if not all(_has_value(item, path) for path in context.only_with):
            return False
        if any(_has_value(item, path) for path in context.only_without):
            return False
        outcome = self.runs(read.tests, item)
        # Conditions differ on whether a blank or a zero counts as a value, so the outcome is then unknown.
        has_blank = any(_at(item, path) is not _MISSING for path in context.only_without)
        return None if outcome and (context.conditional or has_blank) else outcome

    def runs(self, tests: Iterable[Test], item: Any) -> bool | None:
        return outcome_of(tests, {**self._known, **dict.fromkeys(self._item_names, item)})

    def faults(self, source: str, noun: str, hints: Sequence[str] = ()) -> Iterator[Finding]:
        """Yield the faults of the items. Call this after every item has been seen.

        For the messages, `source` names where the items came from, and `noun` is "field" or "column".
        """
        for path, reads in self._by_path.items():
            gap, name = self._gaps.get(path), self._spelt(path)
            if path in self._found:
                if gap and gap.is_certain:
                    which = f"{counted(gap.count, 'item')}, from item {gap.first}"
                    message = f"The flow reads `{name}`, but in {source} it is missing from {which}. {_remedy(name)}"
                    yield Finding("MISSING_FIELD", message, gap.read.at, path[-1])
                continue
            # No item has this field. That is a fault if the flow needs it, or if its name looks like a
            # misspelling of a field that the items have and the flow never reads.
            is_own = path[0] not in self._fields
            hint = did_you_mean(".".join(path), self._fields.keys() - self.wanted, 0.65 if gap else 0.8)
            if gap or (is_own and hint):
                listed = ", ".join(list(self._fields)[:20])
                sentences = [
                    f"The flow reads `{name}`, but {source} has no such {noun}.{hint if is_own else ''}",
                    f"Its {noun}s are: {listed}."
                    if listed
                    else f"Its items are not objects: read `{self._item_names[0]}` itself.",
                    *hints,
                    *([_remedy(name)] if gap and listed else []),
                ]
                yield Finding(
                    "MISSING_FIELD", " ".join(sentences), (gap.read if gap else reads[0]).at, path[-1]
                )
        for path, (read, number, value) in self._not_numbers.items():
            yield Finding(
                "NOT_A_NUMBER",
                f"The flow computes with `{self._spelt(path)}`, but item {number} of {source} has `{excerpt(value, 40)}`. "
                "Write or format it as a plain number such as 1234.5, or remove the other characters in the "
                f"expression, as in `Number({self._spelt(path)}.replaceAll(',', ''))`.",
                read.at,
                path[-1],
            )

    def notes(self, source: str, noun: str) -> Iterator[str]:
        if self._fields and self._by_path and not self._found:
            names = ", ".join(f"`{self._spelt(path)}`" for path in self._by_path)
            yield f"{source} has no {noun} that the flow names ({names}). Check that these are the right items."

    def _spelt(self, path: FieldPath) -> str:
        return self._item_names[0] + "".join(
            f".{key}" if key.isidentifier() else f'["{key}"]' for key in path
        )


def _remedy(name: str) -> str:
    return f"Add it, or allow for its absence, as in `{{{{ {name} | default('') }}}}` or `when: {name}`."


def _has_value(item: Any, path: FieldPath) -> bool:
    return (value := _at(item, path)) is not _MISSING and bool(value)


def _at(item: Any, path: FieldPath) -> Any:
    """The value at `path` in an item, or `_MISSING`.

    A null counts as a value, since the data gives it on purpose. Any path below a null gives None too.
    """
    for key in path:
        if item is None:
            return None
        if isinstance(item, dict):
            item = item.get(key, _MISSING)
        elif isinstance(item, str | list) and (key == "length" or key.isdigit()):
            return len(item) if key == "length" else None
        else:
            return _MISSING
    return item
