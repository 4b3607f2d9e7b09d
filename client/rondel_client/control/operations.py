"""The operations that change a run. Each goes to the store first, which decides; Temporal hears afterwards."""

from __future__ import annotations

import asyncio
import getpass
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rondel_client.control.answers import answer
from rondel_client.models import RunStatus
from rondel_client.queries.lookup import require_run, require_text
from rondel_client.queries.operations import Queries
from rondel_client.submit.new_run import note_who_resumes, require_replies_to_drop
from rondel_client.submit.parentage import enclosing_step
from rondel_client.temporal.link import TemporalLink
from rondel_core.billing.economy import economy_option
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, Remedy, UnavailableError
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import NewValues, word
from rondel_core.messages.submission import ReplayMode
from rondel_core.units import duration_option
from rondel_repositories.tidying import tidy
from rondel_store import Store
from rondel_store.coordination import leases
from rondel_store.db.transaction import Transaction
from rondel_store.runs import command_spans, erasure, exchanges, family, runs, steers, values
from rondel_store.runs.runs import RunRow

if TYPE_CHECKING:
    from rondel_client.submit.readiness import RemoteCallers
    from rondel_client.temporal.executions import Executions


_NO_STEER = (
    "This run's prompts are written by your own code, which Rondel passes on unchanged, so it cannot be steered. "
    "Stop it, change the code, and resume."
)


@dataclass(frozen=True)
class ResumeOptions:
    """The settings that a resume can change. An option that is left out keeps the value that the run had."""

    max_wait: str | float | None = None
    replay: bool | None = None
    strict: bool | None = None
    compact: bool = False
    drop_last: int | None = None
    allow_differing: bool = False
    allow_changed_files: bool = False
    """These three act once, on what is recorded now."""
    economy: str | float | None = None


class Control:
    def __init__(
        self, settings: Settings, store: Store, temporal: TemporalLink, remote: RemoteCallers | None
    ) -> None:
        self._settings, self._store, self._temporal, self._remote = settings, store, temporal, remote
        self._queries = Queries(store)

    async def cancel(self, run_id: str) -> RunStatus:
        """Cancel a run, with the runs that it started or resumed. A run that has ended stays as it is.

        Once the cancel is committed to the store, no request can be sent for the run.
        """
        run = await self._change(run_id, lambda tx, run: runs.end(tx, run.id, "cancelled", early=True))
        if run.status == "cancelled":
            for child in await asyncio.to_thread(self._live_family, run_id):
                await self.cancel(child.id)
            is_served = await asyncio.to_thread(self._queries.is_served, run.queue)
            await self._temporal.if_running(lambda executions: executions.close(run, served=is_served))
            await self._tidy()
        return await self._status(run_id)

    async def pause(self, run_id: str) -> RunStatus:
        """Pause a run, with the runs that it started or resumed. Calls in flight finish, and no other is
        sent.
        """
        await self._change(run_id, lambda tx, run: _pause_family(tx, _require_live(run), True))
        return await self._status(run_id)

    async def unpause(self, run_id: str) -> RunStatus:
        await self._change(run_id, lambda tx, run: _pause_family(tx, run, False))
        await self._wake_unpaused(run_id)
        return await self._status(run_id)

    async def hurry(self, run_id: str) -> RunStatus:
        """End the `economy` of a run, and of the runs that it started. Its worker then cancels its batches."""
        await self._change(run_id, lambda tx, run: None if run.status == "failed" else _require_live(run))
        for each in {run_id, *(run.id for run in await asyncio.to_thread(self._live_family, run_id))}:
            await self._change(each, lambda tx, run: runs.hurry(tx, run.id))
        return await self._status(run_id)

    async def steer(self, run_id: str, text: str, request_id: str | None = None) -> RunStatus:
        """A steer that is sent again with the same `request_id` is used once."""
        if not text.strip():
            raise InputError("The steer is empty. Write what the next turn should be told.")

        def add(tx: Transaction, run: RunRow) -> None:
            if not run.deleted and values.Values(tx, run.id).resolve(run.submission_key).get("own_code"):
                raise InputError(_NO_STEER, code="NOT_STEERABLE")
            new = NewValues()
            if request_id and (before := steers.text_of_request(tx, run.id, request_id)):
                if before != new.add(text):
                    raise InputError(
                        "That key was already used for another steer of this run. Send this one with a new key."
                    )
                return
            steers.add(
                tx,
                (require_text(run) if run.status == "failed" else _require_live(run)).id,
                new.add(text),
                request_id=request_id,
            )
            values.save(tx, run.id, new)

        await self._change(run_id, add)
        return await self._status(run_id)

    async def answer(
        self,
        run_id: str,
        approved: bool,
        request: str | None = None,
        comment: str | None = None,
        by: str | None = None,
        text: str | None = None,
    ) -> RunStatus:
        with suppress(OSError, KeyError):
            by = by or ("api" if self._remote else getpass.getuser())
        run = await self._change(
            run_id, lambda tx, run: answer(tx, run.id, approved, request, comment, by, text)
        )
        # If this signal is lost, the next worker to check the run finds the answer in the store.
        await self._temporal.if_running(partial(_wake, run))
        return await self._status(run_id)

    async def resume(self, run_id: str, options: ResumeOptions, request_id: str | None = None) -> RunStatus:
        """Hand a failed run, or one whose own process is gone, to the workers. A paused one is unpaused.

        Sent again with the same `request_id`, it does nothing, even if the run has failed again since.
        """
        if await asyncio.to_thread(self._queries.was_resumed_by, run_id, request_id):
            return await self._status(run_id)
        submission = None
        if (await asyncio.to_thread(self._queries.row, run_id)).status in ("running", "failed"):
            flow, submission = await asyncio.to_thread(self._queries.submitted, run_id)
            if self._remote:  # Before anything changes, so that a refused resume unpauses nothing.
                await asyncio.to_thread(self._remote.require_ready, run_id, flow, submission, self._settings)
        run = await self.prepare_to_resume(run_id, options)
        if submission and (
            moved := await self.move(run, self._settings.queue_for(submission.host), request_id)
        ):
            # If Temporal is down, a worker starts the workflow later, when it looks for runs that have none.
            with suppress(UnavailableError):
                await (await self._temporal.executions()).launch(moved)
        return await self._status(run_id)

    async def prepare_to_resume(self, run_id: str, options: ResumeOptions) -> RunRow:
        """Do the first part of any resume: record who resumes the run, unpause it, and store the options.

        This part is the same whether this process or the shared workers then work on the run.
        """
        step = await asyncio.to_thread(enclosing_step, "resume", self._store, self._settings)

        def change(tx: Transaction, run: RunRow) -> None:
            if run.status in ("running", "failed"):
                note_who_resumes(tx, run, step)
            elif step and run.stopped_by:
                raise InputError(
                    f"A budget stopped the run `{run.id}` before its end, so resuming it would give only part of its work.",
                    code="RUN_ENDED",
                    remedy=Remedy("{} goes on from it.", "fork", run.id),
                )
            _pause_family(tx, run, False)
            if replay := replay_mode(options.replay, options.strict):
                runs.set_replay(tx, run.id, replay)
            if options.max_wait is not None:
                runs.set_max_wait(tx, run.id, duration_option("max_wait", options.max_wait))
            if economy := economy_option(options.economy):
                runs.set_economy(tx, run.id, economy)
            if options.compact:
                runs.set_compacts(tx, run.id)
            _amend_record(tx, run, options)

        run = await self._change(run_id, change)
        await self._wake_unpaused(run_id)
        return run

    async def _wake_unpaused(self, run_id: str) -> None:
        """Signal the workflows of the run and its family whose pause has ended, so that they go on.

        If a signal is lost, a worker's periodic check sends it again.
        """
        for run in await asyncio.to_thread(self._live_family, run_id):
            if run.unheard_unpauses:
                await self._temporal.if_running(partial(_wake, run))

    async def move(
        self, seen: RunRow, queue: str | None = None, request_id: str | None = None
    ) -> RunRow | None:
        """Begin a new epoch of a failed or stranded run, on `queue` or else on a queue of the run's own.

        A run is stranded if it is on another queue, which no live worker serves. Returns the updated row, or
        None if the run is still in the epoch of `seen`.
        """
        executions, target = await self._temporal.executions(), queue or runs.own_queue(seen.id, seen.stamp)

        def begin_epoch(tx: Transaction, run: RunRow) -> None:
            stranded = not run.ended and run.queue != target and not leases.has_a_worker(tx, run)
            if run.epoch == seen.epoch and (stranded or run.status == seen.status == "failed"):
                runs.begin_epoch(tx, run, target, own=queue is None, request_id=request_id)

        if (run := await self._change(seen.id, begin_epoch)).epoch == seen.epoch:
            return None
        await executions.close(seen, served=False)
        return run

    async def dismiss(self, run_id: str) -> RunStatus:
        """Take an ended run off the list of what needs a person."""
        await self._change(run_id, lambda tx, run: runs.dismiss(tx, run.id))
        return await self._status(run_id)

    async def delete(self, run_id: str) -> RunStatus:
        await self._erase(run_id)
        await asyncio.to_thread(self._store.scrub)
        await self._tidy()
        return await self._status(run_id)

    async def prune(self, older_than: str | float, *, dry_run: bool = False) -> list[str]:
        if isinstance(older_than, str) and not older_than.strip()[-1:].isalpha():
            raise InputError(f"Give `older_than` a unit, such as {older_than}d or {older_than}h.")
        old = await asyncio.to_thread(self._queries.ended_before, duration_option("older_than", older_than))
        if not dry_run:
            for run_id in old:
                await self._erase(run_id)
            await asyncio.to_thread(self._store.shrink)
            await self._tidy()
        return old

    async def note_log(self, run_id: str, log: Path) -> None:
        await self._change(run_id, lambda tx, run: runs.set_log(tx, run.id, str(log)))

    async def give_up(self, run_id: str, code: str, message: str) -> None:
        """Fail a run that no process can work on. It can be resumed."""
        failure = Failure(code, word(message))
        run = await self._change(
            run_id, lambda tx, run: runs.end(tx, run.id, "failed", early=True, failure=failure)
        )
        await self._temporal.if_running(lambda executions: executions.close(run, served=False))

    async def _erase(self, run_id: str) -> None:
        log = (await self._change(run_id, _erase)).log
        # The path comes from the store, so only a file in this host's own folder of logs is removed.
        if log and Path(log).parent == self._settings.home / "logs":
            Path(log).unlink(missing_ok=True)

    async def _tidy(self) -> None:
        await asyncio.to_thread(tidy, self._store, self._settings.home)

    async def _change(self, run_id: str, change: Callable[[Transaction, RunRow], object]) -> RunRow:
        """Apply `change` in one commit under the run's lock, and return the run's updated row."""

        def commit() -> RunRow:
            with self._store.write() as tx:
                change(tx, require_run(tx, run_id, lock=True))
                return require_run(tx, run_id)

        return await asyncio.to_thread(commit)

    def _live_family(self, run_id: str) -> list[RunRow]:
        with self._store.read() as tx:
            members = (require_run(tx, each) for each in (run_id, *family.working_for(tx, run_id)))
            return [run for run in members if not run.ended]

    async def _status(self, run_id: str) -> RunStatus:
        return await asyncio.to_thread(self._queries.status, run_id)


def replay_mode(replay: bool | None, strict: bool | None) -> ReplayMode | None:
    """The replay mode that the two options ask for. None if neither is given, so that a run keeps
    its mode.
    """
    if strict and replay is False:
        raise InputError("`strict` compares requests with the record, so it cannot go with no replay.")
    if replay is None and strict is None:
        return None
    return "strict" if strict else "off" if replay is False else "on"


def _amend_record(tx: Transaction, run: RunRow, options: ResumeOptions) -> None:
    """Change what will be replayed to the run's own code, as the options of a resume ask."""
    if options.drop_last is None and not (options.allow_differing or options.allow_changed_files):
        return
    if run.status not in ("running", "failed"):
        _require_live(run)
    if not run.ended and leases.is_served(tx, run.queue):
        raise InputError(
            f"A worker has the run `{run.id}`, so its record cannot be changed now. Stop that worker first."
        )
    if options.drop_last is not None:
        require_replies_to_drop(options.drop_last, exchanges.drop_last_replies(tx, run.id, options.drop_last))
    if options.allow_differing:
        exchanges.excuse_functions(tx, run.id)
    if options.allow_changed_files:
        command_spans.forget(tx, run.id)


async def _wake(run: RunRow, executions: Executions) -> None:
    await executions.wake(run)


def _pause_family(tx: Transaction, run: RunRow, paused: bool) -> None:
    runs.set_paused(tx, run.id, paused)
    for child in family.working_for(tx, run.id):
        if not require_run(tx, child, lock=True).ended:
            runs.set_paused(tx, child, paused)


def _erase(tx: Transaction, run: RunRow) -> None:
    if not run.ended:
        raise InputError(f"The run `{run.id}` has not ended. Cancel it first.", code="RUN_NOT_ENDED")
    erasure.erase(tx, run.id)


def _require_live(run: RunRow) -> RunRow:
    if run.ended:
        raise InputError(
            f"The run `{run.id}` has ended.",
            code="RUN_ENDED",
            remedy=Remedy("{} goes on from it.", "fork", run.id),
        )
    return run
