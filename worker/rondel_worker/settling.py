"""Billing an ended run's batches from a process that is no worker. It needs no Temporal."""

from __future__ import annotations

import asyncio
import secrets

from rondel_activities.batching.keeper import BatchKeeper
from rondel_activities.protocols.transport import Endpoints
from rondel_core.config.settings import Settings
from rondel_store import Store


async def settle_alone(store: Store, settings: Settings, run_id: str) -> None:
    endpoints = Endpoints(await asyncio.to_thread(store.identity))
    keeper = BatchKeeper(store, settings, endpoints, secrets.token_hex(8), wake=lambda run: asyncio.sleep(0))
    try:
        await keeper.settle(run_id)
    finally:
        await keeper.close()
        await endpoints.close()
