"""Compiling an `AgentFlow` and its patterns to the steps of a native flow."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rondel._python import handlers
from rondel._python.adapters import listed, name_of
from rondel._python.agents import Agent
from rondel._python.builder import UNSEEN, Data, repo_of
from rondel._python.patterns import (
    Discussion,
    FlowSettings,
    Handler,
    If,
    Loop,
    OptimizePattern,
    Parallel,
    Repeat,
    Route,
    Task,
    WorkflowHooksConfig,
)
from rondel._python.placeholders import PLACEHOLDER, expression_for
from rondel._python.task_compiler import TaskCompiler
from rondel._python.text_conditions import as_expression, route_choice
from rondel_client.submit import user_code
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError
from rondel_core.functions import HIDDEN_PREFIX
from rondel_core.languages.templates import literal
from rondel_core.messages.skeleton import LOOP_UNITS

_WORDS_OF_A_NAME = re.compile(r"(?!.* (?:and|or) )\w+(?:[ -]\w+)*")
_JOINED = r"parallel_outputs.filter(x => x != null).map(x => typeof x == 'string' ? x : JSON.stringify(x)).join('\n---\n')"


def compile_flow(flow: FlowSettings, llm: str | None = None) -> CompiledFlow:
    compiler, model = _Compiler(flow), llm or flow.llm
    native = {
        "name": flow.name,
        "description": flow.description or None,
        "open_scope": True,
        "model": model and literal(model),
        "budget": flow.budget,
        "max_wait": flow.max_wait,
        "economy": flow.economy,
        "repo": repo_of(flow.repo),
        "steps": compiler.body(flow),
    }
    name = user_code.name_in_module(flow, flow._module)
    return compiler.finish(native, compiler.variables, name)


def _list_named(over: str) -> str:
    """Return an expression for the list that a loop's `over` names.

    `over` is a variable's name, with or without braces, or else an expression.
    """
    if _WORDS_OF_A_NAME.fullmatch(over):
        return expression_for(over)
    return PLACEHOLDER.sub(lambda found: expression_for(found[1]), over)


class _Compiler(TaskCompiler):
    def __init__(self, flow: FlowSettings) -> None:
        super().__init__(flow)
        self._has_repo = flow.repo is not None
        self._loop_ids: dict[int, str] = {}
        """The step id of each loop that has been compiled, by the `id()` of its pattern object."""

    def body(self, flow: FlowSettings) -> list[Data]:
        steps = [step for each in flow.steps for step in self._step(each, flow.hooks)]
        return (steps or [self.pass_on()]) + self._closing_steps()

    def steps(self, given: Any) -> list[Data]:
        return [step for each in listed(given) for step in self._step(each)]

    def _step(self, given: Any, hooks: WorkflowHooksConfig | None = None) -> list[Data]:
        match given:
            case list() | tuple():
                return self.steps(given)
            case FlowSettings():
                self.variables = dict(given.variables) | self.variables
                return self.steps(given.steps)
            case Repeat():
                return self._link_mended_loops(given, self._repeat(given))
            case OptimizePattern():
                return self._link_mended_loops(given, self._optimize(given))
            case Loop():
                return self._link_mended_loops(given, self._loop(given))
            case Parallel():
                return self._parallel(given)
            case Route():
                return self._route(given)
            case If():
                return self._when(given)
            case Discussion():
                return self._link_mended_loops(given, self._discussion(given))
            case Task():
                return self._task(given, given, hooks)
            case Agent():
                return self._task(given, Task(agent=given), hooks)
            case str():
                return self._task(given, Task(f"step_{len(self._variable_of) + 1}", action=given), hooks)
            case _ if callable(given):
                return self._task(given, Task(handler=given), hooks)
        if hasattr(given, "chat"):
            raise InputError(
                f"A {type(given).__name__} is not Rondel's Agent, so its calls would be outside the run's bill and "
                "budget. Use rondel.Agent, or call its `chat` in a function step.",
                code="NOT_SUPPORTED",
            )
        raise InputError(
            f"{given!r} cannot be a step. Use a function, an Agent, a Task, or a pattern such as repeat()."
        )

    def _link_mended_loops(
        self, given: Repeat | OptimizePattern | Loop | Discussion, steps: list[Data]
    ) -> list[Data]:
        """Set `mends` on the pattern's loop step to the ids of the earlier loops that the pattern names.

        The loop's own id is noted too, so that a later loop can name it. Returns `steps`, changed in place.
        """
        for step in steps:
            for kind in step.keys() & LOOP_UNITS:
                earlier = [
                    each if isinstance(each, str) else self._loop_ids.get(id(each))
                    for each in listed(given.mends)
                ]
                if None in earlier:
                    raise InputError(
                        "`mends` takes a repeat(), loop(), optimize() or Discussion that comes earlier in the flow."
                    )
                step[kind]["mends"], self._loop_ids[id(given)] = earlier, step["id"]
        return steps

    def _repeat(self, given: Repeat) -> list[Data]:
        step_id = self.unique("repeat")
        cap = given.max_iterations if given.times is None else given.times
        with self._memories.repeating():
            body = self.steps(given.step)
        if not body or cap == 0:
            return []
        loop: Data = {
            "steps": body,
            "max_iterations": cap,
            "index_as": "repeat_index",
            "count_as": "repeat_iterations",
        }
        limits = {"patience": given.patience, "min_gain": given.min_gain, "budget": dict(given.budget or {})}
        loop |= {key: value for key, value in limits.items() if value}
        loop["until"] = self._conditions(given.until, step_id)
        loop |= self._scoring({"score": given.score, "minimize": given.minimize}, body)
        if given.keep is not None:
            named = f"{given.keep}_output"
            known = self._variable_of.get(id(given.keep)) or (
                named if named in self._variable_of.values() else given.keep
            )
            loop["keep"] = known if isinstance(known, str) else name_of(known)
        return [{"id": step_id, "repeat": loop, **UNSEEN}]

    def _scoring(self, given: Mapping[str, Handler | str | None], body: list[Data]) -> Data:
        """Return an expression for each scoring option that is set, such as `score` or `require`.

        An option that is a function is appended to `body` as a step, and its expression reads that step's
        value.
        """
        expressions = {}
        for key, written in given.items():
            if callable(written):
                wrap = handlers.condition_function if key == "require" else handlers.step_function
                body.append(self._aside(written, key, wrap(written, key, self._items)))
                expressions[key] = body[-1]["save_as"]
            elif written is not None:
                expressions[key] = written
        return expressions

    def _optimize(self, given: OptimizePattern) -> list[Data]:
        step_id, loop = self.unique("optimize"), dict(given.options)
        for key, steps in (
            ("propose", given.propose),
            ("measure", given.measure),
            ("confirm", given.confirm),
        ):
            opening: list[Data] = []
            with self._memories.for_each_item(opening):
                body = [
                    step
                    for each in listed(steps)
                    for step in ([dict(each)] if isinstance(each, Mapping) else self._step(each))
                ]
            loop[key] = opening + body if body else []
        for key in ("cases", "held_out"):
            if isinstance(cases := loop[key], os.PathLike):
                loop[key] = {"file": os.fspath(cases)}
            elif isinstance(cases, Sequence) and not isinstance(cases, str):
                loop[key] = f"{HIDDEN_PREFIX}{step_id}_{key}"
                self.variables[loop[key]] = list(cases)
        loop |= self._scoring(given.scoring, loop["measure"])
        loop["measure"] = loop["measure"] or [self.pass_on()]
        loop["until"] = self._conditions(given.until, step_id)
        if given.start is not None:
            loop["start"] = f"{HIDDEN_PREFIX}{step_id}_start"
            self.variables[loop["start"]] = given.start
        elif loop["repo"] is None and not self._has_repo:
            loop["start"] = "previous_result ?? input"
        return [{"id": step_id, "optimize": loop, "listed": False, "save_as": f"{step_id}_output"}]

    def _conditions(self, until: Any, owner: str) -> list[Any]:
        return [
            {
                "call": self.register(
                    f"{owner}:until{n}", handlers.condition_function(each, "until", self._items)
                ),
                "context": True,
            }
            if callable(each)
            else dict(each)
            if isinstance(each, Mapping)
            else each
            for n, each in enumerate(listed(until))
        ]

    def _loop(self, given: Loop) -> list[Data]:
        step_id = self.unique("loop")
        if [given.over, given.from_csv, given.from_file].count(None) != 2:
            raise InputError("loop() needs exactly one of `over`, `from_csv` and `from_file`.")
        self._items.append(given.var_name)
        opening: list[Data] = []
        with self._memories.for_each_item(opening):
            body = self.steps([*listed(given.step), *listed(given.steps)]) or [self.pass_on()]
        self._items.pop()
        each: Data = {"steps": opening + body, "index_as": "loop_index"}
        if given.parallel:
            each |= {"concurrency": given.max_workers or 8, "merge_variables": True}
        else:
            each["share_variables"] = True
        each |= {} if given.var_name == "item" else {"item_as": given.var_name}
        each |= {"encoding": given.encoding, "delimiter": given.delimiter, "summary_rows": given.summary_rows}
        if isinstance(given.over, str):
            each["over"] = _list_named(given.over)
        elif given.over is not None:
            each["over"] = f"{HIDDEN_PREFIX}{step_id}_items"
            self.variables[each["over"]] = given.over
        else:
            each |= {
                "file": os.fspath(given.from_csv or given.from_file or ""),
                "format": "csv" if given.from_csv else "lines",
            }
        steps = [{"id": step_id, "for_each": each, "listed": False, "save_as": "loop_outputs"}]
        if given.output_variable:
            steps.append(self.pass_on() | {"save_as": given.output_variable})
        return steps

    def _parallel(self, given: Parallel) -> list[Data]:
        step_id, branches = self.unique("parallel"), []
        is_partial = given.on_failure == "partial_ok"
        for each in given.steps:
            steps = self.steps(each) or [self.pass_on()]
            whole = len(steps) == 1 and ("call" in steps[0] or "prompt" in steps[0])
            branch = steps[0] if whole else {"id": self.unique("branch"), "if": True, "then": steps, **UNSEEN}
            branches.append(branch)
        if not branches:
            return []
        options = {
            "collect": True,
            "fail_fast": given.on_failure == "fail_fast",
            "partial": is_partial,
            "concurrency": given.max_workers,
            "timeout": given.timeout,
            "listed": False,
            "save_as": "parallel_outputs",
        }
        return [{"id": step_id, "parallel": branches, **options}, self.pass_on() | {"set": _JOINED}]

    def _route(self, given: Route) -> list[Data]:
        keys = [key for key in given.routes if key != "default"]
        choice_id = self.unique("route")
        chosen = HIDDEN_PREFIX + choice_id
        steps: list[Data] = [
            {"id": choice_id, "set": route_choice(keys), "aside": True, "listed": False, "save_as": chosen}
        ]
        for number, key in [*enumerate(keys), (-1, "default")]:
            if body := self.steps(given.default if number < 0 else given.routes[key]):
                steps.append(
                    {
                        "id": self.unique(f"route_{key}"),
                        "when": f"{chosen} === {number}",
                        "if": True,
                        "then": body,
                        **UNSEEN,
                    }
                )
        return steps

    def _when(self, given: If) -> list[Data]:
        steps = []
        if callable(given.condition):
            steps.append(
                self._aside(
                    given.condition,
                    "condition",
                    handlers.condition_function(given.condition, "when", self._items),
                )
            )
        test = steps[0]["save_as"] if steps else as_expression(str(given.condition))
        branches = {
            "then": self.steps(given.then_steps) or [self.pass_on()],
            "else": self.steps(given.else_steps) or [self.pass_on()],
        }
        return [*steps, {"id": self.unique("when"), "if": test, **branches, **UNSEEN}]

    def _discussion(self, given: Discussion) -> list[Data]:
        if not given.agents:
            raise InputError("A Discussion needs at least one speaker.")
        if not (callable(given.select) or given.select in (None, "round_robin")):
            raise InputError(
                f"`select` is a function of the context, or 'round_robin', not {given.select!r}."
            )
        names = [getattr(each, "name", None) or name_of(each) for each in given.agents]
        names = [name if names.count(name) == 1 else f"{name} {n + 1}" for n, name in enumerate(names)]
        agents = [each for each in given.agents if isinstance(each, Agent)]
        if 1 < len(agents) == len(given.agents):
            return self._talk(given, self.unique(given.name), agents, names)
        return self._steps_taking_turns(given, self.unique(given.name), names)

    def _talk(self, given: Discussion, step_id: str, agents: list[Agent], names: list[str]) -> list[Data]:
        parties = [
            {
                "name": name,
                "instructions": literal(agent._system_prompt),
                **self.voice(agent, f"{step_id}_{n}"),
            }
            for n, (name, agent) in enumerate(zip(names, agents, strict=True))
        ]
        until = [handlers.hearing(each, names) if callable(each) else each for each in listed(given.until)]
        talk: Data = {
            "parties": parties,
            "max_rounds": given.rounds,
            "until": self._conditions(until, step_id),
        }
        talk |= {"by": given.by, "window": given.window, "topic": self._prompt_for(Task())}
        if compact := next((agent.compact for agent in agents if agent.compact), None):
            # The parties share one conversation, so the first agent's `compact` setting applies to them all.
            talk["compact"] = compact
        if callable(given.select):
            choose = handlers.selector_function(given.select, given.agents, names)
            talk["select"] = self.register(f"{step_id}:select", choose)
        steps = [
            {"id": step_id, "talk": talk, "save_as": "discussion_result"},
            self.pass_on() | {"set": "discussion_result.transcript", "save_as": "discussion_transcript"},
            self.pass_on() | {"set": "discussion_result.final", "save_as": f"{step_id}_output"},
        ]
        for party, name in enumerate(names):
            latest = f"discussion_transcript.filter(turn => turn.party == {party}).at(-1)"
            steps.append(self.aside_value(f"{latest}.text", f"{name}_output") | {"when": latest})
        return steps

    def _steps_taking_turns(self, given: Discussion, step_id: str, names: list[str]) -> list[Data]:
        """Compile a discussion as a `repeat` with one iteration for each turn.

        This is for a discussion that cannot be a `talk`: it has only one speaker, or a speaker that is not an
        agent.
        """
        if given.by != "any" or given.window:
            raise InputError(
                "`by` and `window` are for a Discussion of two or more agents, and no other speaker."
            )
        if callable(given.select):
            choose = handlers.selector_function(given.select, given.agents, names)
            choosing = self._aside(given.select, "select", choose)
        else:
            choosing = self.aside_value(
                f"discussion_transcript.length % {len(names)}", f"{HIDDEN_PREFIX}{step_id}_speaker"
            )
        chosen, body = choosing["save_as"], [choosing]
        with self._memories.repeating():
            for party, speaker in enumerate(given.agents):
                turn = {
                    "id": self.unique("turn"),
                    "if": True,
                    "then": self.steps(speaker) or [self.pass_on()],
                }
                body.append(turn | {"when": f"{chosen} === {party}", **UNSEEN})
        said = f"{{party: {chosen}, name: {json.dumps(names)}[{chosen}], text: previous_result}}"
        heard = f"discussion_transcript.concat([{said}])"
        body.append(self.aside_value(heard, "discussion_transcript"))
        loop = {
            "steps": body,
            "max_iterations": given.rounds * len(names),
            "until": self._conditions(given.until, step_id),
        }
        return [
            self.aside_value("[]", "discussion_transcript"),
            {"id": step_id, "repeat": loop, "listed": False, "save_as": f"{step_id}_output"},
        ]
