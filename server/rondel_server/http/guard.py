"""Access control for the HTTP server.

Each request's token, Host, Origin and body size are checked. Each response gets security headers, which stop
the page from loading or calling anything but this server.
"""

from __future__ import annotations

import hmac
import ipaddress
import secrets
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rondel_core.config.settings import Settings
from rondel_core.errors import InputError
from rondel_core.private_files import is_private, private_secret
from rondel_core.redaction import register_secret
from rondel_server.http.errors import BODY_BYTES, refusal

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_SIGN_IN = """<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>Rondel</title>
<h1>Sign in</h1><p>Open the link that <code>rondel serve</code> printed. It ends in <code>?token=…</code></html>"""


def api_token(settings: Settings) -> str:
    path = settings.home / "api-token"
    try:
        token = settings.get("RONDEL_API_TOKEN") or private_secret(path, secrets.token_urlsafe(24))
        if "RONDEL_API_TOKEN" in settings.only_in_dotenv and not is_private(Path(".env")):
            raise InputError(
                "RONDEL_API_TOKEN comes from a .env that others can read, or that came with this folder, so they "
                "could use the server. If it is yours alone, run: chmod 600 .env",
                code="BAD_SETTING",
            )
    except OSError as error:
        raise InputError(
            f"{path} cannot be used: {error.strerror}. Set RONDEL_API_TOKEN.", code="BAD_SETTING"
        ) from None
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(
            f"The token must be one line of ASCII. Fix RONDEL_API_TOKEN, or delete {path}.",
            code="BAD_SETTING",
        )
    register_secret(token, "RONDEL_API_TOKEN")
    return token


class Guard:
    """ASGI middleware that refuses requests from other sites, and requests without the token.

    The API accepts only the bearer token. The sign-in link also sets a cookie, but the cookie gives access
    only to the page's own files, because a browser sends its cookies to every port of a host. The page stores
    the token from the link where only this origin can read it.
    """

    def __init__(self, app: ASGIApp, token: str, host: str, aliases: Collection[str]) -> None:
        self._app = app
        self._token = token
        self._aliases = {_host_name(alias if "//" in alias else f"//{alias}") for alias in aliases} - {""}
        self._names = {"localhost", host.lower(), *self._aliases}
        digest = hmac.new(token.encode(), b"page", "sha256").hexdigest()
        self._cookie_name, self._cookie = f"rondel_{digest[:8]}", digest[8:]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, headers = Request(scope), list(_HEADERS)
        by_link = scope["path"] == "/" and _equal(request.query_params.get("token"), self._token)
        if by_link:
            cookie = f"{self._cookie_name}={self._cookie}; HttpOnly; SameSite=Lax; Max-Age=31536000"
            headers.append((b"set-cookie", cookie.encode()))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *headers]
            await send(message)

        refused = self._foreign(request) or (None if by_link else self._unknown(request))
        await (refused or self._app)(scope, _limited(request, receive), send_with_headers)

    def _foreign(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = _host_name(f"//{host}")
        # Refuse unknown host names, because another site can point its own name at this server (DNS
        # rebinding). An IP address is allowed, because no other site can have this server's address as its
        # name.
        if name not in self._names and not _is_address(name):
            return refusal(
                403, "HOST_NOT_ALLOWED", "This server does not go by that name. Add it with --allow-host."
            )
        if (
            origin is not None
            and origin.partition("://")[2] != host
            and _host_name(origin) not in self._aliases
        ):
            return refusal(403, "ORIGIN_NOT_ALLOWED", "Pages of other sites may not call this server.")
        return None

    def _unknown(self, request: Request) -> Response | None:
        path = request.scope["path"]
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if path == "/healthz" or (scheme.lower() == "bearer" and _equal(given.strip(), self._token)):
            return None
        if (path == "/" or path.startswith("/page/")) and _equal(
            request.cookies.get(self._cookie_name), self._cookie
        ):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        if path == "/" and "text/html" in request.headers.get("accept", ""):
            return HTMLResponse(_SIGN_IN, 401, challenge)
        message = "Send `Authorization: Bearer TOKEN`. The token is in the link that `rondel serve` printed."
        return refusal(401, "UNAUTHORIZED", message, headers=challenge)


def _limited(request: Request, receive: Receive) -> Receive:
    """Wrap `receive` so that a body of more than `BODY_BYTES` is refused with status 413.

    Starlette's own limit is not used, because it answers in plain text and not with Rondel's JSON error.
    """
    declared, received = int(request.headers.get("content-length", 0)), 0

    async def receive_within_limit() -> Message:
        nonlocal received
        if declared <= BODY_BYTES:
            message = await receive()
            received += len(message.get("body", b""))
            if received <= BODY_BYTES:
                return message
        raise HTTPException(413)

    return receive_within_limit


def _equal(given: str | None, secret: str) -> bool:
    return given is not None and hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
