"""Delivering notifications, at least once. It is apart from the runs, so no receiver can hold one up."""

from __future__ import annotations

import asyncio
import html
import json
import time
from contextlib import suppress
from typing import Any

import httpx2

from rondel_client.models import RunSummary, moment
from rondel_client.reader import require_run
from rondel_client.status import summary_of
from rondel_core.errors import InputError, UnavailableError
from rondel_core.logs import log
from rondel_core.settings import Settings
from rondel_core.text import excerpt
from rondel_core.webhooks import Receiver, receiver_for
from rondel_store import Store, leases, notices

_TIMEOUT_SECONDS = 5
_LONGEST_WAIT = 3600
_GIVE_UP_SECONDS = 3 * 86400
_POLL_SECONDS = 0.25


class Notifier:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._receivers: dict[str, Receiver] = {}
        for name in settings.config.notify:
            with suppress(InputError):  # Left for a worker that has its URL.
                self._receivers[name] = receiver_for(name, settings)

    async def keep_delivering(self) -> None:
        while self._receivers:
            await self.deliver_due()
            await asyncio.sleep(_POLL_SECONDS)

    async def deliver_due(self, run_id: str | None = None) -> None:
        with suppress(UnavailableError):
            if self._receivers and (due := await asyncio.to_thread(self._take_due, run_id)):
                async with httpx2.AsyncClient() as http:
                    await asyncio.gather(*(self._deliver(http, notice, run) for notice, run in due))

    def _take_due(self, run_id: str | None) -> list[tuple[dict[str, Any], RunSummary]]:
        with self._store.read() as tx:
            due = notices.due(tx, self._receivers, run_id)
            rows = [require_run(tx, notice["run_id"]) for notice in due]
            found = [summary_of(tx, row, leases.live_workers(tx), 20) for row in rows]
        if not due:
            return []
        with self._store.write(synced=False) as tx:
            return [
                (notice | {"message_id": f"msg_{row.stamp}_{notice['id']}"}, run)
                for notice, row, run in zip(due, rows, found, strict=True)
                if notices.take(tx, notice, _TIMEOUT_SECONDS + 2)
            ]

    async def _deliver(self, http: httpx2.AsyncClient, notice: dict[str, Any], run: RunSummary) -> None:
        receiver, problem = self._receivers[notice["target"]], None
        if notice["event"] in receiver.config.events:
            body = json.dumps(
                (_for_slack if receiver.config.format == "slack" else _as_json)(notice, run)
            ).encode()
            headers = receiver.headers(notice["message_id"], int(time.time()), body)
            try:
                async with (
                    asyncio.timeout(_TIMEOUT_SECONDS),
                    http.stream("POST", receiver.url, content=body, headers=headers) as reply,
                ):
                    problem = None if reply.is_success else f"status {reply.status_code}"
            except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
                problem = type(error).__name__
        again = problem is not None and time.time() - notice["at"] < _GIVE_UP_SECONDS
        if problem:
            log.warning(
                "a notification was not delivered",
                run=run.id,
                receiver=notice["target"],
                reason=problem,
                will_retry=again,
            )
        await asyncio.to_thread(self._conclude, notice, again)

    def _conclude(self, notice: dict[str, Any], again: bool) -> None:
        with self._store.write() as tx:
            if again:
                notices.postpone(tx, notice["id"], min(_LONGEST_WAIT, 2 ** min(notice["attempts"], 12)))
            else:
                notices.remove(tx, notice["id"])


def _as_json(notice: dict[str, Any], run: RunSummary) -> dict[str, Any]:
    """The notice's own facts win, since a failed run may have been resumed by now."""
    data = run.model_dump(mode="json", exclude={"steps"}) | notice["data"]
    return {"type": notice["event"], "timestamp": moment(notice["at"]).isoformat(), "data": data}


def _for_slack(notice: dict[str, Any], run: RunSummary) -> dict[str, Any]:
    data, cost = notice["data"], "an unknown amount" if run.cost.usd is None else f"${run.cost.usd:f}"
    if notice["event"] == "ended":
        text = f"ended: {data['stop_reason']}. It cost {cost}. {excerpt(run.error.message, 300) if run.error else ''}"
    else:
        text = (
            f"needs approval: {excerpt(data['approval']['text'], 1000)}\nAnswer with: rondel approve {run.id}"
        )
    # Escaped and unformatted, so that a model's text cannot mention a channel or make a link.
    return {"text": html.escape(f"Run {run.id} ({run.flow}) {text}".strip(), quote=False), "mrkdwn": False}
