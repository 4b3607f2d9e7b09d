"""What the routes take."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from fastapi import Depends, Query, Request, params
from fastapi.dependencies.utils import get_flat_params
from pydantic import BaseModel, ConfigDict, Field

from rondel_client.models import Status
from rondel_client.queries.filters import RunFilter
from rondel_client.service import Service
from rondel_core.errors import InputError, did_you_mean
from rondel_core.messages.endings import StopReason
from rondel_core.messages.verdict import Standing
from rondel_core.text import excerpt
from rondel_formats.decoding import decode
from rondel_formats.pairs import pairs

FlowBody = str | dict[str, Any] | list[Any]
Dialect = Literal["native", "zen", "runtype", "iterate"]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Dollars = Annotated[float, Field(gt=0, le=1_000_000)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
After = Annotated[int, Query(ge=0, le=2**53, description="The number of the last entry already seen.")]
Limit = Annotated[
    int | None, Query(ge=1, le=1_000_000, description="With more left, `Link` names the next page.")
]
LoopName = Annotated[str | None, Query(description="A loop's id or path, if the run has several.")]

FLOW_BODY = {
    "requestBody": {
        "required": True,
        "description": "The flow itself, in any dialect.",
        "content": {"application/json": {"schema": {}}, "application/yaml": {"schema": {}}},
    }
}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class _NewRun(_Body):
    id: str | None = None
    """The same request with the same id gives the same run, so it is safe to send again."""
    model: Name | None = None
    max_usd: Dollars | None = None
    max_calls: Count | None = None
    max_wait: str | float | None = None
    economy: str | float | None = None
    limit: Count | None = None
    tags: dict[str, str] | None = None


class Start(_NewRun):
    flow: FlowBody
    """The flow in any dialect, as text or as data."""
    input: Any = None
    variables: dict[str, Any] | None = None
    notify: list[str] = []
    dialect: Dialect | None = None
    reuse: str | None = None
    """A run's id. A request that it has the answer to is not paid for again."""
    dry_run: bool = False
    """Answer 200 with the items that the run would have, and start nothing."""


class Fork(_NewRun):
    after_iteration: Annotated[int, Field(ge=0, le=1_000_000_000)] | None = None
    max_iterations: Count | None = None
    loop: str | None = None
    redo: str | list[int] | None = None
    flow: FlowBody | None = None
    notify: list[str] | None = None
    loop_max_usd: Dollars | None = None
    loop_max_calls: Count | None = None
    drop_last: Count | None = None
    dry_run: bool = False
    """Answer 200 with what the fork would reuse and pay for, and start nothing."""


class Resume(_Body):
    replay: bool | None = None
    strict: bool | None = None
    compact: bool = False
    """Summarise its conversations from now on when they outgrow the context."""
    max_wait: str | float | None = None
    economy: str | float | None = None
    drop_last: Count | None = None
    """Ask again for this many of the last replies that the run's own code was given."""
    allow_differing: bool = False
    allow_changed_files: bool = False


class Steer(_Body):
    text: str


class Answer(_Body):
    request: str | None = None
    """The approval's id, if several are pending."""
    comment: str | None = None
    by: Name | None = None


class Approve(Answer):
    text: str | None = None
    """In place of the approval's `draft`."""


class Prune(_Body):
    older_than: str = "30d"
    dry_run: bool = False


async def known_parameters(request: Request) -> None:
    """Refuse a query parameter that the route does not declare, or that is repeated and is not a list.

    FastAPI ignores unknown parameters. So `?dry_run=true` on a route that takes `dry_run` in its body would
    delete for real.
    """
    if not request.query_params:
        return
    declared = get_flat_params(request.scope["route"].dependant)
    kinds = {
        each.alias: each.field_info.annotation
        for each in declared
        if isinstance(each.field_info, params.Query)
    }
    for name in request.query_params:
        if name not in kinds:
            takes = (
                f"It takes: {', '.join(kinds)}." if kinds else "It takes none; options go in the JSON body."
            )
            raise InputError(
                f"This route has no parameter `{excerpt(name)}`.{did_you_mean(name, kinds)} {takes}"
            )
        if len(request.query_params.getlist(name)) > 1 and not _is_list(kinds[name]):
            raise InputError(f"The parameter `{name}` is given more than once. Keep one.")


def _is_list(annotation: Any) -> bool:
    return any(get_origin(each) is list for each in get_args(annotation))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _filters(
    status: Status | None = None,
    verdict: Standing | None = None,
    stop_reason: StopReason | None = None,
    flow: str | None = None,
    search: Annotated[
        str | None, Query(description="Part of the flow's name or of the id, in any case.")
    ] = None,
    tag: Annotated[list[str] | None, Query(description="KEY=VALUE")] = None,
    since: Annotated[
        str | None, Query(description="A UTC date, a time, or a span before now such as 7d.")
    ] = None,
    until: str | None = None,
) -> RunFilter:
    return RunFilter(
        status=status,
        verdict=verdict,
        stop_reason=stop_reason,
        flow=flow,
        search=search,
        tags=pairs(tag, "`tag`"),
        since=since,
        until=until,
    )


async def _flow_text(request: Request) -> FlowBody:
    """Return the flow in a request's body.

    The body is normally the flow itself, and is returned as text so that errors can give line numbers. A flow
    that is wrapped as `{"flow": ...}` or as a JSON string is unwrapped.
    """
    text = decode(await request.body(), "The body")
    with suppress(ValueError, RecursionError):
        data = json.loads(text)
        inner = data.get("flow") if isinstance(data, dict) and "steps" not in data else data
        if isinstance(inner, str) or (isinstance(inner, dict | list) and inner is not data):
            return inner
    return text


TheService = Annotated[Service, Depends(_service)]
Filters = Annotated[RunFilter, Depends(_filters)]
FlowText = Annotated[FlowBody, Depends(_flow_text)]
