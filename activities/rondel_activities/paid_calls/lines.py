"""Putting a call into a batch, with what will be needed to read its answer."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from rondel_activities.paid_calls.economy import Choice
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.transport import encoded
from rondel_core.text import compact_json
from rondel_store import Transaction
from rondel_store.billing import batch_lines, batches


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a request that bears on reading its reply and pricing it."""

    model: str
    terms: dict[str, str]
    limit: int | None
    copies: int
    counted_before: int | None
    own_limit: int | None
    capped_by: str | None

    def new_completion(self, kind: type[Completion]) -> Completion:
        return kind(limit=self.limit, copies=self.copies, counted_before=self.counted_before)


def add_to_a_batch(tx: Transaction, choice: Choice, row_id: int, body: Body, facts: Facts) -> None:
    call, route = choice.call, choice.call.route
    written = encoded(
        {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    )
    headers = compact_json(PROTOCOLS[route.protocol].headers_for(body))
    to = batches.Destination(call.task.run, route.name, route.provider, route.server, route.protocol, headers)
    batch_id = batches.room_for(tx, to, len(written), choice.seconds_needed, choice.latest_at)
    batch_lines.add(
        tx,
        call.task.run,
        call.address,
        batch_id,
        written.decode(),
        call_id=row_id,
        request_key=call.request_key or "",
        facts=asdict(facts),
    )
