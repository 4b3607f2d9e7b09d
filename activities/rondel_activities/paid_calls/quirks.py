"""What an endpoint has lately shown of itself: settings that it refuses, and the model that it really serves."""

from __future__ import annotations

from rondel_activities.paid_calls.description import PaidCall
from rondel_core.messages.refs import NewValues
from rondel_store.billing import ledger
from rondel_store.db.transaction import Transaction

_SERVES = "serves:"


class Quirks:
    def __init__(self, tx: Transaction, call: PaidCall) -> None:
        route = call.route
        # Which settings a model takes also depends on the protocol, and on whether it is asked to reason.
        more = filter(None, (route.protocol != "chat" and route.protocol, call.reasoning))
        self._endpoint = NewValues().add([route.base_url, route.model, *more])
        self.known = ledger.quirks(tx, self._endpoint)

    @property
    def served_as(self) -> list[str]:
        return [quirk.removeprefix(_SERVES) for quirk in self.known if quirk.startswith(_SERVES)]

    def add(self, tx: Transaction, quirk: str) -> None:
        ledger.add_quirk(tx, self._endpoint, quirk)

    def note_served(self, tx: Transaction, model: object) -> None:
        """Noted at each answer, so that it does not expire in the middle of a run."""
        if isinstance(model, str) and model.isprintable():
            self.add(tx, f"{_SERVES}{model[:200]}")
