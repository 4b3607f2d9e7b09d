"""Delivering notifications, at least once.

Delivery happens outside the runs' workflows, so a slow or broken receiver cannot hold up a run.
"""

from __future__ import annotations

import asyncio
import html
import json
import random
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import httpx2

from rondel_client.display.wording import approval_lines, items_line
from rondel_client.models import Approval, RunSummary, moment
from rondel_client.queries.approvals import approval_detail
from rondel_client.queries.lookup import require_run
from rondel_client.queries.status import summary_of
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import Receiver, receiver_for
from rondel_core.errors import InputError
from rondel_core.logs import log
from rondel_core.retries.retry_after import stated_wait
from rondel_core.text import excerpt
from rondel_store import Store
from rondel_store.coordination import leases
from rondel_store.runs import notices
from rondel_store.runs.notices import NoticeRow
from rondel_worker.duties import Duties

_TIMEOUT_SECONDS = 20  # The Standard Webhooks spec asks for 15 to 30.
_LONGEST_WAIT = 3600
_GIVE_UP_SECONDS = 3 * 86400
_MOST_AT_ONCE = 32
_LONGEST_IN_SLACK = 6000
"""Slack cuts a message at 40,000 characters, and escaping can make a text five times as long."""
_OVERLOADED = (429, 502, 504)
_tls = cache(httpx2.create_ssl_context)


@dataclass(frozen=True)
class _Answer:
    problem: str | None = None
    status: int | None = None
    retry_after: float | None = None


class Notifier:
    def __init__(self, store: Store, settings: Settings, duties: Duties) -> None:
        self._store = store
        self._duties = duties
        self._sending: set[asyncio.Task[None]] = set()
        self._receivers: dict[str, Receiver] = {}
        for name in settings.config.notify:
            # Skip a receiver whose settings are incomplete here. A worker that has its URL delivers to it.
            with suppress(InputError):
                self._receivers[name] = receiver_for(name, settings)

    async def send_due(self, run_id: str | None = None) -> None:
        """Start delivering the notifications that are due, for one run or for all.

        The deliveries are not awaited, so that a slow receiver delays no other receiver.
        """
        if self._receivers and len(self._sending) < _MOST_AT_ONCE:
            for notice in await asyncio.to_thread(self._take_due, run_id):
                self._sending.add(sending := asyncio.create_task(self._deliver(notice)))
                sending.add_done_callback(self._sending.discard)

    async def finish_sending(self) -> None:
        """Wait for the deliveries in progress.

        A delivery that is cut off would be sent again later, even if its receiver already has it.
        """
        if self._sending:
            await asyncio.wait(self._sending)

    def _take_due(self, run_id: str | None) -> list[NoticeRow]:
        with self._store.read() as tx:
            due = notices.due(tx, self._receivers, run_id)
        if not due:
            return []
        with self._store.write(synced=False) as tx:
            return [notice for notice in due if notices.take(tx, notice, _TIMEOUT_SECONDS + 5)]

    async def _deliver(self, notice: NoticeRow) -> None:
        receiver = self._receivers[notice.target]
        with self._duties.guarding("notifying"):
            request = await asyncio.to_thread(self._request_for, notice, receiver)
            answer = await _post(receiver.url, *request) if request else _Answer()
            await asyncio.to_thread(self._conclude, notice, receiver, answer)

    def _request_for(self, notice: NoticeRow, receiver: Receiver) -> tuple[bytes, dict[str, str]] | None:
        """Build the body and headers of the request for `notice`.

        Returns None if the receiver does not subscribe to the event, or is marked as gone after a status 410.
        """
        with self._store.read() as tx:
            if notice.event not in receiver.config.events:
                return None
            if notices.is_gone(tx, receiver.digest):
                log.warning(receiver.gone_message, run=notice.run_id)
                return None
            row = require_run(tx, notice.run_id)
            run = summary_of(tx, row, leases.live_workers(tx), 20)
            if notice.event == "approval_requested":
                asked = approval_detail(tx, row.id, notice.data["approval"]["id"])
                notice = replace(notice, data={"approval": asked.model_dump(mode="json", exclude={"answer"})})
        body = json.dumps(
            (_for_slack if receiver.config.format == "slack" else _as_json)(notice, run)
        ).encode()
        return body, receiver.headers(f"msg_{row.stamp}_{notice.id}", int(time.time()), body)

    def _conclude(self, notice: NoticeRow, receiver: Receiver, answer: _Answer) -> None:
        is_gone = answer.status == 410
        again = bool(answer.problem) and not is_gone and time.time() - notice.at < _GIVE_UP_SECONDS
        if answer.problem:
            reason = receiver.gone_message if is_gone else answer.problem
            log.warning(
                "a notification was not delivered",
                run=notice.run_id,
                receiver=receiver.name,
                reason=reason,
                will_retry=again,
            )
        with self._store.write() as tx:
            if is_gone:
                notices.mark_gone(tx, receiver.digest)
            if not again:
                notices.remove(tx, notice.id)
                return
            own = min(_LONGEST_WAIT, 2 ** min(notice.attempts, 12)) * random.uniform(1, 1.2)
            wait = max(own, min(answer.retry_after or 0, _GIVE_UP_SECONDS))
            notices.postpone(tx, notice.id, wait)
            if answer.status in _OVERLOADED or answer.retry_after:
                notices.hold_back(tx, receiver.name, wait)


async def _post(url: str, body: bytes, headers: dict[str, str]) -> _Answer:
    try:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            httpx2.AsyncClient(timeout=None, verify=_tls()) as http,
            http.stream("POST", url, content=body, headers=headers) as reply,
        ):
            problem = None if reply.is_success else f"status {reply.status_code}"
            return _Answer(problem, reply.status_code, stated_wait(reply.headers, "", time.time()))
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        return _Answer(type(error).__name__)


def _as_json(notice: NoticeRow, run: RunSummary) -> dict[str, Any]:
    """Build a notification's JSON payload, from the run's current summary and the notice's data.

    The notice's data overrides the summary, because a failed run may have been resumed since the notice was
    made.
    """
    data = run.model_dump(mode="json", exclude={"steps"}) | notice.data
    return {"type": notice.event, "timestamp": moment(notice.at).isoformat(), "data": data}


def _for_slack(notice: NoticeRow, run: RunSummary) -> dict[str, Any]:
    data, cost = notice.data, "an unknown amount" if run.cost.usd is None else f"${run.cost.usd:f}"
    if notice.event == "ended":
        how = data.get("verdict", run.verdict or "").replace("_", " ")
        why = run.error.message if run.error else run.fell_short and f"`{run.fell_short}` fell short."
        said = (
            f"ended: {how} ({data['stop_reason']}).",
            (line := items_line(run)) and f"{line}.",
            f"It cost {cost}.",
        )
        text = " ".join(filter(None, (*said, excerpt(why or "", 300))))
    else:
        asked = Approval.model_validate(data["approval"])
        shown = "\n".join(approval_lines(asked))
        if len(shown) > _LONGEST_IN_SLACK:
            shown = f"{shown[:_LONGEST_IN_SLACK]}\n[This is not all of it. Read the rest first: rondel status {run.id}]"
        text = f"needs approval: {shown}\nAnswer with: rondel approve {run.id} --request {asked.id}"
    # Escaped and unformatted, so that a model's text cannot mention a channel or make a link.
    return {"text": html.escape(f"Run {run.id} ({run.flow}) {text}".strip(), quote=False), "mrkdwn": False}
