"""All that happened in a run, in order, put together from its events."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from rondel_client.models import ReadModel, Turn, moment
from rondel_client.queries.checks import Check, Checks
from rondel_client.queries.turns import turn_of
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.messages.conversation import Attachment
from rondel_core.messages.results import FunctionResult
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, exchanges, results, transcript
from rondel_store.runs.events import EventRow, Scope
from rondel_store.runs.runs import RunRow
from rondel_store.runs.transcript import TurnRow
from rondel_store.runs.values import Values

Kind = Literal[
    "turn", "steer", "compaction", "command", "function", "program", "approval", "answer",
    "wait", "sleep", "failure", "budget", "iteration", "try", "warning", "run",
]  # fmt: skip
_KINDS_OF_EVENT: dict[str, tuple[Kind, ...]] = {
    "turn_ended": ("turn", "steer", "compaction"),
    "call_ended": ("command", "function"),
    "program_ended": ("program",),
    "approval_requested": ("approval",),
    "approval_answered": ("answer",),
    "attempt_failed": ("wait",),
    "sleep_started": ("sleep",),
    "failure_passed_over": ("failure",),
    "budget_spent": ("budget",),
    "iteration_ended": ("iteration",),
    "try_ended": ("try",),
    **dict.fromkeys(("warning", "replay_differed"), ("warning",)),
    **dict.fromkeys(("batch_submitted", "batch_ended", "run_hurried"), ("run",)),
    **dict.fromkeys(("run_started", "run_resumed", "run_paused", "run_unpaused", "run_ended"), ("run",)),
}
_A_VOTE = re.compile(r"(until\d+)?\.?(?:vote(\d+))?(?:\.?\d+)?")
"""The part of a judge's address: its condition, its vote from the second on, and any repair."""


class TimelineEntry(ReadModel):
    seq: int
    at: datetime
    kind: Kind
    step: str | None
    path: str | None
    turn: Turn | None = None
    data: dict[str, Any]


@dataclass(frozen=True)
class Window:
    most: int
    after: int | None = None
    """List the entries after this event number. With None, list the latest entries."""
    before: int | None = None
    kinds: Collection[Kind] | None = None
    under: str | None = None
    step: str | None = None
    only_trouble: bool = False


def entries_of(tx: Transaction, run: RunRow, window: Window) -> list[TimelineEntry]:
    wanted = window.kinds
    types = [name for name, kinds in _KINDS_OF_EVENT.items() if not wanted or set(kinds) & set(wanted)]
    backwards, before = window.after is None, window.before or 2**62
    start = before if window.after is None else window.after
    rows = events.walk(tx, run.id, types, Scope(window.under, window.step), start, backwards=backwards)
    entries = map(_Reader(tx, run).entry, (row for row in rows if row.seq < before))
    fitting = (each for each in entries if each and (not wanted or each.kind in wanted))
    found = list(islice(filter(_is_trouble, fitting) if window.only_trouble else fitting, window.most))
    return found[::-1] if backwards else found


def _is_trouble(entry: TimelineEntry) -> bool:
    if entry.turn:
        return any(entry.turn.tool_failures) or entry.turn.note not in (None, "steer", "summary", "reported")
    is_wrong = entry.data.get("error") or entry.data.get("exit_code")
    return bool(is_wrong) or entry.kind in ("wait", "budget", "warning")


def attachment_of(tx: Transaction, run_id: str, number: int, position: int) -> tuple[str, bytes]:
    """Return the media type and bytes of a file attached to turn `number`. `position` counts from 1."""
    values = Values(tx, run_id)
    files = [file for row in transcript.after(tx, run_id, number - 1, 1) for file in _attached(row, values)]
    if not 0 < position <= len(files):
        raise InputError(f"Turn {number} has no attachment {position}.")
    file = files[position - 1]
    return file["media_type"], base64.b64decode(values.of_run(file.get("run")).resolve(file["key"]))


def _attached(row: TurnRow, values: Values) -> list[Attachment]:
    """The files that were new in the turn's request."""
    files: list[Attachment] = []
    key = (values.resolve(row.request_key) or {}).get("thread")
    while key and (link := values.resolve(key))["role"] != "assistant":
        files, key = [*link.get("attachments", ()), *files], link.get("before")
    return files


class _Reader:
    def __init__(self, tx: Transaction, run: RunRow) -> None:
        self._tx, self._run, self._values = tx, run, Values(tx, run.id)
        self._checks = Checks(tx, run.id, self._values)

    def entry(self, row: EventRow) -> TimelineEntry | None:
        found: dict[str, Any] | None = {"kind": _KINDS_OF_EVENT[row.type][0], "data": row.data}
        path = Address(row.path or "")
        match row.type:
            case "turn_ended":
                found = self._turn(row.data["n"])
            # A tool call gets no entry: its result is shown with the turn that asked for it.
            case "call_ended":
                found = None if row.data["tool"] else self._call(path, row.data)
            case "iteration_ended":
                checks = self._checks.of_functions(path.iteration(row.data["iteration"]))
                found = {"kind": "iteration", "data": row.data | {"checks": checks}}
            case _ if row.type.startswith("run_"):
                found = {"kind": "run", "data": row.data | {"event": row.type}}
        if found is None:
            return None
        return TimelineEntry(seq=row.seq, at=moment(row.at), step=row.step, path=row.path, **found)

    def _turn(self, number: int) -> dict[str, Any]:
        (row,) = transcript.after(self._tx, self._run.id, number - 1, 1)
        files = [
            {"name": file["name"], "media_type": file["media_type"]} for file in _attached(row, self._values)
        ]
        return {
            "kind": "compaction" if row.note in transcript.NO_ANSWER else "turn" if row.model else "steer",
            "turn": turn_of(row, self._values),
            "data": {
                "attachments": files,
                "replayed": exchanges.was_replayed(self._tx, self._run.id, row),
                "votes": self._votes_up_to(row),
            },
        }

    def _votes_up_to(self, row: TurnRow) -> list[Check]:
        """For a judge's turn that gave a verdict: the votes so far, of which this is the last."""
        found = _A_VOTE.fullmatch(row.address.part)
        if not (found and row.model and row.note != "unreadable"):
            return []
        if not (found[1] or "judge" in self._step(row.address.step_id)):
            return []
        votes, number = self._checks.votes_of(row.address.path.with_part(found[1] or "")), int(found[2] or 1)
        return votes[:number] if len(votes) >= number else []

    def _call(self, path: Address, data: dict[str, Any]) -> dict[str, Any] | None:
        step, result = self._step(path.step_id, data.get("node")), self._result(path)
        value = self._values.resolve(result.value) if result else data["summary"]
        reused = {"reused": bool(result and result.reused)}
        if "approval" in step or "sleep" in step:
            return None
        if "shell" not in step:
            return {"kind": "function", "data": {"function": step.get("call"), "value": value, **reused}}
        is_whole = result and not (step.get("as_text") or step.get("json"))
        printed: Any = (
            value if is_whole else {"exit_code": 0 if result else None, "stdout": value, "stderr": ""}
        )
        return {"kind": "command", "data": {"command": step["shell"], **printed, **reused}}

    def _result(self, address: Address) -> FunctionResult | None:
        found = results.get(self._tx, self._run.id, address, FunctionResult)
        return found if isinstance(found, FunctionResult) else None

    def _step(self, step_id: str, node: int | None = None) -> dict[str, Any]:
        """A step's definition, by its place in the flow. With only an id that different steps share, it is empty."""
        fitting = self._steps[step_id]
        if node in fitting:
            return fitting[node]
        first = next(iter(fitting.values()), {})
        return first if all(each == first for each in fitting.values()) else {}

    @cached_property
    def _steps(self) -> defaultdict[str, dict[int, dict[str, Any]]]:
        from rondel_core.flow.model import Flow
        from rondel_core.flow.queries import walk

        flow = Flow.model_validate(self._values.resolve(self._run.submission_key)["flow"])
        steps = defaultdict[str, dict[int, dict[str, Any]]](dict)
        for node, (step, _) in enumerate(walk(flow)):
            if not step.children():
                steps[step.id][node] = step.model_dump(by_alias=True)
        return steps
