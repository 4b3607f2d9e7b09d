"""The most calls that a flow can make, not counting retries and repairs."""

from __future__ import annotations

from collections.abc import Iterable

from rondel_core.errors import StepError
from rondel_core.flow.model import (
    CodingAgentStep,
    Flow,
    ForEachStep,
    IfStep,
    JudgeStep,
    OptimizeStep,
    PromptStep,
    RepeatStep,
    ShellStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import Judged, ToolOptions
from rondel_core.languages.expressions import evaluate, expression_reads
from rondel_core.optimizing.keeping import MOST_LAST_PAIRS, MOST_PAIRS, SAMPLES_TO_SEE_NOISE
from rondel_core.planning.optimize import usual_samples


def max_calls(flow: Flow, item_counts: dict[int, int] | None = None) -> int | None:
    """The most model calls that the flow can make, or None if a list of unknown length or a metered command decides.

    `item_counts` gives the known lengths of lists of items and of cases, by `id(step)`.
    """
    return _of_steps(flow.steps, item_counts or {})


def most_calls_of(step: Step) -> int | None:
    return _of_step(step, {})


def _of_steps(steps: Iterable[Step], item_counts: dict[int, int]) -> int | None:
    counts = [_of_step(step, item_counts) for step in steps]
    return None if None in counts else sum(filter(None, counts))


def _of_step(step: Step, item_counts: dict[int, int]) -> int | None:
    judges = sum(len(each.judge.voters()) for each in step.conditions() if isinstance(each, Judged))
    match step:
        case ShellStep(metered=True) | CodingAgentStep():
            return None
        case PromptStep():
            return _of_turn(step)
        case TalkStep():
            turns = [_of_turn(party) + judges for party in step.talk.parties]
            return step.talk.max_rounds * (max(turns) * len(turns) if step.talk.select else sum(turns))
        case RepeatStep():
            body = _of_steps(step.children(), item_counts)
            return _times(step.repeat.cap, None if body is None else body + judges)
        case OptimizeStep():
            return _of_optimize(step, judges, item_counts)
        case JudgeStep():
            return judges
        case ForEachStep():
            count = item_counts.get(id(step), _literal_length(step.for_each.over))
            return _times(count, _of_steps(step.children(), item_counts))
        case IfStep():
            then, otherwise = _of_steps(step.then, item_counts), _of_steps(step.else_, item_counts)
            return None if then is None or otherwise is None else max(then, otherwise)
    return _of_steps(step.children(), item_counts)


def _of_optimize(step: OptimizeStep, judges: int, item_counts: dict[int, int]) -> int | None:
    loop = step.optimize
    proposing, measuring, confirming = (
        _of_steps(steps, item_counts) for steps in (loop.propose, loop.measure, loop.confirm)
    )
    if loop.cases:
        measuring = _times(item_counts.get(id(step)), measuring)
    if proposing is None or measuring is None or confirming is None:
        return None
    # How often `measure` can run for the start, for one try, and for the last comparison.
    if loop.cases:
        start, a_try, last = 1, 2, 2
    elif samples := loop.samples or usual_samples(loop):
        start, a_try, last = (1, 1, 0) if samples == 1 else (samples, 2 * samples, 2 * samples)
    else:
        start, a_try, last = SAMPLES_TO_SEE_NOISE, 2 * MOST_PAIRS, 2 * MOST_LAST_PAIRS
    a_try += loop.probe and loop.start is None
    an_iteration = loop.candidates * (proposing + a_try * measuring + confirming) + judges
    return (start + last) * measuring + judges + loop.max_iterations * an_iteration


def _of_turn(voice: ToolOptions) -> int:
    return 1 + (voice.most_rounds if voice.tools else 0)


def _times(count: int | None, each: int | None) -> int | None:
    if count == 0 or each == 0:
        return 0
    return None if count is None or each is None else count * each


def _literal_length(over: str | None) -> int | None:
    if over is None or expression_reads(over):
        return None
    try:
        items = evaluate(over, {})
    except StepError:
        return None
    return len(items) if isinstance(items, list) else None
