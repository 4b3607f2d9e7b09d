"""The routes that start and change runs, and those that look at a flow."""

from __future__ import annotations

import asyncio
import hashlib
from typing import Annotated, Any, cast
from urllib.parse import quote

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel

from rondel_client.control.operations import ResumeOptions
from rondel_client.models import DryRun, ForkPreview, RunStatus
from rondel_client.service import Service
from rondel_client.submit.forking import ForkOptions
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.preparing import RunOptions
from rondel_client.submit.validation import Validation
from rondel_formats.flows.writing import flow_schema, native_yaml
from rondel_server.http.errors import documented
from rondel_server.http.inputs import (
    FLOW_BODY,
    Answer,
    Approve,
    Dialect,
    FlowText,
    Fork,
    Prune,
    Resume,
    Start,
    Steer,
    TheService,
)

routes = APIRouter(responses=documented(404, 409, 413))

_Key = Annotated[str | None, Header(description="Stands in for `id`: the same key gives the same run.")]
_Once = Annotated[str | None, Header(description="A request that is sent again with the same key acts once.")]
_OR_THE_SAME = {"description": "It was there already, or this is a dry run."}


class Pruned(BaseModel):
    runs: list[str]
    dry_run: bool


class Converted(BaseModel):
    flow: dict[str, Any]
    yaml: str


@routes.post("/runs", status_code=201, responses={200: {"model": RunStatus | DryRun, **_OR_THE_SAME}})
async def start_run(
    service: TheService, body: Start, response: Response, idempotency_key: _Key = None
) -> RunStatus | DryRun:
    options = {name: value for name, value in body if name not in ("flow", "input", "dry_run")}
    options["id"] = _id(body.id, idempotency_key)
    new = await asyncio.to_thread(service.submit.prepare, body.flow, body.input, cast(RunOptions, options))
    if body.dry_run:
        response.status_code = 200
        return await asyncio.to_thread(service.submit.dry_run, new)
    return await _hand_over(service, new, response)


@routes.post(
    "/runs/{id}/fork", status_code=201, responses={200: {"model": RunStatus | ForkPreview, **_OR_THE_SAME}}
)
async def fork_run(
    service: TheService, id: str, response: Response, body: Fork | None = None, idempotency_key: _Key = None
) -> RunStatus | ForkPreview:
    """A new run that reuses this one's turns, unbilled, up to the first that differs."""
    body = body or Fork()
    options = cast(ForkOptions, body.model_dump(exclude={"dry_run"}) | {"id": _id(body.id, idempotency_key)})
    if body.dry_run:
        response.status_code = 200
        return await asyncio.to_thread(service.submit.preview_fork, id, options)
    return await _hand_over(
        service, await asyncio.to_thread(service.submit.prepare_fork, id, options), response
    )


def _id(given: str | None, key: str | None) -> str | None:
    return hashlib.sha256(key.encode()).hexdigest()[:16] if given is None and key else given


async def _hand_over(service: Service, new: NewRun, response: Response) -> RunStatus:
    response.status_code = 201 if await service.submit.hand_over(new) else 200
    response.headers["Location"] = f"/v1/runs/{quote(new.id)}"
    return await asyncio.to_thread(service.queries.status, new.id)


@routes.post("/runs/{id}/cancel")
async def cancel_run(service: TheService, id: str) -> RunStatus:
    return await service.control.cancel(id)


@routes.post("/runs/{id}/pause")
async def pause_run(service: TheService, id: str) -> RunStatus:
    return await service.control.pause(id)


@routes.post("/runs/{id}/hurry")
async def hurry_run(service: TheService, id: str) -> RunStatus:
    return await service.control.hurry(id)


@routes.post("/runs/{id}/unpause")
async def unpause_run(service: TheService, id: str) -> RunStatus:
    return await service.control.unpause(id)


@routes.post("/runs/{id}/resume")
async def resume_run(
    service: TheService, id: str, body: Resume | None = None, idempotency_key: _Once = None
) -> RunStatus:
    """Hand a failed run, or one whose process is gone, to the workers."""
    return await service.control.resume(
        id, ResumeOptions(**dict(body or Resume())), _id(None, idempotency_key)
    )


@routes.post("/runs/{id}/steer")
async def steer_run(service: TheService, id: str, body: Steer, idempotency_key: _Once = None) -> RunStatus:
    return await service.control.steer(id, body.text, _id(None, idempotency_key))


@routes.post("/runs/{id}/approve")
async def approve_run(service: TheService, id: str, body: Approve | None = None) -> RunStatus:
    return await service.control.answer(id, True, **dict(body or Approve()))


@routes.post("/runs/{id}/reject")
async def reject_run(service: TheService, id: str, body: Answer | None = None) -> RunStatus:
    return await service.control.answer(id, False, **dict(body or Answer()))


@routes.post("/runs/{id}/dismiss")
async def dismiss_run(service: TheService, id: str) -> RunStatus:
    """Take an ended run off the list of what needs a person."""
    return await service.control.dismiss(id)


@routes.post("/runs/{id}/delete")
async def delete_run(service: TheService, id: str) -> RunStatus:
    """Remove an ended run's text. Its costs and scores stay."""
    return await service.control.delete(id)


@routes.post("/prune")
async def prune_runs(service: TheService, body: Prune) -> Pruned:
    return Pruned(
        runs=await service.control.prune(body.older_than, dry_run=body.dry_run), dry_run=body.dry_run
    )


@routes.post("/flows/validate", openapi_extra=FLOW_BODY)
@routes.post("/public/flows/validate", openapi_extra=FLOW_BODY, operation_id="validate_public_flow")
def validate_flow(service: TheService, flow: FlowText, dialect: Dialect | None = None) -> Validation:
    """200 whether or not the flow is valid."""
    return service.submit.validate(flow, dialect=dialect)


@routes.post("/flows/convert", openapi_extra=FLOW_BODY)
def convert_flow(service: TheService, flow: FlowText, dialect: Dialect | None = None) -> Converted:
    native = service.submit.convert(flow, dialect)
    return Converted(flow=native.to_data(), yaml=native_yaml(native))


@routes.get("/flows/schema")
def get_flow_schema() -> dict[str, Any]:
    return flow_schema()
