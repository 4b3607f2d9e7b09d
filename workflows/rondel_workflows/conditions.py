"""Deciding whether a loop is done."""

from __future__ import annotations

from rondel_core.messages import StopReason, Verdict
from rondel_core.plan import Node
from rondel_core.refs import Ref
from rondel_workflows.effects import Effects
from rondel_workflows.place import Place
from rondel_workflows.walker import Rider


def rider_for(node: Node) -> Rider | None:
    return Rider(node) if node.loop.conditions or node.loop.scored else None


async def verdict_on(effects: Effects, rider: Rider | None, place: Place, subject: Ref) -> Verdict:
    if rider is None:
        return Verdict()
    if rider.verdict is not None:
        return rider.verdict
    outcome = await effects.evaluate(
        rider.loop, place, "until", [], check=rider.check(place, subject=subject)
    )
    return outcome.verdict or Verdict()


def reason_at_cap(node: Node) -> StopReason:
    return "max_iterations" if node.loop.conditions else "finished"
