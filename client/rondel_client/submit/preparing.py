"""From what the user gave to a run that is ready to store. Every check here comes before any spending."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict, cast

from rondel_client.submit import user_code
from rondel_client.submit.binding import all_variables, model_warnings, read_files, routes_of, store_value
from rondel_client.submit.economy import economy_warnings
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.spool import SpooledValues
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.billing.economy import economy_option
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import notify_config
from rondel_core.errors import InputError, InvalidFlowError
from rondel_core.flow.model import ForEachStep
from rondel_core.flow.parts import Budget
from rondel_core.flow.queries import servers_of, walk
from rondel_core.messages.submission import FORMAT, App, Submission
from rondel_core.planning.constant_names import file_users
from rondel_core.planning.refusals import refusals_at_start
from rondel_core.registry import Compilable, is_compilable
from rondel_core.units import duration_option
from rondel_formats.confinement import confined_templates
from rondel_formats.flows.loading import CheckedFlow, FlowSource, RepoEdit, load_flow
from rondel_formats.host_name import keep_host_name

Runnable = FlowSource | Compilable
"""A flow as a file, text or data, or an `AgentFlow`, an `Agent` or a durable function."""
RepoOption = str | os.PathLike[str] | Mapping[str, Any]
"""The folder of a git repository, or the keys of a flow's `repo`."""


@dataclass(frozen=True)
class OpenedFlow:
    """A checked flow, with what a Python flow brings along."""

    checked: CheckedFlow
    variables: dict[str, Any] = field(default_factory=dict)
    app: App | None = None
    program: CompiledFlow | None = None
    is_a_command: bool = False
    """It is the one step of `rondel exec`."""


def open_flow(
    source: Runnable, modules: Sequence[str] = (), dialect: str | None = None, repo: RepoEdit | None = None
) -> OpenedFlow:
    """Open and check a flow in any form, including `file.py:name`. The user's `modules` are loaded first."""
    folder = Path.cwd()
    for module in modules:
        user_code.load_module(module, folder)
    if is_compilable(source):
        compiled: CompiledFlow = source._compile()
        return OpenedFlow(
            _in_repo(compiled.checked, repo),
            compiled.variables,
            compiled.named_in(App(str(folder), list(modules))),
            compiled,
        )
    source = cast(FlowSource, source)
    target = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if "\n" in target or (parts := user_code.split_target(target)) is None:
        return OpenedFlow(
            load_flow(source, dialect, repo), app=App(str(folder), list(modules)) if modules else None
        )
    compiled = user_code.load_target(*parts, folder)
    app = compiled.named_in(App(str(folder), list(modules), target))
    return OpenedFlow(_in_repo(compiled.checked, repo), compiled.variables, app, compiled)


def _in_repo(checked: CheckedFlow, repo: RepoEdit | None) -> CheckedFlow:
    return load_flow(checked.flow.to_data(), "native", repo) if repo else checked


def repo_option(given: RepoOption | None) -> RepoEdit | None:
    """What a run's option `repo` does to its flow: the keys that it gives replace the flow's own."""
    if given is None:
        return None
    return lambda written: {"path": "."} | written | repo_data(given)


def repo_data(given: RepoOption) -> dict[str, Any]:
    keys = dict(given) if isinstance(given, Mapping) else {"path": given}
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in keys.items()}


def prepare_run(opened: OpenedFlow, settings: Settings, input: Any, options: RunOptions) -> NewRun:
    checked, flow, values, limit = opened.checked, opened.checked.flow, SpooledValues(), options.get("limit")
    known = all_variables(flow, opened.variables | dict(options.get("variables") or {}))
    inputs = {name: store_value(values, value, f"The variable `{name}`") for name, value in known.items()}
    input_ref = store_value(values, input, "The input")
    if refusals := list(refusals_at_start(flow, checked.plan, known, input)):
        raise InvalidFlowError([checked.problem(each) for each in refusals])
    files = read_files(checked, known | {"input": input}, values, required=True)
    if files.problems:
        raise InvalidFlowError(files.problems)
    if limit is not None and (limit < 1 or not any(isinstance(step, ForEachStep) for step, _ in walk(flow))):
        raise InputError("`limit` is a number of items, from 1, for a flow that has a `for_each`.")
    submission = Submission(
        data := flow.to_data(),
        checked.plan.root,
        input_ref,
        inputs,
        files.items,
        model=options.get("model"),
        default_model=settings.get("RONDEL_MODEL"),
        app=opened.app,
        budget=run_budget(data.get("budget"), options.get("max_usd"), options.get("max_calls")),
        limit=limit,
        sent=checked.sent,
        attached=files.attached,
        attached_by_item=files.attached_by_item,
        plans=files.plans,
        held_out_files=files.held_out,
        format=FORMAT,
        local_turns=settings.local_turns,
        own_code="program" if opened.is_a_command else opened.program.own_code if opened.program else None,
    )
    if file_users(flow):
        keep_host_name(settings)
        submission = replace(submission, folder=str(Path.cwd()), host=settings.host)
    elif not checked.sent and any(servers_of(step) for step, _ in walk(flow)):
        submission = replace(submission, folder=str(Path.cwd()))
    with confined_templates(checked.sent):
        routes = routes_of(flow, submission.model, settings.default_model, known, settings)
    economy = economy_option(flow.economy if options.get("economy") is None else options["economy"])
    cheaper = economy_warnings(checked, routes, settings) if economy and economy.seconds else []
    max_wait, run_id = options.get("max_wait"), options.get("id")
    new = NewRun(
        flow,
        submission,
        values,
        tags=dict(options.get("tags") or {}),
        notify=receivers(options.get("notify") or (), settings),
        max_wait=None if max_wait is None else duration_option("max_wait", max_wait),
        economy=economy,
        program=opened.program,
        warnings=[note.message for note in (*files.notes, *model_warnings(checked, routes), *cheaper)],
    )
    return new if run_id is None else replace(new, id=run_id)


def require_known_options(options: Mapping[str, Any], kind: type, whose: str) -> None:
    """Raise if `options` has a key that the TypedDict `kind` lacks.

    Python does not check this, so a mistyped `max_usd` would otherwise leave the run with no budget.
    """
    if unknown := options.keys() - kind.__annotations__.keys():
        raise InputError(
            f"`{min(unknown)}` is not an option of {whose}. Use: {', '.join(kind.__annotations__)}."
        )


def receivers(notify: Sequence[str], settings: Settings) -> list[str]:
    names = [notify] if isinstance(notify, str) else list(notify)
    for name in names:
        notify_config(name, settings)
    return names


def run_budget(
    own: dict[str, Any] | None, max_usd: float | None, max_calls: int | None
) -> dict[str, Any] | None:
    given = {name: value for name, value in (("usd", max_usd), ("calls", max_calls)) if value is not None}
    try:
        return (
            Budget.model_validate(
                (own or {}) | {name: float(value) for name, value in given.items()}
            ).model_dump(exclude_none=True)
            or None
        )
    except ValueError:
        raise InputError(
            "`max_usd` must be a number above 0, and `max_calls` a whole number of 1 or more."
        ) from None


class RunOptions(TypedDict, total=False):
    variables: Mapping[str, Any] | None
    id: str | None
    """Starting again with the same id, flow, input and variables gives the same run."""
    model: str | None
    """Replaces every model in the flow."""
    tags: Mapping[str, str] | None
    max_usd: float | None
    max_calls: int | None
    max_wait: str | float | None
    """How long a call waits out an outage, a rate limit or a spent quota, such as `8h`."""
    economy: str | float | None
    """Answers may take until then, if that is cheaper: a duration such as `8h`, a time such as `07:00`, or `off`."""
    limit: int | None
    """Run only the first items of a `for_each`."""
    notify: Sequence[str]
    """Names of `[notify.NAME]` tables in config.toml."""
    dialect: str | None
    """`native`, `zen`, `runtype` or `iterate`, if the content should not decide."""
    repo: RepoOption | None
    """Work in a private copy of this git repository, and leave the result on a branch."""
    reuse: str | None
    """A run's id. A request that it has the answer to is not paid for again, wherever its item now stands."""
