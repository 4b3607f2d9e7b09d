"""Storing values, and turning references back into them."""

from __future__ import annotations

import json
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from cachetools import TTLCache

from rondel_core.errors import StepError
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry
from rondel_core.messages.python_values import restore
from rondel_core.messages.refs import Ref
from rondel_store.db.transaction import Transaction

_CACHED_BYTES = 48 * 1024 * 1024
# Most values are read once, by the next step. One that is needed later costs a query.
_CACHED_SECONDS = 30
_ENTRY_OVERHEAD = 200
_ROWS_A_STATEMENT = 16
_BYTES_A_STATEMENT = 1024 * 1024


def save(tx: Transaction, run_id: str, values: Mapping[str, str]) -> None:
    some: list[str] = []
    size = 0
    for number, (key, body) in enumerate(values.items(), 1):
        some += (run_id, key, body)
        size += len(body)
        if number == len(values) or len(some) == 3 * _ROWS_A_STATEMENT or size > _BYTES_A_STATEMENT:
            rows = ", ".join(["(?, ?, ?)"] * (len(some) // 3))
            tx.run(f"INSERT INTO texts (run_id, key, body) VALUES {rows} ON CONFLICT DO NOTHING", *some)
            some, size = [], 0


def iteration_refs(tx: Transaction, run_id: str, loop: str, length: int) -> list[Ref]:
    found: list[Ref] = [None] * length
    sql = "SELECT number, value_ref FROM iterations WHERE run_id = ? AND loop = ? AND number <= ?"
    for number, ref in tx.tuples(sql, run_id, loop, length):
        found[number - 1] = json.loads(ref)
    return found


class Cache:
    """A cache of recently used values, limited by their total size.

    A key is a hash of its value, so no entry can go stale.
    """

    def __init__(self) -> None:
        self.entries: TTLCache[Any, tuple[Any, int]] = TTLCache(
            _CACHED_BYTES, _CACHED_SECONDS, getsizeof=itemgetter(1)
        )
        self.lock = threading.Lock()

    def remember(self, run_id: str, saved: Mapping[str, str]) -> None:
        """Cache values that were just stored, since the next step is likely to read them."""
        for key, body in saved.items():
            self.put((run_id, key), json.loads(body), len(body))

    def put(self, key: Any, value: Any, size: int) -> None:
        with self.lock:
            self.entries[key] = (value, min(size + _ENTRY_OVERHEAD, _CACHED_BYTES))


class Values:
    """Reads one run's stored values.

    The objects returned are shared through the cache, so copy one before changing it.
    """

    def __init__(self, tx: Transaction, run_id: str, cache: Cache | None = None) -> None:
        self.tx = tx
        self._run_id = run_id
        self._cache = cache or Cache()

    def of_run(self, run_id: str | None) -> Values:
        return Values(self.tx, run_id or self._run_id, self._cache)

    def resolve(self, ref: Ref) -> Any:
        match ref:
            case str():
                return self._load(ref)
            case dict():
                return {name: self.resolve(part) for name, part in ref.items()}
            case [refs.WORD, text]:
                return text
            case [refs.LIST, key]:
                return [self.resolve(part) for part in self._load(key)]
            case [refs.ITEMS, key]:
                return list(self.items(key))
            case [refs.ITEM, key, index]:
                pages = self._load(key)
                first, page = pages[bisect_right(pages, index, key=lambda entry: entry[0]) - 1]
                return self._load(page)[index - first]
            case [refs.SO_FAR, loop, length]:
                return [self.resolve(part) for part in iteration_refs(self.tx, self._run_id, loop, length)]
            case [refs.TURNS, head]:
                spoken = (entry for entry in self.conversation(head) if entry.party is not None)
                return [{"party": entry.party, "name": entry.name, "text": entry.text} for entry in spoken]
            case [refs.THREAD, head]:
                return [
                    {"role": entry.role, "text": entry.text}
                    for entry in self.conversation(head)
                    if not entry.summary
                ]
            case [refs.SEQUENCE, parts]:
                return [self.resolve(part) for part in parts]
            case [refs.JOINED, separator, parts]:
                return separator.join(filter(None, map(self.resolve, parts)))
            case [refs.TYPED, plain, *_]:
                return self.resolve(plain)
        return ref

    def restored(self, ref: Ref) -> Any:
        """As `resolve`, but a fresh copy, with the Python types that went in."""
        match ref:
            case dict():
                return {name: self.restored(part) for name, part in ref.items()}
            case [refs.LIST | refs.SEQUENCE as tag, parts]:
                return [self.restored(part) for part in (self._load(parts) if tag == refs.LIST else parts)]
            case [refs.THREAD, head]:
                return list(self.conversation(head))
            case [refs.TYPED, plain, key]:
                return restore(self.resolve(plain), self._load(key))
            case [refs.TYPED, plain, key, index]:
                shapes = self._load(key).get("parts")
                return restore(self.resolve(plain), shapes and shapes[index])
        return restore(self.resolve(ref), None)

    def items(self, key: str) -> Iterator[Any]:
        """The members of a list that was stored in pages."""
        return (item for _, page in self._load(key) for item in self._load(page))

    def conversation(self, head: str | None) -> tuple[Entry, ...]:
        """The entries of the conversation that ends at `head`, oldest first.

        Caching the result evicts the shorter conversation that it extends, so memory grows only linearly with
        a conversation's length.
        """
        newer: list[Entry] = []
        older: tuple[Entry, ...] = ()
        key = head
        while key is not None:
            with self._cache.lock:
                known = self._cache.entries.pop((self._run_id, "conversation", key), None)
            if known:
                older = known[0]
                break
            link = self._load(key)
            fields = {name: part for name, part in link.items() if name != "before"}
            newer.append(Entry(**fields | {"text": self._load(link["text"])}))
            key = link.get("before")
        entries = older + tuple(reversed(newer))
        self._cache.put(
            (self._run_id, "conversation", head), entries, sum(len(entry.text) for entry in entries)
        )
        return entries

    def _load(self, key: str) -> Any:
        with self._cache.lock:
            if known := self._cache.entries.get((self._run_id, key)):
                return known[0]
        if (
            body := self.tx.value("SELECT body FROM texts WHERE run_id = ? AND key = ?", self._run_id, key)
        ) is None:
            raise StepError(
                "A value of this run is missing from the store. Was the store restored from an older backup?",
                code="VALUE_MISSING",
            )
        self._cache.put((self._run_id, key), value := json.loads(body), len(body))
        return value


class ValuesBeforeSaving(Values):
    def __init__(self, unsaved: Mapping[str, str]) -> None:
        self._unsaved = unsaved

    def _load(self, key: str) -> Any:
        return json.loads(self._unsaved[key])
