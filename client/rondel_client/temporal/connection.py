"""Connecting to Temporal: the embedded server, or the one that TEMPORAL_ADDRESS names."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from datetime import timedelta
from functools import cache
from typing import Any

from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError, RPCStatusCode

from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, UnavailableError, WrongSettingError
from rondel_core.logs import log
from rondel_core.messages.sealing import Seal
from rondel_core.redaction import redact, register_secret
from rondel_core.text import excerpt

_RETENTION = timedelta(days=7)
_READY_SECONDS = 30
_CONNECT_SECONDS = 15
_WRONG_SETTING = re.compile(
    r"Unauthenticated|PermissionDenied|InvalidCertificate|AlertReceived|InvalidUri|invalid target|"
    r"Name or service not known|nodename nor servname",
    re.IGNORECASE,
)


class Connection:
    def __init__(self, settings: Settings, client: Client | None = None) -> None:
        self._settings = settings
        self._engine = EmbeddedEngine(settings) if settings.embedded and not client else None
        self._client = client
        self._connecting = asyncio.Lock()
        self._watchdog: asyncio.Task[None] | None = None

    async def client(self) -> Client:
        async with self._connecting:
            if self._client is None:
                self._client = await (self._embedded(self._engine) if self._engine else self._shared())
            return self._client

    @property
    def seal(self) -> Seal:
        """The seal for messages that go through Temporal. Call `client` first, which makes its key known."""
        return Seal(self._engine.key if self._engine else None)

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            await asyncio.wait([self._watchdog])
        if self._engine:
            self._engine.detach()

    async def _shared(self) -> Client:
        # Drop empty variables, which the SDK would let override the values of a Temporal profile.
        env = {name: value for name, value in self._settings.env.items() if value}
        # Ignore the profile if a folder's .env sets the address, so that its API key is not sent there.
        is_redirected = "TEMPORAL_ADDRESS" in self._settings.only_in_dotenv
        try:
            options: Any = ClientConfig.load_client_connect_config(
                override_env_vars=env, disable_file=is_redirected
            )
        except (RuntimeError, ValueError, OSError) as error:
            reason = excerpt(redact(str(error)), 200)
            raise InputError(f"Temporal's settings cannot be used: {reason}.", code="BAD_SETTING") from None
        register_secret(options.get("api_key"), "TEMPORAL_API_KEY")
        address = options.setdefault("target_host", "localhost:7233")
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                client = await Client.connect(**options, runtime=_runtime())
                await _require_namespace(client, address)
                return client
        except (RuntimeError, ValueError, OSError) as error:
            is_wrong = isinstance(error, ValueError) or _WRONG_SETTING.search(str(error))
            raise (WrongSettingError if is_wrong else UnavailableError)(
                f"Temporal at {address} cannot be used: {_cause(error)}. Check TEMPORAL_ADDRESS, TEMPORAL_API_KEY "
                "and TEMPORAL_TLS*, or unset the address to use the embedded engine.",
                code="TEMPORAL_UNAVAILABLE",
            ) from None

    async def _embedded(self, engine: EmbeddedEngine) -> Client:
        address, give_up = await asyncio.to_thread(engine.attach), time.monotonic() + _READY_SECONDS
        while True:
            try:
                client = await Client.connect(address, runtime=_runtime())
                await _set_retention(client)
                break
            except (RuntimeError, RPCError) as error:
                if time.monotonic() > give_up:
                    raise UnavailableError(
                        f"The embedded engine does not answer ({excerpt(str(error))}). Run `rondel down` and try again; "
                        f"its log is {engine.log_path}.",
                        code="ENGINE_UNAVAILABLE",
                    ) from None
                await asyncio.sleep(0.05)
                address = await asyncio.to_thread(engine.ensure_running)
        self._watchdog = asyncio.create_task(_keep_running(engine))
        return client


def _cause(error: Exception) -> str:
    """Extract the cause of a failed connection: the innermost message of the SDK's nested Rust errors."""
    words = re.findall(
        r'(?:message: |ConnectError\()"([^"]+)"|(?:InvalidCertificate|AlertReceived)\((\w+)', str(error)
    )
    return excerpt(redact("".join(words[-1]) if words else str(error) or "no answer").rstrip("."), 200)


async def _require_namespace(client: Client, address: str) -> None:
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except RPCError as error:  # Any other trouble shows itself at the first real request.
        if error.status == RPCStatusCode.NOT_FOUND:
            raise InputError(
                f"The namespace `{client.namespace}` was not found at {address}. Check TEMPORAL_NAMESPACE, or create it.",
                code="BAD_SETTING",
            ) from None


async def _set_retention(client: Client) -> None:
    service = client.workflow_service
    described = await service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    if described.config.workflow_execution_retention_ttl.ToTimedelta() != _RETENTION:
        config = NamespaceConfig()
        config.workflow_execution_retention_ttl.FromTimedelta(_RETENTION)
        await service.update_namespace(UpdateNamespaceRequest(namespace=client.namespace, config=config))


async def _keep_running(engine: EmbeddedEngine) -> None:
    while True:
        await asyncio.sleep(1)
        if engine.address is None:
            log.warning("the embedded engine stopped, so it is being started again")
            try:
                await asyncio.to_thread(engine.ensure_running)
            except Exception as error:
                log.error("the embedded engine did not start", reason=str(error))


@cache
def _runtime() -> Runtime:
    # By default the SDK's core logs to standard output, which Rondel keeps for results.
    forwarding = LogForwardingConfig(logger=logging.getLogger("rondel.temporal"), append_target_to_name=False)
    logs = LoggingConfig(
        filter=TelemetryFilter(core_level="ERROR", other_level="ERROR"), forwarding=forwarding
    )
    return Runtime(telemetry=TelemetryConfig(logging=logs), worker_heartbeat_interval=None)
