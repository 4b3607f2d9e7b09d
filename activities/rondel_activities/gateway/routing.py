"""What the gateway does with a request: meter it, pass it on for nothing, or refuse it."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from rondel_activities.gateway import relay
from rondel_activities.gateway.metered_calls import MeteredCalls
from rondel_activities.gateway.requests import BILLED, FREE, ProgramRequest
from rondel_activities.gateway.server import Incoming, Responder
from rondel_activities.protocols.transport import PROVIDER_HEADER, STORE_HEADER, Endpoints
from rondel_core.config.providers import route_for_program
from rondel_core.config.settings import ProtocolName, Settings
from rondel_core.errors import StepError
from rondel_core.logs import log


async def route_request(
    incoming: Incoming, responder: Responder, calls: MeteredCalls, endpoints: Endpoints, settings: Settings
) -> None:
    async def pass_through(body: dict[str, Any] | None, protocol: ProtocolName) -> None:
        provider = incoming.headers.get(PROVIDER_HEADER)
        route = route_for_program(body["model"] if body else "", protocol, settings, provider)
        route.require_usable()
        sent_on = body and body | {"model": route.model}
        await relay.pass_through(await endpoints.of(route), incoming, sent_on, responder)

    try:
        if incoming.method == "GET" and incoming.path == "/models":
            return await pass_through(None, "messages" if "anthropic-version" in incoming.headers else "chat")
        body = body_of(incoming)
        # A child run that shares this store keeps its own ledger, against the same budgets.
        if incoming.path in FREE or incoming.headers.get(STORE_HEADER) == endpoints.store_id:
            return await pass_through(body, (FREE | BILLED)[incoming.path])
    except StepError as error:
        log.warning("the gateway refused a request", reason=error.message)
        return await responder.error(400, error.message, error.code)
    return await calls.answer(ProgramRequest(incoming, body), responder)


def body_of(incoming: Incoming) -> dict[str, Any]:
    """The request's JSON. Raises a `StepError` if the request is not one that can be priced."""
    if incoming.method != "POST" or incoming.path not in FREE | BILLED:
        message = f"{incoming.method} {incoming.path} cannot be priced, so it is refused. These can: {', '.join(BILLED)}."
        raise StepError(message, code="REQUEST_REJECTED")
    body = None
    with suppress(ValueError, RecursionError):
        body = json.loads(incoming.body)
    if not (isinstance(body, dict) and isinstance(body.get("model"), str) and body["model"].isprintable()):
        raise StepError(
            "A request must be a JSON object with a `model`, and not compressed.", code="REQUEST_REJECTED"
        )
    if body.get("background"):
        raise StepError(
            "A `background` response cannot be priced. Wait for it, or stream it.", code="REQUEST_REJECTED"
        )
    return body
