"""From a model's name to the endpoint that serves it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from urllib.parse import urlsplit

from rondel_core.config.loopback import is_loopback
from rondel_core.config.model_traits import LEAST_THINKING_TOKENS, Reasoning, Traits, traits_of
from rondel_core.config.settings import Price, ProtocolName, Settings, withheld_message
from rondel_core.errors import StepError
from rondel_core.redaction import register_secret


@dataclass(frozen=True)
class _Preset:
    base_url: str | None
    key_variables: tuple[str, ...]
    price_list: str | None
    """The provider's id in genai-prices."""
    url_variable: str | None = None
    price: Price | None = None
    """For a provider that no price list has."""
    protocol: ProtocolName = "chat"
    """The best protocol that the server at `base_url` speaks."""


_OPENAI_URL = "https://api.openai.com/v1"
_PRESETS = {
    "openai": _Preset(_OPENAI_URL, ("OPENAI_API_KEY",), "openai", "OPENAI_BASE_URL", protocol="responses"),
    "anthropic": _Preset(
        "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), "anthropic", protocol="messages"
    ),
    "gemini": _Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "google",
    ),
    "openrouter": _Preset("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "openrouter"),
    "azure": _Preset(None, ("AZURE_OPENAI_API_KEY",), "azure", "AZURE_OPENAI_ENDPOINT"),
    "ollama": _Preset("http://localhost:11434/v1", (), None),
}
_FAMILIES = {"claude-": "anthropic", "gemini-": "gemini"}
_CHAT_ONLY = re.compile("-search-|-audio")
_CUSTOM = _Preset(None, (), None)
DEMO_HOST = "http://demo.invalid"
_DEMO_MODEL = "scripted/demo"
_DEMO = _Preset(
    DEMO_HOST, (), None, price=Price.model_construct(input=Decimal("0.15"), output=Decimal("0.60"))
)


@dataclass(frozen=True)
class ModelRoute:
    name: str
    """The model as the flow wrote it, with aliases resolved. The ledger shows this."""
    provider: str
    model: str
    """The model as the provider knows it."""
    base_url: str | None
    key: str | None = field(repr=False)
    key_variable: str | None
    price_list: str | None
    price: Price | None
    """A price from config.toml or from the provider's preset. It overrides the price list."""
    protocol: ProtocolName = "chat"
    gateway: str | None = None
    """Inside a metered command, requests go here, and `key` is the gateway's."""
    named_by_dotenv: str | None = None
    """The variable that leads to `base_url`, if only the working folder's `.env` sets it."""
    is_key_withheld: bool = False
    """The environment has a key, but it is not sent, because only the folder's `.env` names the endpoint."""

    @property
    def traits(self) -> Traits:
        return traits_of(self.model)

    def shutdown_warning(self, today: date) -> str | None:
        """A warning that the model's maker has shut it down, or will.

        Given only for the maker's own API, since other hosts have their own dates.
        """
        if self.price_list not in ("openai", "anthropic") or (day := self.traits.shutdown) is None:
            return None
        return f"The maker of `{self.name}` {'shuts' if today < day else 'shut'} it down on {day}. Name a newer model."

    def temperature_warning(self, temperature: float | None, reasoning: Reasoning | None) -> str | None:
        takes_it = self.traits.takes_temperature and reasoning in (None, "none")
        if temperature is None or self.protocol != "messages" or takes_it:
            return None
        while_thinking = " while it reasons" if self.traits.takes_temperature else ""
        return f"The model `{self.name}` takes no `temperature`{while_thinking}, so it is left out."

    def reasoning_warning(self, wanted: Reasoning | None, max_tokens: int | None) -> str | None:
        if wanted is not None and (self.provider, self.protocol) == ("anthropic", "chat"):
            return (
                f"The model `{self.name}` is reached over Chat Completions, where Anthropic ignores `reasoning`. "
                'Remove the step\'s `params`, or set `protocol = "messages"` under [providers.anthropic] in config.toml.'
            )
        has_budget = self.protocol == "messages" and not self.traits.thinks_adaptively
        if has_budget and wanted not in (None, "none") and max_tokens and max_tokens <= LEAST_THINKING_TOKENS:
            return f"The model `{self.name}` reasons only with `max_tokens` above {LEAST_THINKING_TOKENS:,}. Raise it."
        if wanted is None or ((nearest := self.traits.nearest_effort(wanted)) or "none") == wanted:
            return None
        instead = f"so it gets `{nearest}`" if nearest else "as it does not reason"
        return f"The model `{self.name}` does not take `reasoning: {wanted}`, {instead}."

    @property
    def server(self) -> str:
        """The host and port of `base_url`, without any password in it."""
        return urlsplit(self.base_url or "").netloc.rpartition("@")[2]

    @property
    def is_openrouter(self) -> bool:
        return self.price_list == "openrouter" or "//openrouter.ai/" in (self.base_url or "")

    def require_usable(self) -> str:
        """The base URL. Raises unless a request can be sent to it."""
        if self.gateway:
            return self.gateway
        preset = _PRESETS.get(self.provider, _CUSTOM)
        source = preset.url_variable or f"`base_url` under [providers.{self.provider}] in config.toml"
        if not self.base_url:
            raise StepError(f"The model `{self.name}` has no endpoint. Set {source}.", code="NO_ENDPOINT")
        if not _host(self.base_url):
            raise StepError(f"{source} must be a URL such as http://localhost:8080/v1.", code="NO_ENDPOINT")
        if self.key_variable and not self.key and not is_loopback(self.base_url):
            if self.is_key_withheld:
                raise StepError(
                    withheld_message(self.key_variable, self.named_by_dotenv or ""), code="NO_API_KEY"
                )
            raise StepError(
                f"The model `{self.name}` needs a key. Set {self.key_variable} in the environment or in a "
                ".env file, or try `rondel demo`, which needs none.",
                code="NO_API_KEY",
            )
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise StepError(
                f"{self.key_variable} holds a character that no key has. Copy it again.", code="NO_API_KEY"
            )
        return self.base_url


def route_for(written: str, settings: Settings, *, written_for_chat: bool = False) -> ModelRoute:
    """Find the provider, endpoint, key and protocol for a model's name as a flow wrote it.

    A step that is `written_for_chat` stays on Chat Completions, unless its provider names a protocol.
    """
    name = settings.config.aliases.get(written, written)
    return _route(name, *_split(name, settings.outside_gateway), settings, written_for_chat=written_for_chat)


def route_for_program(
    written: str, protocol: ProtocolName, settings: Settings, provider: str | None = None
) -> ModelRoute:
    """Find the route for a request of the user's own code.

    The request goes where the code's environment variables would have sent it without the gateway.
    """
    own = settings.outside_gateway
    if not own.get("OPENAI_BASE_URL") and (older_name := own.get("OPENAI_API_BASE")):
        same_source = {"OPENAI_BASE_URL"} if "OPENAI_API_BASE" in own.only_in_dotenv else set()
        own = own.but(OPENAI_BASE_URL=older_name)
        settings = own = replace(own, only_in_dotenv=own.only_in_dotenv | same_source)
    name = model = settings.config.aliases.get(written, written)
    is_named = name != written or name.partition("/")[0] in settings.config.providers.keys() - _PRESETS.keys()
    if provider is None and protocol == "messages" and not is_named:
        provider = "anthropic"
    elif provider is None:
        # A server in OpenAI's place may have its own names with a slash.
        provider, model = (
            ("openai", name) if own.get("OPENAI_BASE_URL") and not is_named else _split(name, own)
        )
    route = _route(name, provider, model, settings, protocol=protocol)
    if provider == "anthropic" and protocol == "messages":
        url = own.get("ANTHROPIC_BASE_URL")
        is_elsewhere = url and url.rstrip("/") != route.base_url
        address = "ANTHROPIC_BASE_URL" if is_elsewhere else route.named_by_dotenv
        route = replace(route, base_url=url or route.base_url)
        if not route.gateway:
            route = _with_key(route, (route.key_variable or "", "ANTHROPIC_AUTH_TOKEN"), address, own)
    return route


def has_batches(route: ModelRoute, settings: Settings) -> bool:
    if route.gateway:
        return False
    if (stated := settings.provider(route.provider).batches) is not None:
        return stated
    return (route.server, route.protocol == "messages") in (
        ("api.openai.com", False),
        ("api.anthropic.com", True),
    )


def provider_addresses(settings: Settings) -> list[tuple[str, str]]:
    """Each URL at which a provider is known to answer, with the provider's name. The makers' own come first."""
    own = settings.outside_gateway
    names = dict.fromkeys((*_PRESETS, *own.config.providers))
    found = [(preset.base_url, name) for name, preset in _PRESETS.items()]
    found += [(own.get("OPENAI_API_BASE"), "openai"), (own.get("ANTHROPIC_BASE_URL"), "anthropic")]
    found += [(_route(name, name, name, own).base_url, name) for name in names]
    return [(url, name) for url, name in dict.fromkeys(found) if url and _host(url)]


def route_to(url: str, provider: str, model: str, protocol: ProtocolName, settings: Settings) -> ModelRoute:
    """The route of a request that the user's own client has addressed to `url`. It holds no key."""
    route = _route(model, provider, model, settings.outside_gateway, protocol=protocol)
    if provider == "openai":
        route = replace(route, price_list="openai" if url.startswith(_OPENAI_URL) else None)
    return replace(route, base_url=url, key=None, key_variable=None)


def _route(
    name: str,
    provider: str,
    model: str,
    settings: Settings,
    *,
    written_for_chat: bool = False,
    protocol: ProtocolName | None = None,
) -> ModelRoute:
    if (gateway := settings.get("RONDEL_GATEWAY_URL")) and name != _DEMO_MODEL:
        route = _route(
            name,
            provider,
            model,
            settings.outside_gateway,
            written_for_chat=written_for_chat,
            protocol=protocol,
        )
        return replace(route, gateway=gateway, key=settings.get("RONDEL_GATEWAY_KEY"))
    preset = _DEMO if name == _DEMO_MODEL else _PRESETS.get(provider, _CUSTOM)
    named = settings.provider(provider)
    from_env = settings.get(preset.url_variable) if preset.url_variable else None
    if provider == "azure" and from_env and "/openai" not in from_env.rpartition("//")[2]:
        from_env = f"{from_env.rstrip('/')}/openai/v1"
    own_url = from_env or named.base_url
    base_url = own_url or preset.base_url
    protocol = (
        protocol
        or named.protocol
        or ("chat" if own_url or written_for_chat or _CHAT_ONLY.search(model) else preset.protocol)
    )
    variables = (named.api_key_env,) if named.api_key_env else preset.key_variables
    address = None
    if from_env and from_env.rstrip("/") not in (preset.base_url, (named.base_url or "").rstrip("/")):
        address = preset.url_variable
    elif named.base_url:
        address = "RONDEL_HOME"  # It chooses the config.toml.
    # A gateway in OpenAI's place may serve anyone's models, so they are priced by name.
    price_list = None if provider == "openai" and base_url != _OPENAI_URL else preset.price_list
    price = _own_price(name, provider, model, settings) or preset.price
    if base_url and protocol == "messages":
        base_url = base_url.rstrip("/").removesuffix("/v1")
    route = ModelRoute(name, provider, model, base_url, None, None, price_list, price, protocol)
    return _with_key(route, variables, address, settings)


def with_model(route: ModelRoute, model: str, settings: Settings) -> ModelRoute:
    """The route of another model at the same provider, which has answered for a part of a call."""
    if re.fullmatch(rf"{re.escape(route.model)}(?:-\d{{8}})?", model):  # A reply may add the snapshot's date.
        return route
    return replace(route, name=model, model=model, price=_own_price(model, route.provider, model, settings))


def _own_price(name: str, provider: str, model: str, settings: Settings) -> Price | None:
    prices, closest_first = settings.config.prices, (name, f"{provider}/{model}", model, f"{provider}/*")
    return next((prices[each] for each in closest_first if each in prices), None)


def _with_key(
    route: ModelRoute, variables: Sequence[str], address: str | None, settings: Settings
) -> ModelRoute:
    """Give the route the first key in `variables` that may be sent to its URL.

    `address` is the name of the environment variable that leads to that URL.
    """
    allowed = settings.secrets_for(address or "")
    variable = next((each for each in variables if allowed.get(each)), variables[0] if variables else None)
    key = allowed.get(variable or "")
    return replace(
        route,
        key=key,
        key_variable=variable,
        named_by_dotenv=address if address in settings.only_in_dotenv else None,
        is_key_withheld=not key and any(map(settings.get, variables)),
    )


def _split(name: str, settings: Settings) -> tuple[str, str]:
    prefix, slash, rest = name.partition("/")
    if slash and (prefix in _PRESETS or prefix in settings.config.providers or name == _DEMO_MODEL):
        return prefix, rest
    if not settings.get("OPENAI_BASE_URL"):
        for start, provider in _FAMILIES.items():
            if name.startswith(start):
                return provider, name
    return "openai", name


def _host(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return None
    register_secret(parts.password, "a provider's URL")
    return parts.hostname if parts.scheme in ("http", "https") else None


def key_variables(settings: Settings) -> set[str]:
    named = {provider.api_key_env for provider in settings.config.providers.values() if provider.api_key_env}
    return named | {name for preset in _PRESETS.values() for name in preset.key_variables}


def usable_providers(settings: Settings) -> list[str]:
    """The providers for which this process has an endpoint and, where one is needed, a key."""
    usable = []
    for name in sorted({*_PRESETS, *settings.config.providers}):
        with suppress(StepError):
            route_for(f"{name}/any", settings).require_usable()
            usable.append(name)
    return usable
