"""Compiling an agent and its loops to the steps of a native flow.

A loop is a `repeat` over one `prompt` that keeps a conversation. Between iterations a function step runs the
user's callbacks and writes the next input. Several loops are nested, with the first outermost.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from rondel._python.adapters import call_with_known, listed, settled, verdict_of
from rondel._python.agent_inputs import text_of
from rondel._python.agent_settings import AgentSettings
from rondel._python.builder import Builder, Data
from rondel._python.chat_client import as_client
from rondel._python.iterations import last_iterations
from rondel._python.loops import (
    AgentLoopMiddleware,
    AIJudgeLoopEvaluator,
    CompletionMarkerLoopEvaluator,
    DelegateLoopEvaluator,
    LoopContext,
    bullets,
)
from rondel._python.responses import AgentResponse, Message, messages_of, replies_in, usage_of
from rondel._python.sessions import STATE, given_to_runs, session_of
from rondel_client.queries.operations import Queries
from rondel_client.submit import user_code
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError
from rondel_core.functions import HIDDEN_PREFIX, Function, Invocation, Returned
from rondel_core.languages.templates import literal
from rondel_core.messages.conversation import Entry
from rondel_core.messages.submission import SESSION
from rondel_core.messages.tasks import FEEDBACK
from rondel_core.replies.markers import doubt_about, has_marker
from rondel_core.text import as_text

THREAD, REPLY = "__thread", "__reply"
EARLIER, FIRST_STATE = "__earlier", "__first_state"
"""The variables for the messages given before the request, and for the session's state at the run's start."""
_CRITERIA = "{{criteria}}"
_BEFORE, _NEXT = "__before", "__next"
_NO_CAP = 1_000_000_000
_NUDGE = "Continue working on the task. If it is complete, say so."
_GLUE = {"aside": True, "listed": False, "save_as": False}


@dataclass(frozen=True)
class _Level:
    """One of an agent's loops. Depth 0 is the outermost."""

    agent: AgentSettings
    depth: int

    @property
    def loop(self) -> AgentLoopMiddleware:
        return self.agent.middleware[self.depth]

    def own(self, name: str) -> str:
        """The name of this loop's copy of a variable or a function."""
        return f"{HIDDEN_PREFIX}loop{self.depth}_{name.lstrip('_')}" if self.depth else name


def compile_agent(agent: AgentSettings) -> CompiledFlow:
    builder = Builder()
    step_id = builder.unique(agent.name)
    ask = {"id": step_id, "name": agent.name, "save_as": REPLY, "thread": THREAD, "window": agent.window}
    added = [each.additional_instructions for each in agent.middleware]
    more = "\n\n".join(filter(None, added))
    ask["window_tokens"] = None if agent.compact else agent._window_tokens
    ask |= builder.prompt(agent._adjusted({"instructions": more}), step_id, f"{{{{ {_NEXT} or input }}}}")
    steps = [
        _setting(builder, "begin", _BEFORE, THREAD),
        *_looped(builder, agent, 0, ask),
        _calling(builder, "keep_session", _keep_session) | {"when": SESSION},
    ]
    variables = {SESSION: None, THREAD: None, _NEXT: None}
    return builder.finish(
        {
            "name": agent.name,
            "open_scope": True,
            "budget": agent.budget,
            "max_wait": agent.max_wait,
            "steps": steps,
        },
        variables,
        user_code.name_in_module(agent, agent._module),
    )


def _looped(builder: Builder, agent: AgentSettings, depth: int, ask: Data) -> list[Data]:
    """Return steps that wrap the prompt step `ask` in the agent's loops, from loop number `depth` inwards."""
    if depth == len(agent.middleware):
        return [ask]
    level = _Level(agent, depth)
    loop = level.loop
    # An inner loop starts anew in each iteration of the outer loop. It begins with an empty progress log, and
    # with the conversation, state and input that the outer loop has at that point.
    starts = (
        {_BEFORE: THREAD, FIRST_STATE: STATE, "input": f"{_NEXT} || input", "progress": "[]"} if depth else {}
    )
    steps = [_setting(builder, "begin", level.own(name), value) for name, value in starts.items()]
    body = [
        _calling(builder, level.own("next_input"), partial(_write_next_input, level))
        | {"when": "iteration > 1"}
    ]
    if loop.fresh_context:
        body.append(_setting(builder, "forget", THREAD, level.own(_BEFORE)))
    evaluators = [loop.should_continue] if callable(loop.should_continue) else loop.should_continue
    repeat = {
        "steps": [*body, *_looped(builder, agent, depth + 1, ask)],
        "until": [_condition(builder, level, each, number) for number, each in enumerate(evaluators)],
        "max_iterations": _NO_CAP if loop.max_iterations is None else loop.max_iterations,
        "count_as": level.own("iterations"),
    }
    steps.append({"id": builder.unique("loop"), "repeat": repeat, "save_as": False})
    if loop.record_feedback:
        steps.append(_calling(builder, level.own("record_last"), partial(_record_last, level)))
    return steps


def _setting(builder: Builder, name: str, variable: str, expression: str) -> Data:
    return {"id": builder.unique(name), "set": expression, **_GLUE, "save_as": variable}


def _calling(builder: Builder, name: str, call: Callable[[Invocation], Returned]) -> Data:
    function = builder.register(f":{name}", _keeping_state(call))
    return {"id": builder.unique(name), "call": function, "context": True, **_GLUE}


def _condition(builder: Builder, level: _Level, evaluator: Any, number: int) -> Data:
    if isinstance(evaluator, AIJudgeLoopEvaluator):
        return {"judge": _judge(evaluator)}
    if not (
        callable(evaluator) or isinstance(evaluator, DelegateLoopEvaluator | CompletionMarkerLoopEvaluator)
    ):
        raise InputError(f"{evaluator!r} is not a loop evaluator or a function.")

    def call(invocation: Invocation) -> Returned:
        # A plain `should_continue` function is passed no feedback, because it is the function that produces
        # this iteration's feedback.
        earlier = None if callable(evaluator) else invocation.names.get(FEEDBACK)
        context = _context(level, invocation, invocation.names["iteration"], earlier)
        if isinstance(evaluator, CompletionMarkerLoopEvaluator):
            nudge = f"Continue working on the task. When it is complete, end your reply with the line: {evaluator.marker}"
            reply = context.last_result.messages[-1].text
            doubt = doubt_about(reply, evaluator.marker)
            return Returned(passed=has_marker(reply, evaluator.marker), feedback=nudge, marker_doubt=doubt)
        again, feedback = verdict_of(_call_back(getattr(evaluator, "evaluate", evaluator), context))
        # No feedback becomes "", because for None the loop would use the reply itself as the feedback.
        invocation.variables[level.own("__feedback")] = feedback = "" if feedback is None else str(feedback)
        return Returned(passed=not again, feedback=feedback)

    return {
        "call": builder.register(f":{level.own('evaluator')}{number}", _keeping_state(call)),
        "context": True,
    }


def _judge(evaluator: AIJudgeLoopEvaluator) -> Data:
    criteria, instructions = listed(evaluator.criteria), evaluator.instructions or ""
    if _CRITERIA in instructions:
        filled = f"\n\nThe criteria, all of which must be met:{bullets(criteria)}" if criteria else ""
        criteria, instructions = [], instructions.replace(_CRITERIA, filled)
    with_earlier = (
        f"({EARLIER} ?? []).map(each => each.role + ': ' + each.text).concat([input]).join('\\n\\n')"
    )
    return as_client(evaluator.client)._settings() | {
        "request": with_earlier,
        "criteria": [literal(each) for each in criteria],
        "instructions": literal(instructions) or None,
    }


def _keeping_state(call: Callable[[Invocation], Returned]) -> Function:
    def keeping(invocation: Invocation) -> Returned:
        session = given_to_runs.get(invocation.run_id)
        invocation.variables.setdefault(STATE, {})
        returned = call(invocation)
        if session is not None:
            invocation.variables[STATE] = session.state
        return returned

    return Function(keeping)


def _call_back(callback: Callable[..., Any], context: LoopContext) -> Any:
    """Call a user's loop callback, passing the fields of `context` that it takes as keywords.

    If the callback's first parameter is positional and not named after a field, it gets the whole context.
    """
    first = next(iter(inspect.signature(callback).parameters.values()), None)
    if (
        first
        and first.name not in vars(context)
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    ):
        return settled(callback(context))
    return call_with_known(callback, **vars(context))


def _context(level: _Level, invocation: Invocation, iteration: int, feedback: Any) -> LoopContext:
    agent, names = level.agent, invocation.names
    entries: list[Entry] = names[THREAD]
    asked = max(n for n, entry in enumerate(entries) if entry.role == "user")
    answer = messages_of(entries[asked + 1 :])
    value = names[REPLY] if agent.output_type else None
    usage = usage_of(*_tokens_of_last_reply(agent, invocation, iteration))
    result = AgentResponse(replies_in(answer), answer, value, run_id=invocation.run_id, usage_details=usage)
    return LoopContext(
        iteration,
        result,
        messages_of([entries[asked]]),
        [
            *(Message(**each) for each in names.get(EARLIER) or ()),
            Message("user", as_text(names[level.own("input")])),
        ],
        session_of(invocation) if names[SESSION] or agent.has_harness or agent.context_providers else None,
        cast(Any, agent),
        list(invocation.variables.get(level.own("progress")) or []),
        feedback or None,
    )


def _tokens_of_last_reply(agent: AgentSettings, invocation: Invocation, iteration: int) -> tuple[int, int]:
    queries, depths = Queries(invocation.store), range(len(agent.middleware))
    if len(depths) == 1:
        return queries.step_tokens(invocation.run_id, iteration)
    # With nested loops, iteration numbers repeat. So the tokens are counted from the first turn of the latest
    # iteration, and not by the iteration's number.
    turns = last_iterations([turn for turn, _ in queries.exchanges(invocation.run_id, 0)], depths)
    return queries.step_tokens(invocation.run_id, None, turns[0].n - 1)


def _record_progress(level: _Level, context: LoopContext, invocation: Invocation) -> Any:
    loop = level.loop
    if loop.record_feedback:
        entry = _call_back(loop.record_feedback, context)
    else:
        entry = context.feedback if loop._logs_feedback else context.last_result.text
    if entry:
        context.progress = invocation.variables[level.own("progress")] = [*context.progress, str(entry)]
    return entry


def _record_last(level: _Level, invocation: Invocation) -> Returned:
    names = invocation.names
    context = _context(level, invocation, names[level.own("iterations")], names.get(level.own("__feedback")))
    _record_progress(level, context, invocation)
    return Returned()


def _write_next_input(level: _Level, invocation: Invocation) -> Returned:
    loop = level.loop
    context = _context(level, invocation, invocation.names["iteration"] - 1, invocation.names.get(FEEDBACK))
    entry = _record_progress(level, context, invocation)
    request, nudge = context.original_messages[-1].text, context.feedback or _NUDGE
    if loop.fresh_context and context.session:
        context.session._take_state(copy.deepcopy(invocation.names.get(level.own(FIRST_STATE))))
    if loop.next_message:
        chosen = _call_back(loop.next_message, context)
        nudge = text_of(chosen) if chosen else _NUDGE if loop.fresh_context else text_of(context.messages)
    # A fresh context needs the whole progress log. If the conversation is kept, the model has seen the older
    # entries and its own replies, so only a new entry from `record_feedback` is sent.
    log = context.progress if loop.fresh_context else [entry] if entry and loop.record_feedback else []
    parts = [request] if loop.fresh_context else []
    if loop.inject_progress and log:
        parts.append(("Feedback so far:" if loop._logs_feedback else "Progress so far:") + bullets(log))
    already_logged = loop.fresh_context and loop._logs_feedback and nudge == entry
    invocation.variables[_NEXT] = "\n\n".join([*parts, _NUDGE if already_logged else nudge])
    return Returned()


def _keep_session(invocation: Invocation) -> Returned:
    before = invocation.names[_BEFORE] or []
    kept_already = len(before) - (1 if before and before[-1].is_files_alone else 0)
    kept_already -= len(invocation.names.get(EARLIER) or ())
    session = session_of(invocation)
    session._add_entries(invocation.run_id, invocation.names[THREAD][kept_already:])
    session._save_state()
    return Returned()
