"""What a flow's shape means for providers' batches: which items may wait together, and how much work is left."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rondel_core.flow.model import (
    Flow,
    FlowStep,
    ForEachStep,
    IfStep,
    OptimizeStep,
    RepeatStep,
    SleepStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import Judged
from rondel_core.flow.queries import calls_a_model, functions_of, with_inner_steps
from rondel_core.limits import LANES_AFTER_A_BATCH

_ONLY_ASK = ("prompt", "judge", "talk", "repeat", "for_each", "parallel", "if", "set", "flow")
_GUESSED_ITEMS, _GUESSED_SAMPLES, _GUESSED_TOOL_ROUNDS = 20, 10, 4


def why_in_order(loop: Step) -> str | None:
    """Why the items of a `for_each`, or the cases of an `optimize`, must keep their order and their `concurrency`."""
    if isinstance(loop, ForEachStep) and (loop.for_each.share_variables or loop.for_each.plan):
        return "they share variables or files"
    if isinstance(loop, OptimizeStep) and not (loop.optimize.cases and loop.optimize.start):
        return "they are measured in a repository"
    for step in with_inner_steps(
        loop.optimize.measure if isinstance(loop, OptimizeStep) else loop.children()
    ):
        if step.kind not in _ONLY_ASK:
            return f"`{step.label}` is a step of the kind `{step.kind}`"
        if functions_of(step) or any(user.tools for user in step.tool_users()):
            return f"`{step.label}` uses a function or a tool"
    return None


def loops_with_small_batches(flow: Flow) -> Iterator[tuple[int, str]]:
    """The position of each loop whose items cannot all wait together, with a sentence that says so."""
    for index, step in enumerate(with_inner_steps(flow.steps)):
        has_items = isinstance(step, ForEachStep) or (isinstance(step, OptimizeStep) and step.optimize.cases)
        if has_items and (why := why_in_order(step)) and any(map(calls_a_model, with_inner_steps([step]))):
            yield (
                index,
                (
                    f"The items of `{step.label}` keep their order, as {why}. So with `economy`, a batch holds only "
                    f"{_concurrency(step)} of them. Let more run at once, or move that work to a loop of its own."
                ),
            )


@dataclass(frozen=True)
class Outlook:
    """The work from one turn to the end of the run. It errs on the long side: every loop runs to its cap."""

    seconds: float
    """How long it would take without batches."""
    crowd: int
    """How many turns like this one may wait together."""
    later_turns: int
    """How many more turns this turn's item will take."""


class Pace:
    def __init__(self, seconds_a_turn: float, items_of: Callable[[Step], int | None]) -> None:
        """`items_of` gives the number of a loop's items or cases, if that is known."""
        self._turn, self._items_of = seconds_a_turn, items_of

    def outlook(self, flow: Flow, line: Sequence[Step], numbers: Sequence[int]) -> Outlook:
        """`line` is the steps down to the turn's, and `numbers` the iteration that each loop among them is in."""
        seconds, crowd, later, reached = 0.0, 1, None, iter(numbers)
        loops = {
            id(step): next(reached, 1)
            for step in line
            if isinstance(step, ForEachStep | RepeatStep | OptimizeStep | TalkStep)
        }
        for depth in reversed(range(len(line))):
            step, siblings = line[depth], line[depth - 1].children() if depth else flow.steps
            if id(step) not in loops:
                seconds = seconds or self._of(step)
            elif isinstance(step, ForEachStep) and not why_in_order(step):
                later = round(seconds / self._turn) - 1 if later is None else later
                seconds, crowd = max(seconds, self._of(step)), crowd * self._items(step)
            else:
                seconds += self._of(step, done=loops[id(step)])
            after = siblings[next(place for place, each in enumerate(siblings) if each is step) + 1 :]
            seconds += sum(map(self._of, after))
        return Outlook(seconds, crowd, max(0, later or 0))

    def _of(self, step: Step, done: int | None = None) -> float:
        """The seconds that a step takes. `done` is the iteration that a loop is in, whose rest is counted apart."""
        body, judging = (
            sum(map(self._of, step.children())),
            self._turn
            * sum(len(each.judge.voters()) for each in step.conditions() if isinstance(each, Judged)),
        )
        match step:
            case SleepStep():
                return step.sleep
            case RepeatStep():
                return max(0, step.repeat.cap - (done or 0)) * (body + judging) + judging * bool(done)
            case TalkStep():
                return (
                    (step.talk.max_rounds + 1 - (done or 1)) * len(step.talk.parties) * (self._turn + judging)
                )
            case ForEachStep():
                left = self._items(step) - (0 if done is None or not why_in_order(step) else done - 1)
                return math.ceil(left / _lanes(step)) * body
            case OptimizeStep(optimize=loop):
                times = math.ceil(self._items(step) / _lanes(step)) if loop.cases else _GUESSED_SAMPLES
                a_try = body + (times - 1) * sum(map(self._of, loop.measure))
                return (max(0, loop.max_iterations - (done or 0)) + 3) * (a_try + judging)
            case IfStep() | FlowStep():
                return body
        uses_tools = any(user.tools for user in step.tool_users())
        return (
            body
            or judging
            or (0 if step.kind == "set" else self._turn * (_GUESSED_TOOL_ROUNDS if uses_tools else 1))
        )

    def _items(self, step: Step) -> int:
        count = self._items_of(step)
        return _GUESSED_ITEMS if count is None else max(1, count)


def _concurrency(loop: Step) -> int:
    return int(getattr(loop, loop.kind).concurrency)


def _lanes(loop: Step) -> int:
    return _concurrency(loop) if why_in_order(loop) else max(_concurrency(loop), LANES_AFTER_A_BATCH)
