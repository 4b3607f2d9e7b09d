"""What all steps share: order, `when`, `timeout`, `retries`, `on_error`, their variable and their verdict.

A step's verdict takes in those of all the steps inside it, and a loop's own ending, with no help from the
code of its kind. A kind has to act only to leave something out, as `repeat` does with the iterations that it
does not keep.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from temporalio import workflow

from rondel_core.address import Address
from rondel_core.messages.endings import Failure
from rondel_core.messages.progress import StepState
from rondel_core.messages.refs import Ref
from rondel_core.messages.results import CheckResult, FunctionResult, TurnResult
from rondel_core.messages.skeleton import EVERYTHING, LOOP_UNITS, Node
from rondel_core.messages.tasks import Check, Deadline, FunctionTask
from rondel_core.messages.verdict import Miss, Verdict, combine
from rondel_core.optimizing.paths import is_in
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.files import go_back_to, note_files_before
from rondel_workflows.interpreter.interruptions import Failed, Halted, Suspended
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame

Result = TypeVar("Result")

_SELF_TIMED = ("prompt", "judge", "call", "shell", "coding_agent", "approval")
_LONGEST_PAUSE = 30


@dataclass
class InlineCheck:
    """A loop's check, which the last turn of its body evaluates, to spare an activity."""

    loop: Node
    verdict: CheckResult | None = None

    def check(self, place: Place, *subject_names: str, subject: Ref = None, first: int = 0) -> Check:
        reads = self.loop.loop.check_reads
        names = place.read(name for name in reads if name not in subject_names)
        own = [name for name in subject_names if name in reads]
        failed = [name for name in names if place.has_failed(name)]
        return Check(self.loop.index, names, subject, own, first, failed)


@dataclass(frozen=True)
class Visit:
    """One step being run."""

    walker: Walker
    node: Node
    frame: Frame
    place: Place
    inline: InlineCheck | None = None

    @property
    def effects(self) -> Effects:
        return self.walker.effects


class Walker:
    def __init__(self, effects: Effects, kinds: Mapping[str, Callable[[Visit], Awaitable[Ref]]]) -> None:
        self.effects = effects
        self._kinds = kinds

    async def sequence(
        self, nodes: list[Node], frame: Frame, place: Place, inline: InlineCheck | None = None
    ) -> Ref:
        """Run the steps in order, from where the frame left off. Gives the value of the last step that ran."""
        while frame.index < len(nodes):
            frame.child = frame.child or Frame()
            node = nodes[frame.index]
            is_last = frame.index == len(nodes) - 1 and not node.aside and not node.guarded
            if await self.step(node, frame.child, place, inline if is_last else None) and (
                not node.aside or node.kind == "if"
            ):
                frame.value = place.variables.last
            frame.child = None
            frame.index += 1
            self.effects.advanced = True
        return frame.value

    async def step(self, node: Node, frame: Frame, around: Place, inline: InlineCheck | None = None) -> bool:
        """Run a step and set its variable. False if it was skipped, or failed and left its variable alone."""
        if any(has_failed() for has_failed in around.abandoned):
            raise Suspended
        self.effects.checkpoint()
        place, failure = around.of(node).judged_apart(frame), None
        note_files_before(frame, place)
        try:
            if not frame.entered and not await self._enter(node, frame, place):
                return False
            value = await self.with_retries(node, frame, place, lambda: self._run(node, frame, place, inline))
            self._note(node, place, "completed", value)
            around.count(_verdict_of(node, frame, place))
        except Failed as failed:
            self._note(node, place, "cancelled" if failed.stop_reason == "budget" else "failed")
            if awaits_required_approval(node, frame):
                raise
            await self.go_on_after(node, place, failed)
            go_back_to(frame.files_before, place)
            around.count(verdict_of_failure(node, place.path))
            if node.on_error == "keep":
                place.variables.note_failed(node.variable, True)
                return False
            value, failure = None, failed.failure
        if node.variable:
            self.set(
                place, node.variable, value, has_failed=failure is not None or _builds_on_failure(node, place)
            )
        if not node.aside and (failure or value is not None):
            place.variables.passed_over = failure
        if not node.aside and value != place.variables.last:
            place.variables.before_last, place.variables.last = place.variables.last, value
        if frame.stop:
            raise Halted("rejected") if node.kind == "approval" else Halted("stopped", value)
        if node.kind != "approval":
            self.show(node, place, value)
        return True

    async def with_retries(
        self,
        node: Node,
        frame: Frame,
        place: Place,
        work: Callable[[], Awaitable[Result]],
        iteration: bool = False,
    ) -> Result:
        """Run `work`, and retry it after a failure as the step's `retries` allow.

        A retry goes on from the inner step that failed, so finished work is kept.
        """
        while True:
            try:
                return await work()
            except Failed as failed:
                failure = failed.failure
                frame.deadline = None
                if frame.tries >= (node.retries or 0) or not _may_retry(node, place, failure, iteration):
                    frame.tries = 0
                    raise Failed(
                        replace(failure, owner=None) if failure.owner == place.path else failure
                    ) from None
            frame.tries += 1
            await self.effects.forget_failures(place.path)
            await workflow.sleep(min(_LONGEST_PAUSE, 2.0 ** min(frame.tries, 10) / 4))

    async def go_on_after(self, node: Node, place: Place, failed: Failed) -> None:
        """Raises the failure again unless the step's `on_error` lets the flow go on."""
        if node.on_error == "fail" or failed.failure.owner is not None:
            raise failed
        await self.effects.keep_failures(place.path)

    async def ends_on_budget(self, place: Place, failed: Failed) -> None:
        """Raises the failure again unless it is this step's own budget running out."""
        if failed.stop_reason != "budget" or failed.failure.owner != place.path:
            raise failed
        await self.effects.keep_failures(place.path)

    def set(self, place: Place, name: str, value: Ref, *, has_failed: bool = False) -> None:
        if (loop_names := place.loop_holding(name)) is not None:
            loop_names[name] = value  # The change lasts until that loop's next iteration.
            return
        place.variables.names[name] = value
        place.variables.note_failed(name, has_failed)
        if place.public:
            self.effects.notes.variables[name] = value

    def set_all(self, place: Place, result: TurnResult | FunctionResult) -> None:
        for name, value in result.variables.items():
            self.set(place, name, value)

    def show(self, node: Node, place: Place, value: Ref) -> None:
        if place.shows(node) and value is not None:
            self.effects.notes.output = value

    def _note(self, node: Node, place: Place, status: StepState, value: Ref = None) -> None:
        # The steps of a probe are meant to fail, so they are not reported.
        if node.listed and not is_in("probe", place.path):
            number = place.iteration or 1
            name = node.label.replace("{iteration}", str(number)).replace(
                "{previous_iteration}", str(number - 1)
            )
            self.effects.notes.steps[place.path] = (name, status, value)

    async def _enter(self, node: Node, frame: Frame, place: Place) -> bool:
        wanted = node.when is None or bool(
            (await self.effects.evaluate(node, place, "when", node.when)).value
        )
        for name in node.introduces:
            is_stale = name != node.variable and name in place.variables.names and node.kind != "prompt"
            if (not wanted or is_stale) and place.loop_holding(name) is None:
                self.set(place, name, None)
            place.variables.loops.pop(name, None)
        self._note(node, place, "running" if wanted else "skipped")
        frame.entered = wanted
        return wanted

    async def _run(self, node: Node, frame: Frame, place: Place, inline: InlineCheck | None) -> Ref:
        # The kinds in `_SELF_TIMED` enforce their own timeout. For the rest, the activities inside enforce
        # the deadline, so that a call is closed and billed properly and nothing has to be cancelled.
        if node.timeout is not None and node.kind not in _SELF_TIMED:
            frame.deadline = (
                frame.deadline or await self.effects.clock(place.path, is_budget=False) + node.timeout
            )
            place = place.until(Deadline(frame.deadline, place.path, is_budget=False))
        if node.budgeted:
            place = replace(place, budgets=(*place.budgets, (node.index, place.path)))
        if node.seconds is not None:
            frame.budget_ends = (
                frame.budget_ends or await self.effects.clock(place.path, is_budget=True) + node.seconds
            )
            place = place.until(Deadline(frame.budget_ends, place.path, is_budget=True))
        while True:
            here = replace(place, attempt=f"try{frame.rejections + 1}") if frame.rejections else place
            value = await self._kinds[node.kind](Visit(self, node, frame, here, inline))
            if not node.guarded:
                return value
            last = frame.tries >= (node.retries or 0)
            fields = self.effects.step_fields(node, here, [EVERYTHING], "guard", {"previous_result": value})
            result = await self.effects.call(FunctionTask(**fields, role="guard", last=last), here, node)
            self.set_all(place, result)
            if result.verdict and result.verdict.passed:
                return value
            frame.tries += 1
            frame.rejections += 1


def _verdict_of(node: Node, frame: Frame, place: Place) -> Verdict:
    """The verdict of a step that has ended with a value."""
    if (loop := frame.loop) is None:
        return combine(frame.verdict, Verdict(checked=node.is_check))
    assert loop.stop_reason is not None
    verdict = combine(frame.verdict, loop.kept_verdict)
    verdict = verdict.with_ending(node.index, place.path, loop.stop_reason, has_check=node.is_check)
    score = None if node.kind == "for_each" else (node.index, loop.kept_score)
    mended = Verdict(mended=tuple(node.mends) if verdict.passed else ())
    return replace(combine(verdict, mended), last_score=score)


def verdict_of_failure(node: Node, path: Address) -> Verdict:
    """The verdict of a failed step that the flow goes on past. Every check and `for_each` in it counts as
    missed.
    """
    inside = [node, *node.descendants()]
    misses = (Miss(each.index, path, "failed") for each in inside if each.is_check or each.kind == "for_each")
    return Verdict(tuple(misses), checked=any(each.is_check for each in inside))


def awaits_required_approval(node: Node, frame: Frame | None) -> bool:
    """Whether a step that has failed holds a required approval that it has not got past. Nothing may skip that."""
    if frame is None or node.kind not in ("if", "flow"):
        return any(each.is_required for each in (node, *node.descendants()))
    steps = (node.otherwise if frame.branch is False else node.steps)[frame.index :]
    return any(awaits_required_approval(step, None if n else frame.child) for n, step in enumerate(steps))


def _builds_on_failure(node: Node, place: Place) -> bool:
    """Whether this is a `set` that reads a failed step's variable. Its own variable then counts as failed
    too.
    """
    return node.kind == "set" and not node.handles_null and any(map(place.has_failed, node.reads))


def _may_retry(node: Node, place: Place, failure: Failure, iteration: bool) -> bool:
    if failure.owner is not None:
        return failure.owner == place.path
    if node.kind in LOOP_UNITS and not iteration:  # A loop spends its `retries` on each iteration.
        return False
    return failure.retry == "yes" or (failure.retry == "outer" and failure.path != place.path)
