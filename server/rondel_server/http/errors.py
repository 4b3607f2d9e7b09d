"""One shape for every error, the same as the CLI's `--json`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Match

from rondel_core.errors import InputError, InvalidFlowError, Problem, Remedy, RondelError
from rondel_server.wording import worded

BODY_BYTES = 10 * 1024 * 1024
_STATUSES = {"RUN_NOT_FOUND": 404} | dict.fromkeys(
    ("RUN_ID_TAKEN", "RUN_ENDED", "RUN_NOT_ENDED", "RUN_DELETED", "ALREADY_ANSWERED", "NO_SUCH_APPROVAL"), 409
)
_OF_THE_FRAMEWORK = {
    404: ("NOT_FOUND", "There is no such route. /v1/openapi.json lists them."),
    405: ("METHOD_NOT_ALLOWED", "This route takes another method."),
    413: ("LIMIT_EXCEEDED", f"The body is over the limit of {BODY_BYTES // 2**20} MB."),
}


class ErrorDetail(BaseModel):
    code: str
    message: str
    problems: list[Problem]


class ErrorBody(BaseModel):
    error: ErrorDetail


def error_schemas() -> dict[str, Any]:
    schema = ErrorBody.model_json_schema(ref_template="#/components/schemas/{model}", mode="serialization")
    return {**schema.pop("$defs"), "ErrorBody": schema}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe an error response for each of `statuses`, for the OpenAPI document.

    The JSON content is written out here, because FastAPI's `model` key would give an error the media type of
    its route, which may be a stream or a file.
    """
    schema = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": schema} for status in statuses}


def refusal(
    status: int,
    code: str,
    message: str,
    problems: Sequence[Problem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = {"error": {"code": code, "message": message, "problems": [vars(each) for each in problems]}}
    return Response(json.dumps(body), status, headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RondelError)
    async def ours(request: Request, error: RondelError) -> Response:
        status = _STATUSES.get(error.code, 400) if isinstance(error, InputError) else 503
        problems = error.problems if isinstance(error, InvalidFlowError) else ()
        return refusal(status, error.code, worded(error, _route_for), problems)

    @app.exception_handler(RequestValidationError)
    async def misshapen(request: Request, error: RequestValidationError) -> Response:
        problems = [_problem(each) for each in error.errors()[:20]]
        message = " ".join(f"`{each.path}`: {each.message}." for each in problems)
        if problems[0].path == "body":
            message += " Send a JSON object, with Content-Type: application/json."
        return refusal(400, "BAD_INPUT", message, problems)

    @app.exception_handler(HTTPException)
    async def of_the_framework(request: Request, error: HTTPException) -> Response:
        if error.status_code == 204:
            return Response(status_code=204)
        code, message = _OF_THE_FRAMEWORK.get(error.status_code, ("BAD_INPUT", f"{error.detail}."))
        headers = {"Allow": _methods_for(request)} if error.status_code == 405 else error.headers
        return refusal(error.status_code, code, message, headers=headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return refusal(500, "INTERNAL_ERROR", "The server failed, and its log says how. Please report this.")


def _route_for(remedy: Remedy) -> str:
    known = {"list": "GET /v1/runs", "status": f"GET /v1/runs/{remedy.run_id}"}
    return known.get(remedy.operation, f"POST /v1/runs/{remedy.run_id}/{remedy.operation}")


def _methods_for(request: Request) -> str:
    """The `Allow` header of a 405 response: every method that some route takes at the request's path.

    Starlette's own header lists only the methods of the first route with that path.
    """
    return ", ".join(
        method
        for method in ("GET", "POST")
        if any(
            route.matches({**request.scope, "method": method})[0] == Match.FULL
            for route in request.app.routes
        )
    )


def _problem(fault: Mapping[str, Any]) -> Problem:
    if fault["type"] == "json_invalid":
        return Problem(
            "BAD_INPUT", f"not JSON ({fault['ctx']['error']}, at character {fault['loc'][-1]})", "body"
        )
    message = "there is no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
    return Problem("BAD_INPUT", message, ".".join(map(str, fault["loc"][1:] or fault["loc"])))
