"""What a fork would reuse and pay for, worked out from its original's records.

It follows the interpreter's rule: once a step has done new work, nothing after it in that branch is reused.
"""

from __future__ import annotations

import json
from collections import defaultdict
from decimal import Decimal
from typing import Any

from rondel_client.models import ForkPreview
from rondel_client.queries.lookup import require_run, submission_of
from rondel_client.submit.new_run import NewRun
from rondel_core.address import Address
from rondel_core.flow.model import Flow, Step
from rondel_core.flow.queries import walk
from rondel_core.messages.skeleton import Node
from rondel_core.messages.submission import Submission
from rondel_core.text import counted
from rondel_core.units import from_picodollars
from rondel_store import Store, Transaction
from rondel_store.runs import exchanges, forks, progress, transcript
from rondel_store.runs.forks import ResultRow

_PLACES_LISTED = 20
_CUT_SHORT = (None, "failed", "cancelled", "budget", "rejected")
_INNER_STEPS = {"steps": True, "max_iterations": True, "times": True, "budget": True, "concurrency": True}
_NOT_IN_A_REQUEST: Any = {
    "repeat": _INNER_STEPS,
    "optimize": {"propose", "measure", "max_iterations", "budget"},
    "for_each": _INNER_STEPS,
    "flow": _INNER_STEPS,
    "talk": {"max_rounds"},
    **dict.fromkeys(("parallel", "then", "else_"), True),
}


def preview_fork(store: Store, new: NewRun) -> ForkPreview:
    with store.read() as tx:
        original = require_run(tx, new.original or "")
        tally = _Tally(tx, new, submission_of(store, original))
        diverged = tally.sequence(new.submission.plan.steps, Address(), diverged=False)
        on_record = (
            each for each in exchanges.of_run(tx, original.id) if new.reusable and new.reusable(each.address)
        )
        tally.prices += [json.loads(each.turn)["usd"] for each in on_record if each.turn]
    if original.stop_reason in _CUT_SHORT and not diverged:
        tally.paid_from.append("where the original stopped")
    usd = None if None in tally.prices else from_picodollars(sum(filter(None, tally.prices)))
    return ForkPreview(
        forked_from=original.id,
        reused_turns=len(tally.prices),
        reused_usd=usd,
        items_reused=tally.items_reused,
        items_to_do=tally.items_to_do,
        paid_from=tally.paid_from[:_PLACES_LISTED],
        budget=new.submission.budget,
        warnings=new.warnings,
        explanation=tally.explained("" if not usd else f" that cost ${usd:f}", new.submission.budget),
    )


class _Tally:
    """Each method takes whether the branch has done new work, and gives whether it has by the step's end."""

    def __init__(self, tx: Transaction, new: NewRun, before: Submission) -> None:
        self._tx, self._new, self._original = tx, new, new.original or ""
        self._results: dict[str, list[ResultRow]] = defaultdict(list)
        for row in forks.recorded(tx, self._original):
            self._results[row.address.path].append(row)
        self._turn_prices = {
            turn.address: turn.usd for turn in transcript.after(tx, self._original, 0) if turn.model
        }
        self._loops = {row.path: row for row in progress.latest_loops(tx, self._original)}
        old_flow = Flow.model_validate(before.flow)
        old = {_gist(step, around) for step, around in walk(old_flow)}
        self._edited = {
            n for n, (step, around) in enumerate(walk(new.flow)) if _gist(step, around) not in old
        }
        self._edited |= {
            int(n) for n, items in new.submission.files.items() if items not in before.files.values()
        }
        self._edited |= {
            int(place.partition(".")[0])
            for place, key in new.submission.attached.items()
            if key not in before.attached.values()
        }
        self._edited |= {
            int(n)
            for n, key in new.submission.attached_by_item.items()
            if key not in before.attached_by_item.values()
        }
        if new.submission.inputs != before.inputs:
            self._edited.add(0)
        self._in_batch = False
        self.prices: list[int | None] = []
        self.paid_from: list[str] = []
        self.items_reused = self.items_to_do = 0

    def explained(self, worth: str, budget: dict[str, Any] | None) -> str:
        at_least = "at least " if self._edited else ""
        sentences = [f"The fork would reuse {at_least}{counted(len(self.prices), 'turn')}{worth}."]
        if self.items_reused or self.items_to_do:
            sentences.append(
                f"It would keep {counted(self.items_reused, 'item')} whole, and work on {self.items_to_do:,}."
            )
        if not self.paid_from:
            return " ".join([*sentences, "It would pay for nothing, and end as the original did."])
        places = ", ".join(self.paid_from[:3]) + (" and more" if len(self.paid_from) > 3 else "")
        limits = ", ".join(
            f"{name}: {Decimal(str(limit)).normalize():f}" for name, limit in (budget or {}).items()
        )
        within = f"within its own budget ({limits})" if limits else "with no budget"
        return " ".join(
            [
                *sentences,
                f"It {'may' if self._edited else 'would'} pay for the calls from {places} on, {within}.",
            ]
        )

    def sequence(self, nodes: list[Node], around: Address, diverged: bool) -> bool:
        for node in nodes:
            diverged = self._step(node, around.step(node.id), diverged)
        return diverged

    def _step(self, node: Node, path: Address, diverged: bool) -> bool:
        if node.index in self._edited:
            diverged = self._pay_from(path, diverged)
        if node.kind == "for_each":
            diverged = self._batch(node, path, diverged)
        elif node.kind in ("repeat", "optimize", "talk"):
            diverged = self._loop(node, path, diverged)
        elif node.kind == "parallel":
            branches = [self._step(each, path.step(each.id), diverged) for each in node.steps]
            diverged = any(branches)
        else:
            diverged = self.sequence(node.steps + node.otherwise, path, diverged)
        return self._calls_at(path, diverged)

    def _loop(self, node: Node, path: Address, diverged: bool) -> bool:
        if (loop := self._loops.get(path)) is None:
            return diverged
        for number in range(0 if node.loop.optimize else 1, min(loop.iterations, node.loop.cap) + 1):
            if node.loop.optimize:
                diverged = self._tries(node, path.iteration(number), diverged)
            else:
                diverged = self.sequence(node.steps, path.iteration(number), diverged)
            for voice in (*node.loop.parties, None):
                place = path.iteration(number).step(voice) if voice else path.iteration(number)
                diverged = self._calls_at(place.step("judge"), self._calls_at(place, diverged))
        if loop.stop_reason in _CUT_SHORT:
            return self._pay_from(path.iteration(loop.iterations), diverged)
        if node.loop.cap > loop.iterations and loop.stop_reason in ("max_iterations", "finished"):
            return self._pay_from(path.iteration(loop.iterations + 1), diverged)
        return diverged

    def _tries(self, node: Node, iteration: Address, diverged: bool) -> bool:
        """One iteration of an `optimize`."""
        if diverged:
            return True
        rows = [
            row for place, some in self._results.items() if place.startswith(f"{iteration}/") for row in some
        ]
        is_whole = all(
            row.state != "failed" and self._new.reusable and self._new.reusable(row.address) for row in rows
        )
        if any(inner.index in self._edited for inner in node.descendants()):
            return self._pay_from(iteration, diverged)
        reused = (
            row
            for row in rows
            if row.state == "done" and self._new.reusable and self._new.reusable(row.address)
        )
        turns = (row.address for row in reused if row.address.path != iteration.step("judge"))
        self.prices += [self._turn_prices[address] for address in turns if address in self._turn_prices]
        return False if is_whole else self._pay_from(iteration, diverged)

    def _batch(self, node: Node, path: Address, diverged: bool) -> bool:
        loop, file = self._loops.get(path), self._new.submission.files.get(str(node.index))
        count = file[1] if file else loop.available if loop else 0
        is_outermost, self._in_batch = not self._in_batch, True
        count = min(count, self._new.submission.limit or count) if is_outermost else count
        ended, any_diverged = progress.iterations(self._tx, self._original, path), diverged
        for number in range(1, count + 1):
            so_far = any_diverged if node.loop.share_variables else diverged
            is_new = self.sequence(node.steps, path.iteration(number), so_far)
            if number not in ended:
                is_new = self._pay_from(path.iteration(number), is_new)
            any_diverged |= is_new
            if is_outermost:
                self.items_to_do += is_new
                self.items_reused += not is_new
        self._in_batch = not is_outermost
        return any_diverged

    def _calls_at(self, path: Address, diverged: bool) -> bool:
        states = ("done", "kept") if self._new.keeps_failures else ("done",)
        is_lost = False
        for row in () if diverged else self._results.get(path, ()):
            if row.state not in states or not (self._new.reusable and self._new.reusable(row.address)):
                is_lost = True
            elif row.address in self._turn_prices:
                self.prices.append(self._turn_prices[row.address])
        return self._pay_from(path, diverged) if is_lost else diverged

    def _pay_from(self, path: Address, diverged: bool) -> bool:
        if not diverged:
            self.paid_from.append(path)
        return True


def _gist(step: Step, around: tuple[Flow, ...]) -> str:
    """What decides a step's own requests, apart from the values that it reads."""
    models = [] if step.children() else [flow.model for flow in around]
    return f"{step.model_dump_json(exclude=_NOT_IN_A_REQUEST)}{models}"
