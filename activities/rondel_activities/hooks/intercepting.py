"""Deciding what becomes of a request that the user's code is about to send, and handing it to the meter."""

from __future__ import annotations

import asyncio
import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit
from urllib.request import getproxies
from weakref import WeakKeyDictionary

from rondel_activities.gateway.meter import StepMeter, origin_here
from rondel_activities.gateway.routing import body_of
from rondel_activities.gateway.server import Event, Incoming, Responder
from rondel_activities.hooks.destinations import Addresses, Destination
from rondel_activities.hooks.watching import meter_here, meters_of_a_stray
from rondel_activities.protocols.transport import KEY_HEADERS
from rondel_core.errors import StepError
from rondel_core.redaction import register_secret

_NOT_ON_THE_BILL = "That call is not on the bill or under the budget."
_addresses: WeakKeyDictionary[StepMeter, Addresses] = WeakKeyDictionary()


def meter_for(
    method: str, url: str, library: str | None = None, proxy: str | None = None
) -> tuple[StepMeter, Destination] | None:
    """Give the meter that should take a request. If the request may cost money and none can, flag the bill.

    `library` names the HTTP library, if it is one whose requests can only be seen, and not taken over.
    `proxy` is the address of the proxy that the client would send the request through.
    """
    if (meter := meter_here()) is None:
        for each in meters_of_a_stray():
            if (where := _destination(each, method, url)) and not _is_a_gateway(each, url):
                each.flag_bill(
                    f"While a function ran, a thread with no context called a model at {where.server}. If the "
                    "function started it, use a ThreadPoolExecutor or asyncio.to_thread, which are metered."
                )
        return None
    if (where := _destination(meter, method, url)) is None:
        return None
    if _is_a_gateway(meter, url):
        return (meter, where) if where.route and not (library or meter.has_returned) else None
    if reason := _why_not_metered(meter, where, library, proxy):
        meter.flag_bill(f"{reason} {_NOT_ON_THE_BILL}")
        return None
    return meter, where


def _why_not_metered(
    meter: StepMeter, where: Destination, library: str | None, proxy: str | None
) -> str | None:
    if meter.has_returned:
        return f"A task that a function left running called {where.server} after the function had returned."
    if where.provider is None:
        return (
            f"A function called a model at {where.server}, which is not a known provider. To have it metered, "
            "give its `base_url` under [providers.NAME] in config.toml."
        )
    if where.route is None:
        return f"A function called {where.path} at {where.server}, which Rondel cannot price."
    if library:
        return (
            f"A function called {where.server} with {library}. Only httpx, httpx2 and requests are metered."
        )
    # A metered request leaves by Rondel's connection, which knows only the environment's proxies.
    if proxy and _host_and_port(proxy) not in map(_host_and_port, getproxies().values()):
        return (
            f"A function called {where.server} through a proxy that is set on its client. To have it metered, "
            "set the proxy in HTTPS_PROXY instead."
        )
    return None


def _host_and_port(proxy: str) -> str:
    address = proxy.rpartition("://")[2].rpartition("@")[2].rstrip("/").lower()
    return address.removesuffix(":80").removesuffix(":443")


def _destination(meter: StepMeter, method: str, url: str) -> Destination | None:
    if method != "POST":
        return None
    if meter not in _addresses:
        _addresses[meter] = Addresses(meter.settings)
    return _addresses[meter].destination_of(method, url)


def _is_a_gateway(meter: StepMeter, url: str) -> bool:
    """Whether the URL is that of this worker's gateway, or of one around this whole process."""
    gateways = (meter.gateway_url, meter.settings.get("RONDEL_GATEWAY_URL"))
    return any(url.startswith(f"{each}/") for each in gateways if each)


def incoming_for(
    meter: StepMeter,
    where: Destination,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    *,
    is_awaited: bool,
) -> Incoming | None:
    """Describe a request for the meter. None if it has to go as it was addressed after all."""
    headers = {name.lower(): value for name, value in headers.items()}
    keys = [headers[name].removeprefix("Bearer ") for name in KEY_HEADERS if name in headers]
    incoming = Incoming(
        "POST", where.route or "", urlsplit(url).query, headers, body, origin_here(is_awaited=is_awaited)
    )
    if url.startswith(f"{meter.gateway_url}/"):
        # A client from `rondel.endpoint()`. The gateway refuses a key that is not this step's.
        return incoming if any(map(meter.owns_key, keys)) else None
    if _is_a_gateway(meter, url):
        return incoming
    try:
        body_of(incoming)
    except StepError as error:
        meter.flag_bill(
            f"A function's request to {where.server} was sent unmetered. {error.message} {_NOT_ON_THE_BILL}"
        )
        return None
    for key in keys:
        register_secret(key, "a client's key")
    return replace(incoming, addressed_to=(url, where.provider or ""))


class Reply:
    """The meter's response to a client in this process, as a series of ASGI events that arrive on its own thread."""

    def __init__(self, meter: StepMeter, incoming: Incoming, *, is_awaited: bool) -> None:
        self._for_thread: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._for_task: asyncio.Queue[Event | None] = asyncio.Queue()
        self._put: Callable[[Event | None], object] = self._for_thread.put
        if is_awaited:
            loop = asyncio.get_running_loop()
            self._put = lambda event: loop.call_soon_threadsafe(self._for_task.put_nowait, event)
        self._responder, self._meter, self._began = Responder(self._deliver), meter, time.monotonic()
        meter.on_the_loop(meter.handle(incoming, self._responder)).add_done_callback(
            lambda _: self._hand_over(None)
        )

    def next(self, seconds: float | None) -> Event:
        """Wait for the next event. Raises `TimeoutError`, or `ConnectionError` if the worker has gone."""
        try:
            return _or_raise(self._for_thread.get(timeout=seconds))
        except queue.Empty:
            raise TimeoutError from None

    async def next_awaited(self, seconds: float | None) -> Event:
        async with asyncio.timeout(seconds):
            return _or_raise(await self._for_task.get())

    def give_up(self) -> None:
        """The client has timed out, or was cancelled."""
        if not self._meter.is_closed:
            self._responder.gave_up_after = time.monotonic() - self._began
        self.close()

    def close(self) -> None:
        self._responder.is_gone = not self._responder.has_ended
        with suppress(InvalidStateError):
            self._responder.closed.set_result(None)

    async def _deliver(self, event: Event) -> None:
        self._hand_over(event)

    def _hand_over(self, event: Event | None) -> None:
        with suppress(RuntimeError):  # The client's event loop has been closed.
            self._put(event)


def _or_raise(event: Event | None) -> Event:
    if event is None:
        raise ConnectionError("Rondel's worker stopped before the reply was complete.")
    return event
