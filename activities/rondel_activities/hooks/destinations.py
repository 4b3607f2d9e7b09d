"""Telling from a request's address whether it is a model's call, and whether it can be metered."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from cachetools.func import lru_cache

from rondel_activities.gateway.requests import BILLED
from rondel_core.config.providers import provider_addresses
from rondel_core.config.settings import Settings

_LOOKS_LIKE_A_MODEL = re.compile(
    r"/(?:completions|embeddings|v\d/(?:responses|messages|chat|embed|rerank)|api/(?:chat|generate|embed))$"
    r"|/model/[^/]+/(?:converse|invoke)[\w-]*$|:(?:stream)?(?:generateContent|rawPredict|embedContent)$",
    re.IGNORECASE,
)
_COSTS_NOTHING = re.compile(
    r"/(?:files|uploads|traces|moderations|conversations)(?:/|$)|/(?:count_tokens|input_tokens|cancel)$|:countTokens$"
)
_ADDRESS_VARIABLES = {
    "OPENAI_BASE_URL": "openai",
    "ANTHROPIC_BASE_URL": "anthropic",
    "AZURE_OPENAI_ENDPOINT": "azure",
}


@dataclass(frozen=True)
class Destination:
    """Where a request that may cost money is going."""

    server: str
    provider: str | None
    """None if no provider is known to answer there."""
    route: str | None
    """The route as the gateway names it, such as `/chat/completions`. None if it cannot be priced."""
    path: str


class Addresses:
    """The addresses of the providers that a worker knows."""

    def __init__(self, settings: Settings) -> None:
        self._configured = provider_addresses(settings)

    def destination_of(self, method: str, url: str) -> Destination | None:
        """Describe where a request goes. None if it cannot be a paid call of a model."""
        parts = urlsplit(url)
        if method != "POST" or _COSTS_NOTHING.search(parts.path):
            return None
        route = next((each for each in BILLED if parts.path.endswith(each)), None)
        providers = self._providers_at(parts, is_a_models_route=bool(_LOOKS_LIKE_A_MODEL.search(parts.path)))
        if not providers and not _LOOKS_LIKE_A_MODEL.search(parts.path):
            return None
        # One server may stand in for several providers. Then the protocol says which is meant.
        usual = "anthropic" if route == "/messages" else "openai"
        provider = usual if usual in providers else next(iter(providers), None)
        return Destination(parts.netloc.rpartition("@")[2], provider, route, parts.path)

    def _providers_at(self, parts: SplitResult, *, is_a_models_route: bool) -> list[str]:
        # The variables are read now, since a client does so too, and the program may have set them itself.
        known = [
            *self._configured,
            *((os.environ.get(name, ""), each) for name, each in _ADDRESS_VARIABLES.items()),
        ]
        server = _server_and_path(parts.geturl().partition("?")[0])[0]
        at_server = [
            (split[1], provider) for url, provider in known if (split := _server_and_path(url))[0] == server
        ]
        below = [provider for path, provider in at_server if parts.path.startswith(path)]
        is_azure = (parts.hostname or "").endswith(".openai.azure.com")
        return below or ["azure"] * is_azure or [provider for _, provider in at_server if is_a_models_route]


@lru_cache(maxsize=256)
def _server_and_path(url: str) -> tuple[tuple[str | None, int | None], str]:
    try:
        parts = urlsplit(url)
        return (
            parts.hostname,
            parts.port or {"http": 80, "https": 443}.get(parts.scheme),
        ), parts.path.rstrip("/")
    except ValueError:
        return (None, None), ""
