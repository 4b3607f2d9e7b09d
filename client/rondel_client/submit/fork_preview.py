"""What a fork would reuse and pay for, worked out from the answers that it would be offered.

Once a step has done new work, nothing after it in that branch is reused. Whether an edited step does new work is
known only when it runs, so the count of reused turns is a range.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from rondel_client.models import ForkPreview
from rondel_client.queries.lookup import require_run, submission_of
from rondel_client.submit.new_run import NewRun
from rondel_core.address import Address
from rondel_core.flow.model import Flow, Step
from rondel_core.flow.parts import Budget
from rondel_core.flow.queries import limits_tokens_or_time, walk
from rondel_core.messages.skeleton import Node
from rondel_core.messages.submission import Submission
from rondel_core.optimizing.paths import is_in
from rondel_core.text import counted
from rondel_core.units import from_picodollars
from rondel_store import Store, Transaction
from rondel_store.billing import batch_lines
from rondel_store.runs import exchanges, family, forks, progress, reuse, runs
from rondel_store.runs.forks import ResultRow
from rondel_store.runs.offers import Offer
from rondel_store.runs.runs import RunRow

_PLACES_LISTED = 20
_READS_THE_RUN = re.compile(r"\brun(?:\.id\b|\[)|\{\{\s*run\s*[|}]")
_CUT_SHORT = (None, "failed", "cancelled", "budget", "rejected")
_INNER_STEPS = {"steps": True, "max_iterations": True, "times": True, "budget": True, "concurrency": True}
_NOT_IN_A_REQUEST: Any = {
    "repeat": _INNER_STEPS,
    "optimize": {"propose", "measure", "confirm", "max_iterations", "budget"},
    "for_each": _INNER_STEPS,
    "flow": _INNER_STEPS,
    "talk": {"max_rounds"},
    **dict.fromkeys(("parallel", "then", "else_"), True),
}


def preview_fork(store: Store, new: NewRun) -> ForkPreview:
    with store.read() as tx:
        original = require_run(tx, new.original or "")
        offered = new.offers(tx)
        tally = _Tally(tx, new, submission_of(store, original), offered)
        diverged = tally.sequence(new.submission.plan.steps, Address(), diverged=False)
        from_reuse = reuse.count_untaken(tx, original.id) if new.submission.reuse else 0
        in_batches = batch_lines.untaken(tx, original.id, new.reusable) if new.reusable else []
        forked_before = [
            f"It has been forked before, as `{each.id}` ({(each.verdict or 'running').replace('_', ' ')}). "
            "A new fork does not reuse what that one paid for."
            for each in runs.forks_of(tx, original.id)[-1:]
        ]
        has_children = bool(family.descendants(tx, original.id))
    # A step whose result is reused does not run, so its code is given no replay.
    replays = [
        each for each in offered if each.rule == "replay" and each.model and each.address not in tally.reused
    ]
    # Where a step may or may not run again, so may its replays: they count only towards the most.
    sure = [] if tally.is_unsure else filter(exchanges.is_expected, replays)
    prices = tally.prices + [offer.usd for offer in sure]
    if original.stop_reason in _CUT_SHORT and not diverged:
        tally.paid_from.append("where the original stopped")
    most = len(prices)
    if tally.paid_from:
        most = (
            from_reuse
            + len(in_batches)
            + (sum(bool(offer.model) for offer in offered) if tally.is_unsure or replays else most)
        )
    preview = ForkPreview(
        forked_from=original.id,
        reused_turns=len(prices),
        most_reused_turns=most,
        reused_usd=None if None in prices else from_picodollars(sum(filter(None, prices))),
        items_reused=tally.items_reused,
        items_to_do=tally.items_to_do,
        paid_from=tally.paid_from[:_PLACES_LISTED],
        budget=new.submission.budget,
        warnings=[*new.warnings, *_what_stays_as_it_was(original, new), *forked_before],
        explanation="",
    )
    return preview.model_copy(
        update={
            "explanation": _explain(
                preview, tally, new, has_own_code=bool(replays), has_children=has_children
            )
        }
    )


def _what_stays_as_it_was(original: RunRow, new: NewRun) -> Iterator[str]:
    if new.flow.repo:
        yield (
            "It goes on from the files that the original began with, its plan among them. If you have changed the "
            "repository or reworded a task since, start a new run instead."
        )
    if original.stop_reason == "budget" and limits_tokens_or_time(new.flow):
        yield (
            "A limit on tokens or time is in the flow. "
            f"To raise one, edit that, and run `rondel fork {original.id} --flow FILE`."
        )


def _explain(
    preview: ForkPreview, tally: _Tally, new: NewRun, *, has_own_code: bool, has_children: bool
) -> str:
    at_least = "at least " if tally.is_unsure or preview.most_reused_turns > preview.reused_turns else ""
    worth = f" that cost ${preview.reused_usd:f}" if preview.reused_usd else ""
    at_most = (
        f", and at most {preview.most_reused_turns:,}"
        if preview.most_reused_turns > preview.reused_turns
        else ""
    )
    sentences = [f"The fork would reuse {at_least}{counted(preview.reused_turns, 'turn')}{worth}{at_most}."]
    if has_own_code:
        sentences.append("That holds if your code makes the same requests as before.")
    if has_children and preview.paid_from:
        sentences.append("The turns of the runs that its steps start are not counted here.")
    if preview.items_reused or preview.items_to_do:
        sentences.append(
            f"It would keep {counted(preview.items_reused, 'item')} whole, and work on {preview.items_to_do:,}."
        )
    if not preview.paid_from:
        end = "sooner than the original did" if tally.ends_a_loop_sooner else "as the original did"
        return " ".join([*sentences, f"It would pay for nothing, and end {end}."])
    places = ", ".join(preview.paid_from[:3]) + (" and more" if len(preview.paid_from) > 3 else "")
    verb = "may" if tally.is_unsure else "would"
    return " ".join([*sentences, f"It {verb} pay for the calls from {places} on, {_budgets_in_words(new)}."])


def _budgets_in_words(new: NewRun) -> str:
    budgets = {"its own budget": new.submission.budget or {}}
    for index, (step, _) in enumerate(walk(new.flow)):
        written = (step.own_budget() or Budget()).model_dump(exclude_none=True)
        budgets[f"the budget of `{step.id}`"] = written | new.submission.loop_budgets.get(str(index), {})
    named = [
        f"{owner} ({', '.join(f'{name}: {Decimal(str(limit)).normalize():f}' for name, limit in limits.items())})"
        for owner, limits in budgets.items()
        if limits
    ]
    return f"within {' and '.join(named)}" if named else "with no budget"


def _steps_that_may_differ(new: NewRun, before: Submission) -> set[int]:
    """The indexes of the steps that were edited, whose files changed, or that read the run's id."""
    now = new.submission
    old, gists = (
        [_gist(*place) for place in walk(flow)] for flow in (Flow.model_validate(before.flow), new.flow)
    )
    changed = {n for n, gist in enumerate(gists) if gist not in old or _READS_THE_RUN.search(gist)}
    # A step that was removed or moved can change any request, even an earlier step's in a loop's next iteration.
    in_old_order = [gist for gist in old if gist in gists] == [gist for gist in gists if gist in old]
    if not in_old_order or sum(gist not in gists for gist in old) > sum(gist not in old for gist in gists):
        changed.add(0)
    changed |= {
        int(n.partition(".")[0]) for n, items in now.files.items() if items not in before.files.values()
    }
    changed |= {
        int(place.partition(".")[0])
        for place, key in now.attached.items()
        if key not in before.attached.values()
    }
    changed |= {
        int(n) for n, key in now.attached_by_item.items() if key not in before.attached_by_item.values()
    }
    return changed | ({0} if now.inputs != before.inputs else set())


class _Tally:
    """Walks the fork's flow over the original's records, and counts what would be reused or paid for.

    `diverged` means that the current branch has done new work. The walking methods take its value before a
    step, and return its value after the step.
    """

    def __init__(self, tx: Transaction, new: NewRun, before: Submission, offered: list[Offer]) -> None:
        self._tx, self._new, self._original = tx, new, new.original or ""
        self._offers = {offer.address: offer for offer in offered if offer.rule == "fork"}
        self._results: dict[str, list[ResultRow]] = defaultdict(list)
        for row in forks.recorded(tx, self._original):
            self._results[row.address.path].append(row)
        self._loops = {row.path: row for row in progress.latest_loops(tx, self._original)}
        self._edited = _steps_that_may_differ(new, before)
        self._in_batch = False
        self.is_unsure = bool(self._edited)
        self.ends_a_loop_sooner = False
        self.prices: list[int | None] = []
        self.reused: set[Address] = set()
        self.paid_from: list[str] = []
        self.items_reused = self.items_to_do = 0

    def sequence(self, nodes: list[Node], around: Address, diverged: bool) -> bool:
        for node in nodes:
            diverged = self._step(node, around.step(node.id), diverged)
        return diverged

    def _step(self, node: Node, path: Address, diverged: bool) -> bool:
        if node.index in self._edited:
            diverged = self._pay_from(path, diverged)
        elif diverged and not self.paid_from and node.kind != "set":
            # An earlier loop ends sooner in the fork, so this step may get different values.
            self.paid_from.append(path)
        if node.kind == "for_each":
            diverged = self._batch(node, path, diverged)
        elif node.kind in ("repeat", "optimize", "talk"):
            diverged = self._loop(node, path, diverged)
            diverged = self._last_comparison(path, diverged) if node.loop.optimize else diverged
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
        if node.loop.cap < loop.iterations:
            self.ends_a_loop_sooner = self.is_unsure = True
            return True
        if loop.stop_reason in _CUT_SHORT:
            return self._pay_from(path.iteration(loop.iterations), diverged)
        if node.loop.cap > loop.iterations and loop.stop_reason in ("max_iterations", "finished"):
            return self._pay_from(path.iteration(loop.iterations + 1), diverged)
        return diverged

    def _tries(self, node: Node, iteration: Address, diverged: bool) -> bool:
        """Tally the tries of one iteration of an `optimize`."""
        if diverged:
            return True
        rows = [
            row
            for place, some in self._results.items()
            if place.startswith(f"{iteration}/") and not is_in("last", place)
            for row in some
        ]
        if any(inner.index in self._edited for inner in node.descendants()):
            return self._pay_from(iteration, diverged)
        self._count_turns(row for row in rows if row.address.path != iteration.step("judge"))
        return self._pay_from(iteration, diverged) if any(map(self._is_done_again, rows)) else False

    def _last_comparison(self, loop: Address, diverged: bool) -> bool:
        rows = [
            row
            for place, some in self._results.items()
            if place.startswith(f"{loop}[") and is_in("last", place)
            for row in some
        ]
        if diverged:  # What is reused of it depends on which try will be the best.
            self.is_unsure |= bool(rows)
            return True
        self._count_turns(rows)
        return self._pay_from(loop, diverged) if any(map(self._is_done_again, rows)) else False

    def _batch(self, node: Node, path: Address, diverged: bool) -> bool:
        loop, file = self._loops.get(path), self._new.submission.files.get(str(node.index))
        count = file[1] if file else loop.available if loop else 0
        is_outermost, self._in_batch = not self._in_batch, True
        count = min(count, self._new.submission.limit or count) if is_outermost else count
        ended, any_diverged = progress.iterations(self._tx, self._original, path), diverged
        for number in range(1, count + 1):
            so_far = any_diverged if node.loop.share_variables or node.loop.changes_files else diverged
            is_new = self.sequence(node.steps, path.iteration(number), so_far)
            if number not in ended:
                is_new = self._pay_from(path.iteration(number), is_new)
            any_diverged |= is_new
            if is_outermost:
                self.items_to_do += is_new
                self.items_reused += not is_new
        self._in_batch = not is_outermost
        # An item that is done again and leaves no commit changes nothing for those after it.
        self.is_unsure |= node.loop.changes_files and any_diverged
        return any_diverged

    def _calls_at(self, path: Address, diverged: bool) -> bool:
        rows = [] if diverged else self._results.get(path, [])
        self._count_turns(rows)
        return self._pay_from(path, diverged) if any(map(self._is_done_again, rows)) else diverged

    def _count_turns(self, rows: Iterable[ResultRow]) -> None:
        offers = [self._offers[row.address] for row in rows if row.address in self._offers]
        self.reused |= {offer.address for offer in offers}
        self.prices += [offer.usd for offer in offers if offer.model]

    def _is_done_again(self, row: ResultRow) -> bool:
        return row.address not in self._offers

    def _pay_from(self, path: Address, diverged: bool) -> bool:
        if not diverged:
            self.paid_from.append(path)
        return True


def _gist(step: Step, around: tuple[Flow, ...]) -> str:
    """A text for comparing steps: all that decides a step's own requests, except the values that it reads."""
    models = [] if step.children() else [flow.model for flow in around]
    return f"{step.model_dump_json(exclude=_NOT_IN_A_REQUEST)}{models}"
