"""The HTTP server: the API, the page, and the guard in front of both."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Collection
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer

from rondel_activities.http_server import GuestServer
from rondel_client.service import Service
from rondel_server.http import changes, queries, story
from rondel_server.http.errors import documented, error_schemas, handle_errors
from rondel_server.http.guard import Guard
from rondel_server.http.inputs import known_parameters
from rondel_server.page import routes


def build_app() -> FastAPI:
    app = FastAPI(
        title="Rondel",
        version=version("rondel"),
        openapi_url="/v1/openapi.json",
        # Swagger UI and ReDoc are off, because they would load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # Telemetry is off, because a trace of a request for the sign-in link would record the token in its
        # URL.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    handle_errors(app)
    # This dependency only declares the bearer token in the OpenAPI document. `Guard` checks the token.
    bearer = Depends(HTTPBearer(auto_error=False))
    errors = documented(400, 401, 403, 503)
    for group in (queries, story, changes):
        app.include_router(
            group.routes, prefix="/v1", dependencies=[bearer, Depends(known_parameters)], responses=errors
        )
    app.include_router(routes.routes)

    @app.get("/healthz", responses={503: {"description": "The worker, its store or Temporal is in trouble."}})
    async def get_health() -> JSONResponse:
        troubles = await app.state.troubles()
        return JSONResponse({"ok": not troubles, "troubles": troubles}, 503 if troubles else 200)

    @app.get("/openapi.json", include_in_schema=False)
    def where_tools_look_first() -> dict[str, Any]:
        return app.openapi()

    describe = app.openapi

    def with_our_errors() -> dict[str, Any]:
        """The OpenAPI document, with Rondel's error schema in place of FastAPI's, which is never sent."""
        document = describe()
        document["components"]["schemas"] |= error_schemas()
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)
        for name in ("HTTPValidationError", "ValidationError"):
            document["components"]["schemas"].pop(name, None)
        return document

    app.openapi = with_our_errors  # type: ignore[method-assign]
    return app


async def serve_http(
    service: Service,
    troubles: Callable[[], Awaitable[list[str]]],
    listener: socket.socket,
    token: str,
    host: str,
    aliases: Collection[str],
) -> None:
    app = build_app()
    app.state.service, app.state.troubles = service, troubles
    server = GuestServer.of(Guard(app, token, host, aliases), timeout_graceful_shutdown=2)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        service.following.stop()
        server.should_exit = True
        await serving
