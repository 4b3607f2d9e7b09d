"""Settings as plain data: the environment and `config.toml`."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rondel_core.errors import InputError
from rondel_core.units import parse_duration

DEFAULT_MODEL = "gpt-6-luna"

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
ProtocolName = Literal["chat", "responses", "messages"]
Rate = Annotated[Decimal, Field(ge=0, le=1_000_000)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)


class Provider(_Table):
    base_url: str | None = None
    api_key_env: VariableName | None = None
    """The name of the variable that holds the key."""
    max_concurrent: Annotated[int, Field(ge=1)] | None = None
    requests_per_minute: Annotated[int, Field(ge=1)] | None = None
    protocol: ProtocolName | None = None
    max_silence: Annotated[float, BeforeValidator(parse_duration)] | None = None
    """How long a reply that has begun may send nothing."""
    batches: bool | None = None
    """Whether it has its protocol's batch API. By default only OpenAI's and Anthropic's own hosts do."""


_PLAIN_PROVIDER = Provider.model_construct()


class Notify(_Table):
    url_env: VariableName
    secret_env: VariableName | None = None
    events: list[Literal["ended", "approval_requested"]] = ["ended", "approval_requested"]
    format: Literal["json", "slack"] = "json"


class Spending(_Table):
    daily_usd: Annotated[Decimal, Field(ge=0, le=1_000_000)] | None = None
    """A cap on all the store's runs together, for each UTC day."""


class Price(_Table):
    """Dollars for a million tokens."""

    input: Rate
    output: Rate
    cached_input: Rate | None = None
    cache_write: Rate | None = None
    long_cache_write: Rate | None = None
    """For a write that is kept for an hour (Anthropic) or for 12 hours (OpenAI)."""
    audio_input: Rate | None = None
    audio_output: Rate | None = None
    web_searches: Rate | None = None
    """Dollars for a thousand searches."""
    batch_factor: Annotated[Decimal, Field(gt=0, le=1)] | None = None
    """What a batch costs, as a share of these rates."""
    regional: Rate | None = None
    """The factor by which all rates rise when inference is kept within one region."""


class McpServer(_Table):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[VariableName, str] = {}
    pass_env: tuple[VariableName, ...] = ()
    """Variables of the worker's that the server gets too, such as its own token."""
    cwd: str | None = None
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    token_env: VariableName | None = None
    timeout: Annotated[float, BeforeValidator(parse_duration)] = 300
    """The longest that one call may take."""

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs exactly one of `command` and `url`")
        for key in ("token_env",) if self.command else ("args", "env", "pass_env", "cwd"):
            if getattr(self, key):
                raise ValueError(
                    f"has `{key}`, which is only for a server with a `{'url' if self.command else 'command'}`"
                )
        return self


class Config(_Table):
    providers: dict[str, Provider] = {}
    aliases: dict[str, str] = {}
    prices: dict[str, Price] = {}
    notify: dict[str, Notify] = {}
    mcp: dict[str, McpServer] = {}
    budget: Spending = Field(default_factory=Spending.model_construct)


@dataclass(frozen=True)
class Settings:
    home: Path
    env: Mapping[str, str] = field(repr=False)
    config: Config
    host: str
    """This machine's name when the home was first used."""
    dotenv: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What the working folder's `.env` itself holds, whether or not the environment overrides it."""
    only_in_dotenv: frozenset[str] = frozenset()
    """The names in `env` that nothing but that file has set."""

    def secrets_for(self, *addresses: str) -> Settings:
        """Where to look up a secret that will be sent to the address in these variables.

        A `.env` comes with whatever folder one is in. So an address that only it names gets only its secrets.
        """
        return self if self.only_in_dotenv.isdisjoint(addresses) else replace(self, env=self.dotenv)

    def get(self, name: str) -> str | None:
        return self.env.get(name, "").strip() or None

    def number(self, name: str, default: float) -> float:
        try:
            return float(self.get(name) or default)
        except ValueError:
            raise InputError(f"{name} must be a number.", code="BAD_SETTING") from None

    def provider(self, name: str) -> Provider:
        return self.config.providers.get(name) or _PLAIN_PROVIDER

    @property
    def outside_gateway(self) -> Settings:
        """These settings without the gateway: inside a metered command, they name the endpoint that its
        worker uses.
        """
        if not self.get("RONDEL_GATEWAY_URL"):
            return self
        return self.but(
            RONDEL_GATEWAY_URL="",
            OPENAI_API_BASE="",
            ANTHROPIC_BASE_URL="",
            OPENAI_BASE_URL=self.get("RONDEL_UPSTREAM_URL") or "",
        )

    def but(self, **env: str) -> Settings:
        return replace(self, env={**self.env, **env}, only_in_dotenv=self.only_in_dotenv.difference(env))

    @property
    def default_model(self) -> str:
        return self.get("RONDEL_MODEL") or DEFAULT_MODEL

    @property
    def local_turns(self) -> bool:
        if (kind := (self.get("RONDEL_TURNS") or "regular").lower()) not in ("regular", "local"):
            raise InputError("RONDEL_TURNS must be `regular` or `local`.", code="BAD_SETTING")
        return kind == "local"

    @property
    def database_url(self) -> str:
        return self.get("RONDEL_DATABASE_URL") or f"sqlite:///{self.home / 'rondel.db'}"

    @property
    def task_queue(self) -> str:
        return self.get("RONDEL_TASK_QUEUE") or "rondel"

    @property
    def host_queues(self) -> list[str]:
        """The task queues of runs that touch this machine's files, under the machine's first and current
        names.
        """
        return [self.queue_for(name) for name in dict.fromkeys((self.host, platform.node()))]

    def is_this_host(self, host: str) -> bool:
        """Whether `host` names this machine.

        With SQLite any name does, since the store and all its runs are on one machine.
        """
        return host in (self.host, platform.node()) or self.database_url.startswith("sqlite:")

    def queue_for(self, host: str | None) -> str:
        if host is None:
            return self.task_queue
        is_former_name = host != platform.node() and self.is_this_host(host)
        return f"{self.task_queue}@{self.host if is_former_name else host}"

    @property
    def shares_temporal_but_no_store(self) -> bool:
        return not self.embedded and not self.get("RONDEL_DATABASE_URL")

    @property
    def embedded(self) -> bool:
        return self.get("TEMPORAL_ADDRESS") is None and self.get("TEMPORAL_PROFILE") is None

    @property
    def traces_endpoint(self) -> str | None:
        """Where spans go, by OpenTelemetry's own variables."""
        disabled = (self.get("OTEL_SDK_DISABLED") or "").lower() == "true"
        if disabled or self.get("OTEL_TRACES_EXPORTER") == "none":
            return None
        base = self.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        return self.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or (base and f"{base.rstrip('/')}/v1/traces")

    @property
    def urls(self) -> list[str]:
        """Every address that these settings name."""
        named = [
            *(each.base_url for each in self.config.providers.values()),
            *(each.url for each in self.config.mcp.values()),
        ]
        return [
            url for url in (*named, *self.env.values()) if url and url.startswith(("http://", "https://"))
        ]

    @property
    def config_path(self) -> Path:
        return self.home / "config.toml"


def withheld_message(secret: str, address: str) -> str:
    return (
        f"Only this folder's .env sets {address}, so {secret} from your environment is not sent where it leads. "
        f"If you trust it, export {address} yourself, or put {secret} in that .env too."
    )
