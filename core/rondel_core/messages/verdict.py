"""Whether work passed its checks. One type says so for a step, a loop, an item and a run.

Work passes only if none of its checks was left unmet. The verdict of a whole is `combine` of the verdicts of
its parts, and the order of the parts does not matter. A loop leaves out the iterations and tries that it did
not keep. Everything that reports a result reads the `Standing` that a verdict gives.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from rondel_core.address import Address
from rondel_core.messages.endings import SHORTFALLS, StopReason

Standing = Literal["passed", "done", "not_passed", "failed", "cancelled"]
"""A verdict in one word. `done` means that nothing went wrong, but that no check vouches for the result."""


@dataclass(frozen=True)
class Miss:
    """A loop that did not reach its goal, such as one that hit its cap before `until` held."""

    node: int
    """The loop's position in the flow. A loop comes before the loops inside it."""
    path: Address
    reason: StopReason
    is_in_part: bool = False
    """Whether the miss is in only one item of a list. The loop that made the list still ran all its items."""


@dataclass(frozen=True)
class Verdict:
    misses: tuple[Miss, ...] = ()
    """The first miss of each loop, in the order of the flow."""
    checked: bool = False
    """Whether the work had any check, passed or not."""
    mended: tuple[int, ...] = ()
    """The positions of the loops whose misses are forgiven, because a later loop that `mends` them passed."""
    last_ending: tuple[int, StopReason] | None = None
    """The position and the stop reason of the last loop."""
    last_score: tuple[int, float | None] | None = None
    """The position of the last loop that keeps one of its iterations, and the score of what it kept."""

    @property
    def passed(self) -> bool:
        return self.checked and not self.misses

    @property
    def fell_short(self) -> Address | None:
        """The address of the first loop or item that missed its goal, or None if there is no miss."""
        return self.misses[0].path if self.misses else None

    @property
    def score(self) -> float | None:
        return self.last_score[1] if self.last_score else None

    @property
    def stop_reason_of_item(self) -> StopReason:
        return self.misses[0].reason if self.misses else self._ending_with_no_miss

    def stop_reason_of_run(self, *, was_stopped: bool = False) -> StopReason:
        """The stop reason of a run with this verdict.

        Misses in single items, and failures that the run went on past, do not become its stop reason. A run
        with only such misses has `finished`, unless a step stopped it.
        """
        for miss in self.misses:
            if not miss.is_in_part and miss.reason != "failed":
                return miss.reason
        if was_stopped:
            return "stopped"
        return "finished" if self.misses else self._ending_with_no_miss

    @property
    def _ending_with_no_miss(self) -> StopReason:
        return self.last_ending[1] if self.last_ending else "finished"

    def as_part_of_list(self) -> Verdict:
        """This verdict of an item, in the form in which it counts towards the verdict of its loop.

        Its misses are marked as partial. `mended` is dropped, so that it cannot forgive another item's
        misses.
        """
        return Verdict(tuple(replace(miss, is_in_part=True) for miss in self.misses), self.checked)

    def with_ending(self, node: int, path: Address, reason: StopReason, *, has_check: bool) -> Verdict:
        """The verdict of a loop that ended for `reason`, where `self` is the verdict of the work that it
        kept.
        """
        own = (Miss(node, path, reason),) if reason in SHORTFALLS else ()
        return replace(combine(self, Verdict(own, has_check)), last_ending=(node, reason))


def combine(*parts: Verdict) -> Verdict:
    mended = {node for part in parts for node in part.mended}
    first_of_each: dict[int, Miss] = {}
    for miss in sorted((miss for part in parts for miss in part.misses), key=_place_in_run):
        if miss.node not in mended:
            first_of_each.setdefault(miss.node, miss)
    endings = [part.last_ending for part in parts if part.last_ending]
    scores = [part.last_score for part in parts if part.last_score]
    return Verdict(
        misses=tuple(first_of_each.values()),
        checked=any(part.checked for part in parts),
        mended=tuple(sorted(mended)),
        last_ending=max(endings, default=None),
        last_score=max(scores, key=lambda score: score[0], default=None),
    )


def _place_in_run(miss: Miss) -> tuple[int, list[int]]:
    return miss.node, [number for _, number in miss.path.loops()]


def standing_of(stop_reason: StopReason, verdict: Verdict) -> Standing:
    """The standing of a run or an item that ended with this stop reason and this verdict."""
    if stop_reason in ("failed", "cancelled"):
        return stop_reason
    if verdict.misses or stop_reason in SHORTFALLS:
        return "not_passed"
    # A run that a step stopped early is only `done`, because some of its checks may never have run.
    return "passed" if verdict.checked and stop_reason != "stopped" else "done"
