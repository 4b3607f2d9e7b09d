"""Temporal's worker for one queue."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from itertools import count

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from rondel_client.temporal.executions import RPC_TIMEOUT
from rondel_core.errors import UnavailableError
from rondel_core.logs import log

_OUTAGES = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)


class Polling:
    def __init__(self, temporal: Client, make_worker: Callable[[], Worker]) -> None:
        self._worker: Worker | None = None
        self._task = asyncio.create_task(self._poll(temporal, make_worker))

    def require_alive(self) -> None:
        if self._task.done():
            cause = self._task.exception()
            raise UnavailableError(
                f"The worker stopped: {cause and (cause.__cause__ or cause)}.", code="WORKER_STOPPED"
            )

    async def stop(self) -> None:
        if self._worker is None:
            self._task.cancel()
        elif not self._task.done():
            await self._worker.shutdown()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _poll(self, temporal: Client, make_worker: Callable[[], Worker]) -> None:
        # Wait for Temporal to answer before starting the SDK's worker. That worker survives any outage once
        # it is polling, but an outage while it starts ends it for good.
        for attempt in count():
            if await _answers(temporal):
                break
            if attempt == 0:
                log.warning("waiting for Temporal, which does not answer")
            await asyncio.sleep(0.5)
        self._worker = make_worker()
        await self._worker.run()


async def _answers(temporal: Client) -> bool:
    """Whether Temporal is reachable.

    An error that is not an outage, such as a denied permission, counts as reachable. The SDK's worker reports
    that error when it starts.
    """
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    try:
        await temporal.workflow_service.describe_namespace(request, timeout=RPC_TIMEOUT)
    except RPCError as error:
        return error.status not in _OUTAGES
    return True
