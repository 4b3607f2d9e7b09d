"""The blocking client: `AsyncClient`'s methods, without `await`."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, overload

from rondel._client import AsyncClient, AsyncRun
from rondel._portal import Portal, at_exit
from rondel_client.models import (
    Comparison,
    Cost,
    Diff,
    DryRun,
    Event,
    ForkPreview,
    Item,
    Iteration,
    LoopStats,
    RunStatus,
    RunSummary,
    Try,
    Turn,
)
from rondel_client.queries.filters import RunFilter
from rondel_client.submit.forking import ForkOptions
from rondel_client.submit.preparing import Runnable, RunOptions
from rondel_client.submit.validation import Validation
from rondel_formats.flows.loading import FlowSource


class Run:
    """A handle on one run. It stays valid whatever process works on the run."""

    def __init__(self, portal: Callable[[], Portal], run: AsyncRun) -> None:
        self._portal = portal
        self._run = run
        self.id = run.id

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def status(self) -> RunStatus:
        return self._portal().call(self._run.status())

    def result(self, *, timeout: float | None = None) -> RunStatus:
        """Wait for the end. A failed run is returned, not raised. Raises `TimeoutError` after `timeout` seconds."""
        return self._portal().call(self._run.result(timeout=timeout))

    wait = result

    def resume(
        self,
        *,
        detach: bool = False,
        max_wait: str | float | None = None,
        economy: str | float | None = None,
        replay: bool | None = None,
        strict: bool | None = None,
        compact: bool = False,
        drop_last: int | None = None,
        allow_differing: bool = False,
        allow_changed_files: bool = False,
    ) -> RunStatus:
        """Work on an interrupted or failed run in this process, from its last recorded step to its end.

        With `detach`, hand it to the workers and return at once. With `compact`, its conversations are
        summarised from now on when they outgrow the context. The last three options are for a run of your own
        code, and say what is replayed to it.
        """
        return self._portal().call(
            self._run.resume(
                detach=detach,
                max_wait=max_wait,
                economy=economy,
                replay=replay,
                strict=strict,
                compact=compact,
                drop_last=drop_last,
                allow_differing=allow_differing,
                allow_changed_files=allow_changed_files,
            )
        )

    def transcript(self, *, after: int = 0, prompts: bool = False) -> list[Turn]:
        return self._portal().call(self._run.transcript(after=after, prompts=prompts))

    def cost(self) -> Cost:
        return self._portal().call(self._run.cost())

    def follow(
        self, *, after: int = 0, types: Collection[str] | None = None, steps: Collection[str] | None = None
    ) -> Iterator[Event]:
        """Yield events as they happen, until the run ends.

        To skip events that were already seen, pass the last event's `seq` as `after`.
        """
        return self._portal().iterate(self._run.follow(after=after, types=types, steps=steps))

    def cancel(self) -> RunStatus:
        """Close the calls in flight and send no more. The transcript and the bill are kept."""
        return self._portal().call(self._run.cancel())

    def approve(
        self,
        *,
        request: str | None = None,
        comment: str | None = None,
        by: str | None = None,
        text: str | None = None,
    ) -> RunStatus:
        """Approve the pending request. If several are pending, `request` gives the id of the one to approve.

        `text` replaces the draft that is being approved.
        """
        return self._portal().call(self._run.approve(request=request, comment=comment, by=by, text=text))

    def reject(
        self, *, request: str | None = None, comment: str | None = None, by: str | None = None
    ) -> RunStatus:
        return self._portal().call(self._run.reject(request=request, comment=comment, by=by))

    def pause(self) -> RunStatus:
        """Let the calls in flight finish, and send no more until `unpause`."""
        return self._portal().call(self._run.pause())

    def unpause(self) -> RunStatus:
        return self._portal().call(self._run.unpause())

    def hurry(self) -> RunStatus:
        """Stop waiting for providers' batches. Finished answers are kept, and the rest go as usual."""
        return self._portal().call(self._run.hurry())

    def steer(self, text: str) -> RunStatus:
        """Add a note to the next turn's prompt, once."""
        return self._portal().call(self._run.steer(text))

    def items(
        self, *, failed: bool = False, loop: str | None = None, after: int = 0, limit: int | None = None
    ) -> list[Item]:
        """Return the items of a `for_each`, each with its result.

        For the next page, pass the last item's `index` as `after`.
        """
        return self._portal().call(self._run.items(failed=failed, loop=loop, after=after, limit=limit))

    def iterations(self, *, loop: str | None = None) -> list[Iteration]:
        """What each iteration of a loop scored and cost."""
        return self._portal().call(self._run.iterations(loop=loop))

    def tries(self, *, loop: str | None = None) -> list[Try]:
        """The tries of an `optimize`, and why each was kept or not."""
        return self._portal().call(self._run.tries(loop=loop))

    def diff(
        self,
        first: int | str | None = None,
        second: int | str | None = None,
        *,
        loop: str | None = None,
        item: int | None = None,
    ) -> Diff:
        """Show how the drafts of two iterations differ.

        In an `optimize`, name a try by its iteration and candidate, such as `"2.1"`. In a flow with `repo`,
        `item` shows what one item changed.
        """
        return self._portal().call(self._run.diff(first, second, loop=loop, item=item))

    def delete(self) -> None:
        """Remove the run's text. Its costs and scores stay, and so do its forks."""
        return self._portal().call(self._run.delete())

    @overload
    def fork(
        self, *, detach: bool = False, dry_run: Literal[False] = False, **options: Unpack[ForkOptions]
    ) -> Run: ...

    @overload
    def fork(self, *, dry_run: Literal[True], **options: Unpack[ForkOptions]) -> ForkPreview: ...

    def fork(
        self, *, detach: bool = False, dry_run: bool = False, **options: Unpack[ForkOptions]
    ) -> Run | ForkPreview:
        """Start a new run that reuses this run's turns, at no cost, up to the first turn that differs.

        This process works on the new run, unless `detach` hands it to the workers. With `dry_run`, nothing is
        started, and a preview of the fork is returned.
        """
        if dry_run:
            return self._portal().call(self._run.fork(dry_run=True, **options))
        return Run(self._portal, self._portal().call(self._run.fork(detach=detach, **options)))


class Client:
    """Starts and reads runs. Safe to share between threads.

    With `worker=True` this process also serves the shared queue. `app` names modules or files with functions.
    `allow_shell` lets that worker run commands and file tools. `env` overrides
    environment variables for this client alone.
    """

    def __init__(
        self,
        *,
        worker: bool = False,
        app: str | Sequence[str] = (),
        allow_shell: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._client = AsyncClient(worker=worker, app=app, allow_shell=allow_shell, env=env)
        self._open_portal: Portal | None = None
        self._portal.call(self._client.__aenter__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop this client's work and close its connections.

        Unfinished runs can be resumed later, and `Run` handles can still be read.
        """
        portal, self._open_portal = self._open_portal, None
        if portal:
            _open_clients.discard(self)
            portal.call(self._client.close())
            portal.close()

    def start(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> Run:
        """Submit a run to the shared queue and return at once. It needs a worker to make progress.

        `flow` may be an `AgentFlow`, an `Agent` or a durable function. Any worker that has its module runs it.
        """
        return Run(lambda: self._portal, self._portal.call(self._client.start(flow, input, **options)))

    def run(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> RunStatus:
        """Start a run and work on it in this process until it ends."""
        return self._portal.call(self._client.run(flow, input, **options))

    def dry_run(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> DryRun:
        """Preview the items that a run's `for_each` loops would go through. Nothing is stored or sent."""
        return self._portal.call(self._client.dry_run(flow, input, **options))

    def compare(
        self, first: str, second: str, *, key: str | None = None, loop: str | None = None
    ) -> Comparison:
        """Compare the batches of two runs. Items are matched by their content, or by the field `key`."""
        return self._portal.call(self._client.compare(first, second, key=key, loop=loop))

    def get(self, id: str) -> Run:
        """Return a handle on an existing run. Raises `RunNotFoundError` if there is no such run."""
        return Run(lambda: self._portal, self._portal.call(self._client.get(id)))

    def resume(self, id: str) -> RunStatus:
        return self.get(id).resume()

    def list(
        self, *, limit: int | None = None, before: str | None = None, **only: Unpack[RunFilter]
    ) -> builtins.list[RunSummary]:
        """List runs, newest first. For the next page, pass the last run's id as `before`."""
        return self._portal.call(self._client.list(limit=limit, before=before, **only))

    def cost(self, *, by: str | None = None, **only: Unpack[RunFilter]) -> Cost:
        """Return the calls and total cost of the runs that fit the filters.

        `by` groups the costs by `model`, `flow`, `day`, `run` or `tag:KEY`.
        """
        return self._portal.call(self._client.cost(by=by, **only))

    def stats(self, **only: Unpack[RunFilter]) -> builtins.list[LoopStats]:
        """Return what each iteration gained and cost, for each loop of the runs that fit the filters."""
        return self._portal.call(self._client.stats(**only))

    def prune(self, older_than: str | float = "30d", *, dry_run: bool = False) -> builtins.list[str]:
        """Delete the text of the runs that ended more than `older_than` ago, and return their ids."""
        return self._portal.call(self._client.prune(older_than, dry_run=dry_run))

    def validate(
        self, flow: FlowSource, *, variables: Mapping[str, Any] | None = None, dialect: str | None = None
    ) -> Validation:
        return self._portal.call(self._client.validate(flow, variables=variables, dialect=dialect))

    @property
    def _portal(self) -> Portal:
        if self._open_portal is None:
            self._open_portal = Portal()
            _open_clients.add(self)
        return self._open_portal


_open_clients: set[Client] = set()


def close_clients() -> None:
    for client in list(_open_clients):
        client.close()


at_exit(close_clients)
