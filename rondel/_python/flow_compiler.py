"""From `AgentFlow`'s patterns to native steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rondel._python import handlers
from rondel._python.adapters import listed, name_of
from rondel._python.agents import Agent
from rondel._python.builder import Builder, Data
from rondel._python.handlers import PLACEHOLDER
from rondel._python.patterns import (
    Discussion,
    FlowSettings,
    LoopPattern,
    ParallelPattern,
    RepeatPattern,
    RoutePattern,
    Task,
    WhenPattern,
)
from rondel_client.submit import user_code
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError
from rondel_core.functions import HIDDEN_PREFIX
from rondel_core.languages.templates import literal

_UNSEEN = {"listed": False, "save_as": False}
_ON_FAILURE = ("partial_ok", "fail_fast", "fail_all")
_JOINED = r"parallel_outputs.filter(x => x != null).map(x => typeof x == 'string' ? x : JSON.stringify(x)).join('\n---\n')"


def compile_flow(flow: FlowSettings) -> CompiledFlow:
    compiler = _Compiler(flow)
    steps = compiler.steps(flow.steps) or [compiler.pass_on()]
    model = {"model": literal(flow.llm)} if flow.llm else {}
    return compiler.finish(
        {
            "name": flow.name,
            "open_scope": True,
            **model,
            "budget": flow.budget,
            "max_wait": flow.max_wait,
            "steps": steps,
        },
        compiler.variables,
        user_code.name_in_module(flow, flow._module),
    )


class _Compiler(Builder):
    def __init__(self, flow: FlowSettings) -> None:
        super().__init__()
        self.variables = dict(flow.variables)
        self._default_agent = next(iter(flow.agents), None) or Agent()
        self._items: list[str] = []
        self._variable_of: dict[int, str] = {}

    def steps(self, given: Any) -> list[Data]:
        return [step for each in listed(given) for step in self._step(each)]

    def pass_on(self) -> Data:
        return {"id": self.unique("pass"), "set": "previous_result", **_UNSEEN}

    def _step(self, given: Any) -> list[Data]:
        match given:
            case list() | tuple():
                return self.steps(given)
            case FlowSettings():
                self.variables = dict(given.variables) | self.variables
                return self.steps(given.steps)
            case RepeatPattern():
                return self._repeat(given)
            case LoopPattern():
                return self._loop(given)
            case ParallelPattern():
                return self._parallel(given)
            case RoutePattern():
                return self._route(given)
            case WhenPattern():
                return self._when(given)
            case Discussion():
                return self._discussion(given)
            case Task():
                step = self._task(given)
            case Agent():
                step = self._task(Task(given.name, agent=given), plain=True)
            case _ if callable(given):
                step = self._task(Task(name_of(given), handler=given), plain=True)
            case _:
                raise InputError(
                    f"{given!r} cannot be a step. Use a function, an Agent, a Task, or a pattern such as repeat()."
                )
        self._variable_of[id(given)] = step["save_as"]
        return [step]

    def _task(self, task: Task, plain: bool = False) -> Data:
        if task.handler is None and task.agent is None and task.action is None:
            raise InputError(f"The task `{task.name}` needs an `action`, an `agent` or a `handler`.")
        name = task.name or (
            name_of(task.handler) if task.handler else task.agent.name if task.agent else "task"
        )
        step_id = self.unique(name)
        name = step_id if name == "lambda" else name
        step: Data = {"id": step_id, "name": name, "save_as": task.output_variable or f"{name}_output"}
        if task.handler is not None:
            step |= {
                "call": self.register(f"{step_id}:step", handlers.step_function(task.handler, name)),
                "context": True,
            }
        else:
            agent = task.agent or self._default_agent
            if agent.loop is not None:
                raise InputError(
                    f"The agent `{agent.name}` has a loop of its own. In a flow, put a plain agent in repeat()."
                )
            step |= self.prompt(agent, step_id, self._prompt_for(task))
        if not plain:
            step["retries"] = task.max_retries
        if not all(map(callable, guardrails := listed(task.guardrails))):
            raise InputError(
                f"A guardrail of `{name}` is not a function. It takes the result and returns (ok, feedback)."
            )
        if guardrails or task.output_file:
            guard = handlers.guard_function(
                guardrails, os.fspath(task.output_file) if task.output_file else None
            )
            step["guard"] = self.register(f"{step_id}:guard", guard)
        return step

    def _prompt_for(self, task: Task) -> str:
        """The action or the run's input, then whatever it does not mention of the item and the last output."""
        pieces = PLACEHOLDER.split(task.action or "")
        pieces[1::2] = [re.sub(r"^previous_output\b", "previous_result", name) for name in pieces[1::2]]
        mentioned = {name.partition(".")[0] for name in pieces[1::2]}
        prompt = "".join(f"{{{{ {piece} }}}}" if n % 2 else literal(piece) for n, piece in enumerate(pieces))
        extras = {"input": "Input"} if task.action else {}
        extras |= dict.fromkeys(self._items[-1:], "Current item") | {"previous_result": "Previous output"}
        extras |= {"validation_feedback": "Your last attempt was rejected"} if task.guardrails else {}
        return (prompt or "{{ input or 'Begin.' }}") + "".join(
            f"{{% if {name} is defined and {name} is not none and {name} != '' %}}\n\n{label}:\n{{{{ {name} }}}}{{% endif %}}"
            for name, label in extras.items()
            if name not in mentioned
        )

    def _repeat(self, given: RepeatPattern) -> list[Data]:
        step_id = self.unique("repeat")
        cap = given.max_iterations if given.times is None else given.times
        if not (body := self.steps(given.steps)) or cap == 0:
            return []
        loop: Data = {
            "steps": body,
            "max_iterations": cap,
            "index_as": "repeat_index",
            "count_as": "repeat_iterations",
        }
        loop |= given.limits
        loop["until"] = self._conditions(given.until, step_id)
        if callable(given.score):
            scoring = self._aside(given.score, "score", handlers.step_function(given.score, "score"))
            body.append(scoring)
            loop["score"] = scoring["save_as"]
        elif given.score is not None:
            loop["score"] = given.score
        if given.keep is not None:
            named = f"{given.keep}_output"
            known = self._variable_of.get(id(given.keep)) or (
                named if named in self._variable_of.values() else given.keep
            )
            loop["keep"] = known if isinstance(known, str) else name_of(known)
        return [{"id": step_id, "repeat": loop, **_UNSEEN}]

    def _conditions(self, until: Any, owner: str) -> list[Any]:
        return [
            {
                "call": self.register(f"{owner}:until{n}", handlers.condition_function(each, "until")),
                "context": True,
            }
            if callable(each)
            else dict(each)
            if isinstance(each, Mapping)
            else each
            for n, each in enumerate(listed(until))
        ]

    def _aside(self, function: Any, what: str, wrapped: Any) -> Data:
        step_id = self.unique(what)
        call = self.register(f"{step_id}:step", wrapped)
        return {
            "id": step_id,
            "name": name_of(function),
            "call": call,
            "context": True,
            "aside": True,
            "listed": False,
            "save_as": HIDDEN_PREFIX + step_id,
        }

    def _loop(self, given: LoopPattern) -> list[Data]:
        step_id = self.unique("loop")
        if [given.over, given.from_csv, given.from_file].count(None) != 2:
            raise InputError("loop() needs exactly one of `over`, `from_csv` and `from_file`.")
        self._items.append(given.var_name)
        each: Data = {"steps": self.steps(given.steps) or [self.pass_on()], "index_as": "loop_index"}
        self._items.pop()
        each |= {"concurrency": given.workers} if given.workers else {"share_variables": True}
        each |= {} if given.var_name == "item" else {"item_as": given.var_name}
        each |= {"encoding": given.encoding, "delimiter": given.delimiter}
        if isinstance(given.over, str):
            each["over"] = PLACEHOLDER.sub(r"\1", given.over)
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

    def _parallel(self, given: ParallelPattern) -> list[Data]:
        if given.on_failure not in _ON_FAILURE:
            raise InputError(f"`on_failure` is one of {', '.join(_ON_FAILURE)}, not {given.on_failure!r}.")
        step_id, branches = self.unique("parallel"), []
        for each in given.steps:
            steps = self.steps(each) or [self.pass_on()]
            whole = len(steps) == 1 and ("call" in steps[0] or "prompt" in steps[0])
            branch = (
                steps[0] if whole else {"id": self.unique("branch"), "if": True, "then": steps, **_UNSEEN}
            )
            branches.append(branch | ({"on_error": "continue"} if given.on_failure == "partial_ok" else {}))
        if not branches:
            return []
        options = {
            "collect": True,
            "fail_fast": given.on_failure == "fail_fast",
            "listed": False,
            "save_as": "parallel_outputs",
        }
        return [{"id": step_id, "parallel": branches, **options}, self.pass_on() | {"set": _JOINED}]

    def _route(self, given: RoutePattern) -> list[Data]:
        keys = [key for key in given.routes if key != "default"]
        choice_id = self.unique("route")
        chosen = HIDDEN_PREFIX + choice_id
        steps: list[Data] = [
            {"id": choice_id, "set": _route_choice(keys), "aside": True, "listed": False, "save_as": chosen}
        ]
        for number, key in [*enumerate(keys), (-1, "default")]:
            if body := self.steps(given.routes.get(key)):
                steps.append(
                    {
                        "id": self.unique(f"route_{key}"),
                        "when": f"{chosen} === {number}",
                        "if": True,
                        "then": body,
                        **_UNSEEN,
                    }
                )
        return steps

    def _when(self, given: WhenPattern) -> list[Data]:
        steps = []
        if callable(given.condition):
            steps.append(
                self._aside(
                    given.condition, "condition", handlers.condition_function(given.condition, "when")
                )
            )
        test = steps[0]["save_as"] if steps else _as_expression(str(given.condition))
        branches = {
            "then": self.steps(given.then_steps) or [self.pass_on()],
            "else": self.steps(given.else_steps) or [self.pass_on()],
        }
        return [*steps, {"id": self.unique("when"), "if": test, **branches, **_UNSEEN}]

    def _discussion(self, given: Discussion) -> list[Data]:
        step_id, agents = self.unique("discussion"), list(given.agents)
        names = [agent.name for agent in agents]
        names = [name if names.count(name) == 1 else f"{name} {n + 1}" for n, name in enumerate(names)]
        parties = [
            {
                "name": name,
                "instructions": literal(agent._system_prompt),
                **self.voice(agent, f"{step_id}_{n}"),
            }
            for n, (name, agent) in enumerate(zip(names, agents, strict=True))
        ]
        talk: Data = {
            "parties": parties,
            "max_rounds": given.rounds,
            "until": self._conditions(given.until, step_id),
        }
        talk |= {"by": given.by, "window": given.window}
        talk["topic"] = self._prompt_for(Task())
        if callable(given.select):
            choose = handlers.selector_function(
                given.select, lambda chosen: agents.index(chosen) if chosen in agents else chosen
            )
            talk["select"] = self.register(f"{step_id}:select", choose)
        elif given.select not in (None, "round_robin"):
            raise InputError(
                f"`select` is a function of the context, or 'round_robin', not {given.select!r}."
            )
        return [
            {"id": step_id, "talk": talk, "save_as": "discussion_result"},
            self.pass_on() | {"set": "discussion_result.transcript", "save_as": "discussion_transcript"},
            self.pass_on() | {"set": "discussion_result.final", "save_as": f"{step_id}_output"},
        ]


def _route_choice(keys: Sequence[str]) -> str:
    """The index of the key that is the whole output, else of the first that is a word of it, else -1."""
    text = "String(previous_result ?? input ?? '')"
    edge = r"[^\pL\pN_]"
    exact = [rf"/^{edge}*{_escaped(key)}{edge}*$/i.test({text})" for key in keys]
    inside = [rf"/(^|{edge}){_escaped(key)}($|{edge})/i.test({text})" for key in keys]
    return (
        f"[{', '.join(exact + inside)}].indexOf(true) % {max(1, len(keys))}"
        if len(keys) > 1
        else f"[{', '.join(inside)}].indexOf(true)"
    )


def _escaped(key: object) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in str(key))


def _as_expression(condition: str) -> str:
    """`{{status}} == approved` and `error in {{log}}` as expressions. Values are read, never pasted in."""

    def operand(text: str) -> str:
        text = text.strip()
        if quoted := re.fullmatch(r"""(['"])(\{\{.*\}\})\1""", text):
            return f"String({operand(quoted[2])})"
        bare = re.fullmatch(r"[^\W\d][\w -]*", text) and text.lower() not in ("true", "false", "null", "none")
        known = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        return (
            json.dumps(text)
            if bare
            else PLACEHOLDER.sub(r"\1", known).replace("previous_output", "previous_result")
        )

    if "{{" not in condition:
        return condition
    clauses = re.split(r"""\s+(and|or|&&|\|\|)\s+(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""", condition)
    for n in range(0, len(clauses), 2):
        found = re.fullmatch(r"(.+?)(\s+(?:contains|not in|in)\s+|[=!]==?|[<>]=?)(.+)", clauses[n])
        left, symbol, right = (
            (operand(found[1]), found[2].strip(), operand(found[3]))
            if found
            else (operand(clauses[n]), "", "")
        )
        whole, part = (left, right) if symbol == "contains" else (right, left)
        in_text = f"String({whole} ?? '').toLowerCase().includes(String({part}).toLowerCase())"
        within = f"(Array.isArray({whole}) ? {whole}.includes({part}) : {in_text})"
        clauses[n] = (
            ("!" if symbol == "not in" else "") + within
            if symbol[:1].isalpha()
            else f"{left} {symbol} {right}"
        )
    return " ".join(clauses)
