"""Showing a run's progress: a line for each notable event and, on a terminal, a live status line."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from rondel_client.display import wording
from rondel_client.display.batch import BatchProgress
from rondel_client.display.gains import try_line
from rondel_client.display.repository import item_line
from rondel_client.display.terminal import say
from rondel_client.models import Approval, Event, ItemChange
from rondel_client.queries.operations import Queries
from rondel_client.service import Service
from rondel_core.address import Address
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.optimizing.paths import is_in, try_at
from rondel_core.text import counted, excerpt, printable, told_apart
from rondel_core.units import utc_time

if TYPE_CHECKING:
    from rich.status import Status

_BURST_SECONDS = 0.15
_SPEAKERS_SHOWN = 3
_SMALL_BATCH = 20
_ROUTINE = ("turn_ended", "iteration_ended", "loop_ended", "call_ended")


@asynccontextmanager
async def showing_progress(
    service: Service, run_id: str, *, prefix: str = "", live: bool = True, terse: bool = False
) -> AsyncIterator[None]:
    """Print the run's progress to standard error for as long as the `async with` block lasts.

    `terse` leaves out routine events and the live status line. It is for a run whose own program writes to
    the terminal.
    """
    spinner = None
    if live and not terse and sys.stderr.isatty():
        from rich.console import Console

        spinner = Console(stderr=True).status("starting")
        spinner.start()
    display, done = _Display(service.queries, run_id, prefix, spinner, terse=terse), asyncio.Event()

    async def keep_up() -> None:
        while not done.is_set():
            await subscription.wait(1)
            with suppress(TimeoutError):  # Events come in bursts, which are shown together.
                await asyncio.wait_for(done.wait(), _BURST_SECONDS)
            try:
                await asyncio.to_thread(display.catch_up)
            except UnavailableError:
                continue
            except Exception:
                log.error("progress could not be shown", exc_info=True)

    with service.following.watcher.subscribe(run_id, every_event=True) as subscription:
        following = asyncio.create_task(keep_up())
        try:
            yield
        finally:
            done.set()
            subscription.notify()
            await following
            if spinner:
                spinner.stop()


class _Display:
    def __init__(
        self, queries: Queries, run_id: str, prefix: str, spinner: Status | None, *, terse: bool
    ) -> None:
        self._terse = terse
        self._queries, self._run_id, self._prefix, self._spinner = queries, run_id, prefix, spinner
        self._seen = queries.latest_event(run_id)
        status = queries.status(run_id)
        loops = status.loops
        for approval in status.approvals:
            say(prefix + self._asking(approval))
        if status.waiting_for == "batch":
            say(f"{prefix}{status.waiting_reason}")
        self._batches = sum(each.state in ("running", "cancelling") for each in status.batches)
        self._caps = {loop.path: loop.max_iterations for loop in loops}
        running = [loop for loop in loops if loop.kind == "for_each" and loop.stop_reason is None]
        self._batch = (
            BatchProgress(running[0].path, running[0].max_iterations, running[0].items, time.time())
            if running
            else None
        )
        self._speaking: dict[str, None] = {}
        self._score = ""
        self._usd = status.cost.usd

    @property
    def _spend(self) -> str:
        return "cost unknown" if self._usd is None else wording.dollars(self._usd.normalize())

    def catch_up(self) -> None:
        while events := self._queries.events(self._run_id, self._seen)[0]:
            self._seen = events[-1].seq
            for event in (each for each in events if not (self._terse and each.type in _ROUTINE)):
                line, batch = self._line(event), self._batch
                if (
                    batch
                    and (event.type, event.path) == ("iteration_ended", batch.path)
                    and batch.count(event)
                ):
                    say(f"{self._prefix}{batch} · {self._spend}")
                # Cases and large batches print no routine events, which would bury the lines that matter.
                is_one_of_many = (batch and batch.total > _SMALL_BATCH) or is_in("case", event.path or "")
                if line and not (is_one_of_many and event.type in _ROUTINE):
                    say(self._prefix + line)
        if self._spinner:
            from rich.text import Text

            speakers = [self._place(path) for path in list(self._speaking)[:_SPEAKERS_SHOWN]]
            more = (
                f" and {len(self._speaking) - len(speakers)} more"
                if len(self._speaking) > len(speakers)
                else ""
            )
            parts = (
                str(self._batch or ""),
                f"{', '.join(speakers)}{more} speaking"
                if speakers
                else "waiting for a batch"
                if self._batches > 0
                else "working",
                self._score,
                self._spend,
            )
            self._spinner.update(Text(printable(" · ".join(part for part in parts if part))))

    def _line(self, event: Event) -> str | None:
        path, data = event.path or "", event.data
        match event.type:
            case "iteration_started":
                self._caps[path] = data["max_iterations"]
                if data["kind"] == "for_each" and self._batch is None:
                    self._batch = BatchProgress(path, data["max_iterations"], None, event.at.timestamp())
            case "turn_started":
                self._speaking[path] = None
            case "turn_ended":
                self._speaking.pop(path, None)
                turn = self._queries.transcript(self._run_id, data["n"] - 1, 1)[0]
                self._usd = (
                    None
                    if self._usd is None or (turn.model and turn.usd is None)
                    else self._usd + (turn.usd or 0)
                )
                note = f" ({turn.note or 'reused'})" if turn.note or turn.reused else ""
                return f"{self._place(path)}{note}: {excerpt(wording.turn_text(turn), 70)}  [{self._spend}]"
            case "attempt_failed" if data["retry_in"] is not None:
                self._speaking.pop(path, None)
                return f"{self._place(path)}: {data['reason']} Trying again {_when(event)}."
            case "iteration_ended" if data["score"] is not None:
                self._score = f"score {told_apart(data['score'])[0]}"
                return self._place(Address(path).iteration(data["iteration"])) + f" · {self._score}"
            case "repository_opened":
                return "\n".join(data["notes"])
            case "best_changed" if not data["iteration"]:
                self._score = "" if data["score"] is None else f"score {told_apart(data['score'])[0]}"
                unmet = "" if data["meets_require"] else "`require` does not hold yet"
                return " · ".join(filter(None, (self._place(path), "the start", self._score, unmet)))
            case "try_ended":
                made = try_at(Address(path).iteration(data["iteration"]), data["candidate"])
                return f"{self._place(made)}: {try_line(data)}"
            case "item_settled":
                return item_line(ItemChange(**data, path=path))
            case "failure_passed_over":
                return f"{self._place(path)} failed, and the flow goes on: {excerpt(data['error'], 300)}"
            case "call_ended":
                return f"{self._place(path)}{' → ' + data['tool'] if data['tool'] else ''}: {data['summary']}"
            case "approval_requested":
                return self._asking(self._queries.approval(self._run_id, data["id"]))
            case "sleep_started":
                return f"{self._place(path)}: sleeps until {utc_time(data['ends_at'])}"
            case "batch_submitted":
                self._batches += 1
                what = f"{counted(data['requests'], 'request')} to {data['provider']}"
                return f"Sent {what} as the batch {data['id']}, at {utc_time(event.at.timestamp())}."
            case "batch_ended":
                self._batches -= 1
                return f"The batch {data['id']} has ended: {data['state']}."
            case "run_hurried":
                return "Hurried: what has not finished goes as usual."
            case "replay_differed":
                return f"{data['difference']} New calls are paid for."
            case "warning":
                return f"warning: {data['message']}"
            case "budget_spent":
                return str(data["reason"])
            case "run_paused" | "run_unpaused":
                return "Paused." if event.type == "run_paused" else "Going on."
            case "step_ended":
                self._speaking.pop(path, None)
            case "loop_ended":
                ending = wording.loop_ending(
                    data["kind"], data["stop_reason"], data["iteration"], data["best_iteration"]
                )
                self._caps.pop(path, None)
                self._batch = None if self._batch and self._batch.path == path else self._batch
                return f"{self._place(path)} {ending}"
        return None

    def _asking(self, approval: Approval) -> str:
        command = f"rondel approve {self._run_id} --request {approval.id}"
        shown = "\n".join(wording.approval_lines(approval))
        return f"Approval needed: {shown}\n  Answer from another terminal: {command} (or reject)"

    def _place(self, path: str) -> str:
        """Format an address for people: `refine[2]/draft` becomes `refine 2/5 · draft`."""
        words = []
        for step, number in Address(path).steps():
            cap = self._caps.get(step)
            words.append(
                step.step_id + ("" if number is None else f" {number}/{cap}" if cap else f" {number}")
            )
        return " · ".join(words)


def _when(failure: Event) -> str:
    seconds = failure.data["retry_in"]
    return f"in {seconds:.0f} s" if seconds < 120 else f"at {utc_time(failure.at.timestamp() + seconds)}"
