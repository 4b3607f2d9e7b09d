"""What a turn's request will have in common with others, going by the flow's shape."""

from __future__ import annotations

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.protocols.request import Question
from rondel_activities.turns.cache_marks import SharedStart, Sharing
from rondel_core.flow.model import ForEachStep, PromptStep, RepeatStep, Step, TalkStep
from rondel_core.languages.templates import constant_start, render, root_reads
from rondel_core.messages.skeleton import LOOP_UNITS
from rondel_core.messages.submission import SESSION
from rondel_core.messages.tasks import TurnTask
from rondel_core.optimizing.paths import is_in
from rondel_core.planning.names import same_scope
from rondel_store.db.transaction import Transaction
from rondel_store.runs import progress

_IN_THE_PREFIX = {"model", "system", "tools", "schema_", "json_", "reasoning"}


@dataclass(frozen=True)
class _Loop:
    step: Step
    constant: frozenset[str]
    number: int
    cap: int


def sharing_of(
    tx: Transaction,
    task: TurnTask,
    run: StoredRun,
    question: Question,
    names: dict[str, Any],
    room: int | None,
) -> Sharing:
    """Work out which parts of this request other requests will share, so that cache marks can be placed.

    `room` is how many more messages fit before a `window` starts to drop some.
    """
    step, loops = run.step(task.node), _loops_around(tx, task, run)
    is_conversation = task.role == "step" and (
        isinstance(step, TalkStep) or bool(getattr(step, "thread", None))
    )
    repeated = [loop for loop in loops if loop.cap > 1]
    starts = [
        _shared_start(question, loop.constant, names, is_conversation or bool(getattr(step, "earlier", None)))
        for loop in repeated[:1] + repeated[1:][-1:]
    ]
    follows, is_followed = _neighbours(task, run, question, loops) if is_conversation else (False, False)
    if task.role == "step" and (options := run.tool_options(task.node, task.party)).tools:
        # Forbidding tools changes the prompt, so nothing would match.
        if task.rounds >= options.most_rounds:
            return Sharing(starts)
        follows = follows or task.rounds > 0
        is_followed = is_followed or task.rounds + 1 < options.most_rounds
    growth = len(step.talk.parties) if isinstance(step, TalkStep) else 2
    return Sharing(
        starts, follows and (room is None or room >= 0), is_followed and (room is None or room >= growth)
    )


def _loops_around(tx: Transaction, task: TurnTask, run: StoredRun) -> list[_Loop]:
    line = run.nesting[task.node]
    depths = [depth for depth, step in enumerate(line) if step.kind in LOOP_UNITS]
    loops = []
    for depth, (path, number) in zip(depths, task.path.loops(), strict=False):
        # The cap is unknown only while a parallel turn still carries the loop's note to the store. The loop
        # then has several iterations, so at least one more is assumed.
        cap = (
            task.notes.loops[path].cap if path in task.notes.loops else progress.loop_cap(tx, task.run, path)
        )
        loops.append(_Loop(line[depth], run.constant_in(depth, task.node), number, cap or number + 1))
        if line[depth].kind == "optimize" and is_in(
            "case", task.path
        ):  # All of a try's cases share its draft.
            loops.append(_Loop(line[depth], loops[-1].constant | {"draft"}, 1, 2))
    return loops


def _shared_start(
    question: Question, constant: frozenset[str], names: dict[str, Any], is_conversation: bool
) -> SharedStart:
    def length(template: str, text: str) -> int:
        start = constant_start(template, constant)
        return len(text if start == template else commonprefix([render(start, names), text]))  # noqa: RUF071

    system, prompt = question.templates
    shared = length(system, question.system)
    if is_conversation or prompt is None or not root_reads(system) <= constant:
        return SharedStart(shared)
    return SharedStart(shared, length(prompt, question.prompt or ""))


def _neighbours(task: TurnTask, run: StoredRun, question: Question, loops: list[_Loop]) -> tuple[bool, bool]:
    """Whether a request with the same model, system prompt and tools comes before this one in the
    conversation, and whether one comes after it.
    """
    step, reads = run.step(task.node), root_reads(question.templates[0])
    if not isinstance(step, PromptStep):
        talk = loops[-1]
        return (True, talk.number < talk.cap) if reads <= talk.constant else (False, False)
    voice = step.model_dump(include=_IN_THE_PREFIX | {"thread"})
    peers = [
        index
        for index, (*_, other) in enumerate(run.nesting)
        if getattr(other, "thread", None) == step.thread and other.model_dump(include=set(voice)) == voice
    ]
    before, after = peers[0] < task.node, peers[-1] > task.node
    for loop in reversed(loops):
        keeps_variables = isinstance(loop.step, RepeatStep) or (
            isinstance(loop.step, ForEachStep) and loop.step.for_each.share_variables
        )
        if not keeps_variables or any(
            inner.variable == step.thread for inner in same_scope(loop.step.children())
        ):
            return before, after
        if reads <= loop.constant:
            before, after = before or loop.number > 1, after or loop.number < loop.cap
    in_session = SESSION in run.submission.carried
    return before or in_session, after or in_session
