"""The routes that read runs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from rondel_client.models import (
    CaseChanges,
    Comparison,
    Cost,
    Diff,
    Item,
    Iteration,
    LoopStats,
    Need,
    RunStatus,
    RunSummary,
    Spread,
    Try,
    Turn,
)
from rondel_client.queries.batches import ItemOrder
from rondel_client.queries.billing import Listing
from rondel_client.queries.filters import event_types
from rondel_server.http.errors import documented
from rondel_server.http.inputs import After, Filters, Limit, LoopName, TheService

Entry = TypeVar("Entry")
routes = APIRouter(responses=documented(404, 409))

_Draft = Annotated[
    str | None,
    Query(
        pattern=r"^[0-9]{1,10}(\.[0-9]{1,3})?$", description="An iteration's number, or a try such as 2.1."
    ),
]
_Irregular = Annotated[bool, Query(description="List only retries, and refused and unconfirmed calls.")]
_By = Annotated[str | None, Query(description="model, flow, day, run or tag:KEY")]


class Page:
    """Pagination of a list: cuts the results to `limit`, and sets a `Link` header if there are more.

    The route fetches `wanted` entries, one more than `limit`. The extra entry shows that a next page exists.
    """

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
    service: TheService,
    only: Filters,
    page: Paged,
    before: Annotated[str | None, Query(description="The id of the last run already seen.")] = None,
) -> list[RunSummary]:
    """Newest first; 100 unless `limit` says otherwise."""
    page.limit = page.limit or 100
    return page.of(
        service.queries.runs(limit=page.wanted, before=before, **only), "before", lambda run: run.id
    )


@routes.get("/runs/{id}")
def get_run(
    service: TheService,
    id: str,
    brief: Annotated[
        bool, Query(description="Leave out the output, variables and input, and list 50 loops and steps.")
    ] = False,
) -> RunStatus:
    return service.queries.status(id, brief=brief)


@routes.get("/runs/{id}/wait")
async def wait_for_run(
    service: TheService, id: str, timeout: Annotated[float, Query(gt=0, le=3600)] = 60
) -> RunStatus:
    """The run once it has ended, or as it is after `timeout` seconds."""
    return await service.following.wait(id, timeout)


@routes.get("/runs/{id}/output")
def get_output(service: TheService, id: str) -> dict[str, Any]:
    """The run's `output` alone, which for a long run is quicker to get than its status."""
    return {"output": service.queries.output(id)}


@routes.get("/runs/{id}/flow")
def get_flow(service: TheService, id: str) -> dict[str, Any]:
    """The flow as it was submitted, in native form."""
    return service.queries.submission(id).flow


@routes.get("/runs/{id}/transcript")
def get_transcript(
    service: TheService,
    id: str,
    page: Paged,
    after: After = 0,
    last: Annotated[int | None, Query(ge=1, le=1_000_000, description="Only so many of the latest.")] = None,
    prompts: bool = False,
) -> list[Turn]:
    return page.of(
        service.queries.transcript(id, after, page.wanted, last=last, prompts=prompts),
        "after",
        lambda turn: turn.n,
    )


@routes.get("/runs/{id}/cost")
def get_run_cost(
    service: TheService, id: str, page: Paged, after: After = 0, irregular: _Irregular = False, by: _By = None
) -> Cost:
    """The totals are the whole run's, whichever calls are listed."""
    cost = service.queries.cost(
        id, by=by, listed=Listing(after, page.wanted, "irregular" if irregular else "all")
    )
    return cost.model_copy(update={"calls": page.of(cost.calls, "after", lambda call: call.id)})


@routes.get("/cost")
def get_cost(service: TheService, only: Filters, page: Paged, after: After = 0, by: _By = None) -> Cost:
    """The totals of every run that fits, and the first 1,000 calls unless `limit` says otherwise."""
    page.limit = page.limit or 1000
    cost = service.queries.cost(by=by, listed=Listing(after, page.wanted), **only)
    return cost.model_copy(update={"calls": page.of(cost.calls, "after", lambda call: call.id)})


@routes.get("/runs/{id}/items")
def list_items(
    service: TheService,
    id: str,
    page: Paged,
    after: After = 0,
    before: Annotated[int, Query(ge=0, le=2**53, description="Give the items just before this one.")] = 0,
    failed: bool = False,
    order: Annotated[ItemOrder, Query(description="`worst` and `best` go by score.")] = "index",
    loop: LoopName = None,
) -> list[Item]:
    if before:
        return service.queries.items(
            id, failed=failed, loop=loop, before=before, limit=page.limit, order=order
        )
    found = service.queries.items(id, failed=failed, loop=loop, after=after, limit=page.wanted, order=order)
    return page.of(found, "after", lambda item: item.index)


@routes.get("/runs/{id}/items/spread")
def get_spread(service: TheService, id: str, loop: LoopName = None) -> Spread:
    return service.queries.spread(id, loop)


@routes.get("/runs/{id}/cases")
def get_cases(service: TheService, id: str, loop: LoopName = None, of: _Draft = None) -> CaseChanges:
    """How the try `of` did against the best that it was made from, or else the best against the start."""
    return service.queries.cases(id, loop, of)


@routes.get("/needs")
def list_needs(service: TheService) -> list[Need]:
    """What needs a person. A run that ended over a week ago, or was forked or dismissed, is left out."""
    return service.queries.needs()


@routes.get("/runs/{id}/compare")
def compare_runs(
    service: TheService,
    id: str,
    to: Annotated[str, Query(description="The run to judge against this one.")],
    key: Annotated[str | None, Query(description="Match items by this field, not by content.")] = None,
    loop: LoopName = None,
) -> Comparison:
    return service.queries.compare(id, to, key=key, loop=loop)


@routes.get("/runs/{id}/iterations")
def list_iterations(service: TheService, id: str, loop: LoopName = None) -> list[Iteration]:
    return service.queries.iterations(id, loop)


@routes.get("/runs/{id}/tries")
def list_tries(service: TheService, id: str, loop: LoopName = None) -> list[Try]:
    return service.queries.tries(id, loop)


@routes.get("/runs/{id}/diff")
def get_diff(
    service: TheService,
    id: str,
    first: _Draft = None,
    second: _Draft = None,
    loop: LoopName = None,
    item: Annotated[int | None, Query(ge=1, le=2**31)] = None,
) -> Diff:
    return service.queries.diff(id, first, second, loop, item)


@routes.get("/stats")
def get_stats(service: TheService, only: Filters) -> list[LoopStats]:
    return service.queries.stats(**only)


def _first_unseen(
    service: TheService,
    id: str,
    after: Annotated[int, Query(ge=0, le=2**53)] = 0,
    live: Annotated[bool, Query(description="Begin at the turns that are in flight.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, le=2**53)] = None,
) -> int:
    if last_event_id is not None:
        after = last_event_id
    elif live:
        after = service.queries.event_before_open_calls(id)
    if service.queries.has_ended(id) and after >= service.queries.latest_event(id):
        raise HTTPException(204)  # Status 204 tells a browser's EventSource to stop reconnecting.
    return after


async def _types(types: Annotated[list[str] | None, Query()] = None) -> Collection[str] | None:
    return event_types(_split(types))


def _split(values: list[str] | None) -> set[str] | None:
    return {part for value in values for part in (value, *value.split(","))} if values else None


@routes.get(
    "/runs/{id}/events",
    response_class=EventSourceResponse,
    response_description="Each `data` is one event, as JSON.",
    responses={204: {"description": "The run has ended, and every event has been seen."}},
)
async def follow_events(
    service: TheService,
    id: str,
    types: Annotated[Collection[str] | None, Depends(_types)],
    after: Annotated[int, Depends(_first_unseen)],
    steps: Annotated[list[str] | None, Query()] = None,
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events until the run ends. `Last-Event-ID` goes on from where a connection broke."""
    async for event in service.following.events(id, after, types, _split(steps)):
        yield ServerSentEvent(id=str(event.seq), event=event.type, data=event.model_dump(mode="json"))
    if (types or steps) and not service.following.is_stopped:
        # Send the id of the run's latest event, so that a client that reconnects starts after the events that
        # were filtered out.
        yield ServerSentEvent(id=str(await asyncio.to_thread(service.queries.latest_event, id)))
