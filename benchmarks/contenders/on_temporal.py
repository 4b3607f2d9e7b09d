"""A Temporal server with its data in a file, for the peers that need one."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from rondel_client.temporal.embedded.binary import find_or_fetch_binary
from rondel_formats.settings_files import load_settings


class OnTemporal:
    """For a contender whose workflows are named `Chain` and `Conversation`."""

    client: Client

    async def work(self, stack: AsyncExitStack, **options: Any) -> None:
        # So that no run spends its time importing this package again.
        runner = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("benchmarks"))
        await stack.enter_async_context(
            Worker(self.client, task_queue="q", workflow_runner=runner, **options)
        )

    async def chain(self, turns: int) -> None:
        await self.client.execute_workflow("Chain", turns, id=uuid.uuid4().hex, task_queue="q")

    async def conversation(self, turns: int) -> None:
        await self.client.execute_workflow("Conversation", turns, id=uuid.uuid4().hex, task_queue="q")

    async def stored_bytes(self) -> int:
        return await history_bytes(self.client)


async def start_server(stack: AsyncExitStack, folder: Path, tuning: Sequence[str]) -> Client:
    server = await WorkflowEnvironment.start_local(
        dev_server_existing_path=str(find_or_fetch_binary(load_settings())),
        dev_server_database_filename=str(folder / "temporal.db"),
        dev_server_extra_args=tuning,
        dev_server_log_level="never",
    )
    return (await stack.enter_async_context(server)).client


async def history_bytes(client: Client) -> int:
    """Of all its workflows, by Temporal's own count."""
    total = 0
    async for listed in client.list_workflows():
        described = await client.get_workflow_handle(listed.id, run_id=listed.run_id).describe()
        total += described.raw_description.workflow_execution_info.history_size_bytes
    return total
