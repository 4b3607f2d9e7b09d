"""Who may ask: the token, the Host, the Origin and the size. And the headers that hold a browser to this server."""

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
from rondel_core.redaction import keep_secret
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
    keep_secret(token, "RONDEL_API_TOKEN")
    return token


class Guard:
    """The API takes the bearer token only.

    A browser sends its cookies to every port of a host, so the cookie opens nothing but the page's own
    files. The page keeps the token from the link, where only this origin can read it.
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
        # Another site can point its own name at this address, but it cannot be named by the address itself.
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
        path, (scheme, _, given) = (
            request.scope["path"],
            request.headers.get("authorization", "").partition(" "),
        )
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
    """Starlette's own limit answers in plain text, which is not the shape of our errors."""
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
