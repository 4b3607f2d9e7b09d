"""The routes that start and change runs, and those that look at a flow."""

from __future__ import annotations

import hashlib
from typing import Annotated, Any, cast
from urllib.parse import quote

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel

from rondel._client import RunOptions
from rondel_client.control import operations
from rondel_client.models import ForkPreview, RunStatus
from rondel_client.submit.forking import ForkOptions
from rondel_client.submit.validation import Validation
from rondel_formats.flows.loading import RemoteFlow, load_flow
from rondel_formats.flows.writing import flow_schema, native_yaml
from rondel_server.http.errors import documented
from rondel_server.http.inputs import (
    FLOW_BODY,
    Answer,
    Dialect,
    FlowText,
    Fork,
    Prune,
    Resume,
    Start,
    Steer,
    TheDesk,
)

routes = APIRouter(responses=documented(404, 409, 413))

_Key = Annotated[str | None, Header(description="Stands in for `id`: the same key gives the same run.")]
_OR_THE_SAME: dict[int | str, dict[str, Any]] = {
    200: {"model": RunStatus, "description": "It was there already."}
}


class Pruned(BaseModel):
    runs: list[str]
    dry_run: bool


class Converted(BaseModel):
    flow: dict[str, Any]
    yaml: str


@routes.post("/runs", status_code=201, responses=_OR_THE_SAME)
async def start_run(
    desk: TheDesk, body: Start, response: Response, idempotency_key: _Key = None
) -> RunStatus:
    options = {name: value for name, value in body if name not in ("flow", "input")}
    options["id"] = _id(body.id, idempotency_key)
    return _created(response, *await desk.start(body.flow, body.input, cast(RunOptions, options)))


@routes.post(
    "/runs/{id}/fork",
    status_code=201,
    responses={
        200: {"model": RunStatus | ForkPreview, "description": "It was there already, or this is a dry run."}
    },
)
async def fork_run(
    desk: TheDesk, id: str, response: Response, body: Fork | None = None, idempotency_key: _Key = None
) -> RunStatus | ForkPreview:
    """A new run that reuses this one's turns, unbilled, up to the first that differs."""
    body = body or Fork()
    options = dict(body) | {
        "id": _id(body.id, idempotency_key),
        "flow": None if body.flow is None else RemoteFlow(body.flow),
    }
    if options.pop("dry_run"):
        response.status_code = 200
        return await desk.preview_fork(id, cast(ForkOptions, options))
    return _created(response, *await desk.fork(id, cast(ForkOptions, options)))


def _id(given: str | None, key: str | None) -> str | None:
    return hashlib.sha256(key.encode()).hexdigest()[:16] if given is None and key else given


def _created(response: Response, run: RunStatus, is_new: bool) -> RunStatus:
    response.status_code = 201 if is_new else 200
    response.headers["Location"] = f"/v1/runs/{quote(run.id)}"
    return run


@routes.post("/runs/{id}/cancel")
async def cancel_run(desk: TheDesk, id: str) -> RunStatus:
    return await desk.run(id).cancel()


@routes.post("/runs/{id}/pause")
async def pause_run(desk: TheDesk, id: str) -> RunStatus:
    return await desk.run(id).pause()


@routes.post("/runs/{id}/unpause")
async def unpause_run(desk: TheDesk, id: str) -> RunStatus:
    return await desk.run(id).unpause()


@routes.post("/runs/{id}/resume")
async def resume_run(desk: TheDesk, id: str, body: Resume | None = None) -> RunStatus:
    """Hand a failed run, or one whose process is gone, to the workers."""
    return await desk.resume(id, body.max_wait if body else None)


@routes.post("/runs/{id}/steer")
async def steer_run(desk: TheDesk, id: str, body: Steer) -> RunStatus:
    return await desk.run(id).steer(body.text)


@routes.post("/runs/{id}/approve")
async def approve_run(desk: TheDesk, id: str, body: Answer | None = None) -> RunStatus:
    return await desk.run(id).approve(**_answer(body))


@routes.post("/runs/{id}/reject")
async def reject_run(desk: TheDesk, id: str, body: Answer | None = None) -> RunStatus:
    return await desk.run(id).reject(**_answer(body))


def _answer(body: Answer | None) -> dict[str, Any]:
    """Left empty, `by` would be the user that the server runs as."""
    given = dict(body or Answer())
    return given | {"by": given["by"] or "api"}


@routes.post("/runs/{id}/delete")
async def delete_run(desk: TheDesk, id: str) -> RunStatus:
    """Remove an ended run's text. Its costs and scores stay."""
    await desk.run(id).delete()
    return await desk.run(id).status()


@routes.post("/prune")
def prune_runs(desk: TheDesk, body: Prune) -> Pruned:
    return Pruned(
        runs=operations.prune(desk.session.store, body.older_than, dry_run=body.dry_run), dry_run=body.dry_run
    )


@routes.post("/flows/validate", openapi_extra=FLOW_BODY)
@routes.post("/public/flows/validate", openapi_extra=FLOW_BODY, operation_id="validate_public_flow")
async def validate_flow(desk: TheDesk, flow: FlowText, dialect: Dialect | None = None) -> Validation:
    """200 whether or not the flow is valid."""
    return await desk.validate(flow, dialect)


@routes.post("/flows/convert", openapi_extra=FLOW_BODY)
def convert_flow(flow: FlowText, dialect: Dialect | None = None) -> Converted:
    loaded = load_flow(RemoteFlow(flow), dialect).flow
    return Converted(flow=loaded.to_data(), yaml=native_yaml(loaded))


@routes.get("/flows/schema")
def get_flow_schema() -> dict[str, Any]:
    return flow_schema()
