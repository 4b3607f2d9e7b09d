"""The routes that read runs."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from rondel_client.control import operations
from rondel_client.models import Cost, Diff, Item, Iteration, LoopStats, RunStatus, RunSummary, Turn
from rondel_client.queries.billing import Listing
from rondel_client.queries.filters import event_types
from rondel_server.http.errors import documented
from rondel_server.http.inputs import After, Filters, Limit, Loop, TheDesk
from rondel_server.remote import Desk

Entry = TypeVar("Entry")
routes = APIRouter(responses=documented(404, 409))

_PING_SECONDS = 15
_Number = Annotated[int, Query(ge=1, le=2**31)]
_Irregular = Annotated[bool, Query(description="List only retries, and refused and unconfirmed calls.")]
_By = Annotated[str | None, Query(description="model, flow, day, run or tag:KEY")]


class Page:
    """A page is read with one entry too many, which tells whether there is a next."""

    def __init__(self, request: Request, response: Response, limit: Limit = None) -> None:
        self._request, self._response, self.limit = request, response, limit

    @property
    def wanted(self) -> int | None:
        return self.limit and self.limit + 1

    def of(self, found: list[Entry], cursor: str, value: Callable[[Entry], object]) -> list[Entry]:
        if self.limit and len(found) > self.limit:
            query = self._request.url.include_query_params(**{cursor: value(found[self.limit - 1])}).query
            self._response.headers["Link"] = f'<{quote(self._request.scope["path"])}?{query}>; rel="next"'
        return found[: self.limit]


Paged = Annotated[Page, Depends()]


@routes.get("/runs")
def list_runs(
    desk: TheDesk,
    only: Filters,
    page: Paged,
    before: Annotated[str | None, Query(description="The id of the last run already seen.")] = None,
) -> list[RunSummary]:
    """Newest first; 100 unless `limit` says otherwise."""
    page.limit = page.limit or 100
    return page.of(
        desk.session.reader.runs(limit=page.wanted, before=before, **only), "before", lambda run: run.id
    )


@routes.get("/runs/{id}")
def get_run(desk: TheDesk, id: str) -> RunStatus:
    return desk.session.reader.status(id)


@routes.get("/runs/{id}/wait")
async def wait_for_run(
    desk: TheDesk, id: str, timeout: Annotated[float, Query(gt=0, le=3600)] = 60
) -> RunStatus:
    """The run once it has ended, or as it is after `timeout` seconds."""
    return await desk.wait(id, timeout)


@routes.get("/runs/{id}/flow")
def get_flow(desk: TheDesk, id: str) -> dict[str, Any]:
    """The flow as it was submitted, in native form."""
    return operations.submission_of(desk.session.store, desk.session.reader.row(id)).flow


@routes.get("/runs/{id}/transcript")
def get_transcript(
    desk: TheDesk,
    id: str,
    page: Paged,
    after: After = 0,
    last: Annotated[int | None, Query(ge=1, le=1_000_000, description="Only so many of the latest.")] = None,
    prompts: bool = False,
) -> list[Turn]:
    reader = desk.session.reader
    after = max(after, reader.last_turn(id) - last) if last else after
    return page.of(reader.transcript(id, after, page.wanted, prompts=prompts), "after", lambda turn: turn.n)


@routes.get("/runs/{id}/cost")
def get_run_cost(
    desk: TheDesk, id: str, page: Paged, after: After = 0, irregular: _Irregular = False, by: _By = None
) -> Cost:
    """The totals are the whole run's, whichever calls are listed."""
    cost = desk.session.reader.cost(
        id, by=by, listed=Listing(after, page.wanted, "irregular" if irregular else "all")
    )
    return cost.model_copy(update={"calls": page.of(cost.calls, "after", lambda call: call.id)})


@routes.get("/cost")
def get_cost(desk: TheDesk, only: Filters, page: Paged, after: After = 0, by: _By = None) -> Cost:
    """The totals of every run that fits, and the first 1,000 calls unless `limit` says otherwise."""
    page.limit = page.limit or 1000
    cost = desk.session.reader.cost(by=by, listed=Listing(after, page.wanted), **only)
    return cost.model_copy(update={"calls": page.of(cost.calls, "after", lambda call: call.id)})


@routes.get("/runs/{id}/items")
def list_items(
    desk: TheDesk, id: str, page: Paged, after: After = 0, failed: bool = False, loop: Loop = None
) -> list[Item]:
    found = [item for item in desk.session.reader.items(id, failed=failed, loop=loop) if item.index > after]
    return page.of(found, "after", lambda item: item.index)


@routes.get("/runs/{id}/iterations")
def list_iterations(desk: TheDesk, id: str, loop: Loop = None) -> list[Iteration]:
    return desk.session.reader.iterations(id, loop)


@routes.get("/runs/{id}/diff")
def get_diff(desk: TheDesk, id: str, first: _Number, second: _Number, loop: Loop = None) -> Diff:
    return desk.session.reader.diff(id, first, second, loop)


@routes.get("/stats")
def get_stats(desk: TheDesk, only: Filters) -> list[LoopStats]:
    return desk.session.reader.stats(**only)


@routes.get(
    "/runs/{id}/events",
    response_class=StreamingResponse,
    responses={
        200: {"description": "Each `data` is one event, as JSON.", "content": {"text/event-stream": {}}},
        204: {"description": "The run has ended, and every event has been seen."},
    },
)
def follow_events(
    desk: TheDesk,
    id: str,
    after: Annotated[int, Query(ge=0, le=2**53)] = 0,
    live: Annotated[bool, Query(description="Begin at the turns that are in flight.")] = False,
    types: Annotated[list[str] | None, Query()] = None,
    steps: Annotated[list[str] | None, Query()] = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=2**53)] = None,
) -> Response:
    """Server-sent events until the run ends. `Last-Event-ID` goes on from where a connection broke."""
    reader, wanted = desk.session.reader, event_types(_split(types))
    if last_event_id is not None:
        after = last_event_id
    elif live:
        after = reader.event_before_open_calls(id)
    # 204 is what tells a browser's EventSource to stop reconnecting.
    if reader.row(id).ended and after >= reader.latest_event(id):
        return Response(status_code=204)
    stream = _stream(desk, id, after, wanted, _split(steps))
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


def _split(values: list[str] | None) -> set[str] | None:
    return {part for value in values for part in (value, *value.split(","))} if values else None


async def _stream(
    desk: Desk, run_id: str, after: int, types: Collection[str] | None, steps: set[str] | None
) -> AsyncIterator[str]:
    followed, closing = (
        desk.session.follow(run_id, after, types, steps),
        asyncio.create_task(desk.closing.wait()),
    )
    coming = asyncio.ensure_future(anext(followed, None))
    try:
        while not closing.done():
            await asyncio.wait([coming, closing], timeout=_PING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not coming.done():
                yield ": still here\n\n"  # Proxies close a connection that is silent.
            elif event := coming.result():
                coming = asyncio.ensure_future(anext(followed, None))
                yield f"id: {event.seq}\nevent: {event.type}\ndata: {json.dumps(event.model_dump(mode='json'))}\n\n"
            else:
                if types or steps:  # So that a reconnection asks from past what was filtered out.
                    yield f"id: {await asyncio.to_thread(desk.session.reader.latest_event, run_id)}\n\n"
                return
    finally:
        coming.cancel()
        closing.cancel()
