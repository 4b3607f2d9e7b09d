"""Compiling a function, an agent or a `Task` to the steps of a native flow."""

from __future__ import annotations

import os
from functools import partial

from rondel._python import handlers
from rondel._python.adapters import listed, name_of
from rondel._python.agent_memory import Memories
from rondel._python.agent_settings import AgentSettings
from rondel._python.builder import UNSEEN, Builder, Data
from rondel._python.patterns import FlowSettings, Task, WorkflowHooksConfig
from rondel._python.placeholders import PLACEHOLDER, as_ours, template_for
from rondel_core.errors import InputError
from rondel_core.functions import HIDDEN_PREFIX, Function
from rondel_core.languages.templates import literal

_NO_HOOKS = WorkflowHooksConfig()


class TaskCompiler(Builder):
    def __init__(self, flow: FlowSettings) -> None:
        super().__init__()
        self._default_agent = next(iter(flow.agents), None) or AgentSettings(
            **flow.default_agent_config or {}
        )
        self._items: list[str] = []
        """The names of the item variables of the loops around the step that is being compiled."""
        self.variables = dict(flow.variables)
        self._memories = Memories(self)
        self._variable_of: dict[int, str] = {}
        self._failure_marks: dict[str, str] = {}
        """The name of each task with `on_error="continue"`, by the variable that marks its failure."""

    def pass_on(self) -> Data:
        return {"id": self.unique("pass"), "set": "previous_result", **UNSEEN}

    def _aside(self, function: object, what: str, wrapped: Function) -> Data:
        """Return a step that calls `wrapped` and leaves `previous_result` as it is.

        Later steps read the call's value from the hidden variable that the step's `save_as` names.
        """
        step_id = self.unique(what)
        return {
            "id": step_id,
            "name": name_of(function),
            "call": self.register(f"{step_id}:step", wrapped),
            "context": True,
            "aside": True,
            "listed": False,
            "save_as": HIDDEN_PREFIX + step_id,
        }

    def _task(self, given: object, task: Task, hooks: WorkflowHooksConfig | None) -> list[Data]:
        """Compile one task to steps, with its guardrails, `should_run`, `on_error` and hooks.

        `given` is what the user wrote: a function, an agent, a prompt or a `Task`. `task` is that step as a
        `Task`.
        """
        hooks = hooks or _NO_HOOKS
        step = self._action(task, has_policy=given is task)
        self._variable_of[id(given)] = step["save_as"]
        if not all(map(callable, guardrails := listed(task.guardrails))):
            raise InputError(
                f"A guardrail of `{step['name']}` is not a function. It takes the result and returns (ok, feedback)."
            )
        accepted = hooks.on_step_complete and partial(hooks.on_step_complete, step["name"])
        if guardrails or task.output_file or accepted:
            file = os.fspath(task.output_file) if task.output_file else None
            step["guard"] = self.register(
                f"{step['id']}:guard", handlers.guard_function(guardrails, file, accepted)
            )
        steps = [step] if task.on_error == "stop" else self._going_on_after_a_failure(step)
        if not (task.should_run or hooks.on_step_start):
            return steps
        gate = handlers.gate_function(step["name"], task.should_run, hooks, self._items)
        asking = self._aside(task.should_run or hooks.on_step_start, "should_run", gate)
        for each in steps:
            each["when"] = " && ".join(filter(None, (asking["save_as"], each.get("when"))))
        return [asking, *steps]

    def _action(self, task: Task, *, has_policy: bool) -> Data:
        if task.handler is None and task.agent is None and task.action is None:
            raise InputError(f"The task `{task.name}` needs a `description`, an `agent` or a `handler`.")
        name = task.name or (
            name_of(task.handler) if task.handler else task.agent.name if task.agent else "task"
        )
        step_id = self.unique(name)
        name = step_id if name == "lambda" else name
        step: Data = {"id": step_id, "name": name, "save_as": task.output_variable or f"{name}_output"}
        if has_policy:
            step["retries"] = task.max_retries
        if task.handler is not None:
            function = handlers.step_function(task.handler, name, self._items)
            return step | {"call": self.register(f"{step_id}:step", function), "context": True}
        agent = task.agent or self._default_agent
        if agent.middleware:
            raise InputError(
                f"The agent `{agent.name}` has a loop of its own. In a flow, put a plain agent in repeat()."
            )
        voice = agent._adjusted({}, task.tools) if task.tools else agent
        step |= self.prompt(voice, step_id, self._prompt_for(task))
        if task.agent:
            prompt_with = partial(self._prompt_for, task, tuple(self._items))

            def remember(thread: str) -> None:
                step.update(thread=thread, window=agent.window, prompt=prompt_with(thread))

            self._memories.note(agent, step_id, remember, may_repeat=bool(task.guardrails))
        return step

    def _going_on_after_a_failure(self, step: Data) -> list[Data]:
        """Wrap `step` so that the flow goes on if the step fails, and a variable marks the failure.

        `_closing_steps` reads that variable and fails the run at its end, as PraisonAI does.
        """
        ended, mark = (f"{HIDDEN_PREFIX}{step['id']}_{what}" for what in ("ended", "failed"))
        self._failure_marks[mark] = step["name"]
        attempt = {"id": self.unique("attempt"), "if": True, "then": [step, self.aside_value("true", ended)]}
        return [
            self.aside_value("false", ended),
            attempt | {"on_error": "continue", **UNSEEN},
            self.aside_value("true", mark) | {"when": f"!{ended}"},
        ]

    def _closing_steps(self) -> list[Data]:
        self._memories.finish()
        if not self._failure_marks:
            return []
        failing = self._aside(None, "on_error", handlers.failing_function(self._failure_marks))
        return [failing | {"name": "on_error", "when": " || ".join(self._failure_marks)}]

    def _prompt_for(self, task: Task, items: tuple[str, ...] | None = None, thread: str | None = None) -> str:
        """Return the template of a task's prompt.

        The prompt opens with the task's action, or else with the run's input. The input, the current item,
        the previous output and a guardrail's feedback follow, unless the opening already mentions them.
        """
        action, prompt, mentioned, done = task.action or "", "", set(), 0
        for found in PLACEHOLDER.finditer(action):
            prompt += literal(action[done : found.start()]) + template_for(found, self.variables)
            mentioned.add(as_ours(found[1]).partition(".")[0])
            done = found.end()
        prompt += literal(action[done:])
        extras = {"input": "Input"} if task.action else {}
        extras |= dict.fromkeys((self._items if items is None else items)[-1:], "Current item")
        extras |= {"previous_result": "Previous output"}
        extras |= {"validation_feedback": "Your last attempt was rejected"} if task.guardrails else {}
        # Once the thread has begun, its first message holds the input. Later prompts only say to go on, so
        # that the input is not added and paid for again.
        opening = prompt or "{{ input or 'Begin.' }}"
        if thread and not prompt:
            opening = f"{{% if {thread} %}}Go on with the task.{{% else %}}{opening}{{% endif %}}"
        return opening + "".join(
            f"{{% if {name} is defined and {name} is not none and {name} != '' %}}\n\n{label}:\n{{{{ {name} }}}}{{% endif %}}"
            for name, label in extras.items()
            if name not in mentioned
        )
