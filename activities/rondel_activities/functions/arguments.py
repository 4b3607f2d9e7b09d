"""Finding the function that a task calls, and building its arguments."""

from __future__ import annotations

import base64
from dataclasses import replace

from rondel_activities.agents.running import agent_command
from rondel_activities.builtin.shell import Command
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.functions.prepared import PreparedCall
from rondel_activities.functions.tools import ToolAccess, prepare_listing, prepare_tool
from rondel_activities.functions.waiting import question_of
from rondel_activities.repository.commands import Commands
from rondel_activities.repository.imports import environment_for
from rondel_activities.repository.workbench import files_for
from rondel_core.flow.model import (
    ApprovalStep,
    CallStep,
    CodingAgentStep,
    PromptStep,
    ShellStep,
    SleepStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import Call
from rondel_core.functions import (
    RUN_COMMAND,
    Function,
    Invocation,
    Returned,
    StepServices,
    idempotency_key_for,
)
from rondel_core.languages.templates import render, render_value
from rondel_core.messages.python_values import restore
from rondel_core.messages.tasks import FEEDBACK, REASONS, SHADOWING, TALK, FunctionTask
from rondel_core.planning.constant_names import late_paths
from rondel_core.planning.names import RESERVED
from rondel_core.text import as_text
from rondel_formats.attachments import paths_in
from rondel_store.runs.values import Values


def prepare(
    task: FunctionTask,
    run: StoredRun,
    stored: Values,
    context: WorkerContext,
    meter: StepServices,
    access: ToolAccess,
) -> PreparedCall:
    only_waits = task.role == "step" and isinstance(run.step(task.node), ApprovalStep | SleepStep)
    files = None if only_waits else files_for(task, run, stored, context)
    return replace(
        _prepare(task, run, stored, context, meter, access, files.commands if files else None), files=files
    )


def _prepare(
    task: FunctionTask,
    run: StoredRun,
    stored: Values,
    context: WorkerContext,
    meter: StepServices,
    access: ToolAccess,
    commands: Commands | None,
) -> PreparedCall:
    step, copy = run.step(task.node), commands.copy if commands else None
    key = idempotency_key_for(task.run, task.stamp, task.address)
    invocation = Invocation(
        task.run, key, context.store, meter, names={"run": {"id": task.run}, **stored.restored(task.names)}
    )
    invocation.is_check = task.role in ("condition", "guard")
    invocation.workspace = copy.folder if copy else None
    if task.role == "tool":
        tool = prepare_tool(task, run, stored, invocation, copy, access)
        if commands and tool.function.call is RUN_COMMAND.call:
            return replace(tool, function=replace(tool.function, call=commands.as_tool), is_remote=True)
        return tool
    if task.role == "list_tools":
        return prepare_listing(task, run, invocation, access)
    if task.role == "attach":
        assert isinstance(step, PromptStep)
        names = run.variables(stored, task.names)
        templates = [step.attach[position] for position in late_paths(run.flow, run.nesting[task.node])]
        invocation.folder = run.folder(step.workspace, names, copy)
        invocation.arguments = {"paths": [path for each in templates for path in paths_in(each, names)]}
        return PreparedCall(step, "attach", Function(Returned), invocation)
    if isinstance(step, ApprovalStep) and task.role == "step":
        invocation.arguments = question_of(step, task, run, stored)
        return PreparedCall(step, step.kind, Function(Returned), invocation)
    if isinstance(step, SleepStep) and task.role == "step":
        return PreparedCall(step, step.kind, Function(lambda _: Returned()), invocation)
    if isinstance(step, ShellStep) and task.role == "step":
        return _prepare_command(step, task, run, stored, invocation, context, commands)
    if isinstance(step, CodingAgentStep) and task.role == "step":
        assert commands is not None
        agent = agent_command(step, run.variables(stored, task.names), run.submission.model, commands, key)
        return PreparedCall(step, step.kind, Function(agent.run), invocation, command=agent)
    call = _call_of(task, step)
    if call.context:
        invocation.variables = {
            name: value
            for name, value in invocation.names.items()
            if name not in RESERVED and name not in (TALK, FEEDBACK, REASONS, SHADOWING)
        } | invocation.names.get(SHADOWING, {})
    plain = run.variables(stored, task.names) if call.with_ else {}
    for name, template in call.with_.items():
        # An argument that is only `{{ name }}` gets the variable itself, which keeps its Python type.
        whole = (
            template.strip()[2:-2].strip()
            if isinstance(template, str) and template.strip().startswith("{{")
            else None
        )
        passed_whole = whole in invocation.names and template.strip().endswith("}}")
        invocation.arguments[name] = (
            invocation.names[whole or ""] if passed_whole else restore(render_value(template, plain), None)
        )
    return PreparedCall(step, call.call, run.function(call.call), invocation)


def _prepare_command(
    step: ShellStep,
    task: FunctionTask,
    run: StoredRun,
    stored: Values,
    invocation: Invocation,
    context: WorkerContext,
    commands: Commands | None,
) -> PreparedCall:
    copy = commands.copy if commands else None
    names = run.variables(stored, task.names)
    env = {name: as_text(render_value(value, names)) for name, value in step.env.items()}
    env = environment_for(copy, env, step.shell) if copy else env
    is_program = run.submission.own_code == "program"
    stdin = base64.b64decode(stored.resolve(piped)) if (piped := run.submission.piped) else None
    command = Command(
        step,
        env,
        stdin if is_program else render(step.stdin or "", names).encode(),
        run.folder(step.cwd, names, copy),
        context.settings,
        is_program,
        context.terminals.get(run.id) if is_program else None,
        run.use_of_command(task.node),
        commands.confinement(step.shell) if commands else None,
    )
    return PreparedCall(step, step.kind, Function(command.run), invocation, command=command)


def _call_of(task: FunctionTask, step: Step) -> Call:
    if task.role == "condition":
        condition = step.conditions()[task.position]
        assert isinstance(condition, Call)
        return condition
    if isinstance(step, CallStep) and task.role == "step":
        return step
    name = step.talk.select if isinstance(step, TalkStep) and task.role == "select" else step.guard
    return Call.model_validate({"call": name, "context": True})
