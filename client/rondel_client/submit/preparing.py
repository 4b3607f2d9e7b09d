"""From what the user gave to a run that is ready to store. Every check here comes before any spending."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rondel_client.control.operations import NewRun, seconds_to_wait
from rondel_client.submit import user_code
from rondel_client.submit.binding import all_variables, read_files, routes_of, store_value
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import notify_config
from rondel_core.errors import InputError, InvalidFlowError, StepError, did_you_mean
from rondel_core.flow.model import Budget, Flow, ForEachStep
from rondel_core.flow.queries import budget_of, file_users, functions_of, walk
from rondel_core.functions import FUNCTIONS
from rondel_core.messages.refs import NewValues
from rondel_core.messages.submission import App, Submission
from rondel_formats.confinement import confined_templates
from rondel_formats.flows.loading import CheckedFlow, FlowSource, RemoteFlow, load_flow
from rondel_formats.host_name import keep_host_name


def prepare_run(
    loaded: CheckedFlow,
    settings: Settings,
    input: Any = None,
    *,
    variables: Mapping[str, Any] | None = None,
    id: str | None = None,
    model: str | None = None,
    tags: Mapping[str, str] | None = None,
    app: App | None = None,
    max_usd: float | None = None,
    max_calls: int | None = None,
    max_wait: str | float | None = None,
    limit: int | None = None,
    notify: Sequence[str] | None = None,
) -> NewRun:
    flow, values = loaded.flow, NewValues()
    known = all_variables(flow, variables or {})
    inputs = {name: store_value(values, value, f"The variable `{name}`") for name, value in known.items()}
    input_ref = store_value(values, input, "The input")
    files = read_files(loaded, known | {"input": input}, values, required=True)
    if files.problems:
        raise InvalidFlowError(files.problems)
    submission = Submission(
        flow.to_data(),
        loaded.plan.root,
        input_ref,
        inputs,
        files.items,
        model,
        settings.get("RONDEL_MODEL"),
        app,
        sent=loaded.sent,
    )
    submission = replace(submission, budget=run_budget(flow.to_data().get("budget"), max_usd, max_calls))
    if limit is not None and (limit < 1 or not any(isinstance(step, ForEachStep) for step, _ in walk(flow))):
        raise InputError("`limit` is a number of items, from 1, for a flow that has a `for_each`.")
    submission = replace(submission, limit=limit)
    if file_users(flow):
        keep_host_name(settings)
        submission = replace(submission, folder=str(Path.cwd()), host=settings.host)
    new = NewRun(
        flow,
        submission,
        values,
        tags=dict(tags or {}),
        notify=receivers(notify or (), settings),
        max_wait=seconds_to_wait(max_wait),
        warnings=[note.message for note in files.notes],
    )
    return new if id is None else replace(new, id=id)


def require_known_options(options: Mapping[str, Any], kind: type, whose: str) -> None:
    """Python does not check keywords against a TypedDict, so a mistyped `max_usd` would mean no budget."""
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


def require_providers(submission: Submission, settings: Settings) -> None:
    """Raises unless this process has an endpoint and a key for each model that the flow names outright."""
    flow = Flow.model_validate(submission.flow)
    default = submission.default_model or settings.default_model
    with confined_templates(submission.sent):
        routes = [route for _, route in routes_of(flow, submission.model, default, {}, settings)]
    for route in routes:
        try:
            route.require_usable()
        except StepError as error:
            raise InputError(error.message, code=error.code) from None
    budgets = [
        submission.budget or {},
        *submission.loop_budgets.values(),
        *(vars(budget) for step, _ in walk(flow) if (budget := budget_of(step))),
    ]
    if settings.config.budget.daily_usd is not None or any(budget.get("usd") for budget in budgets):
        from rondel_core.billing.pricing import is_priced, unpriced_message

        for route in (route for route in routes if not is_priced(route)):
            raise InputError(unpriced_message(route, settings), code="UNPRICED_MODEL")


def missing_functions(run_id: str, submission: Submission) -> list[str]:
    flow = Flow.model_validate(submission.flow)
    names = {name for step, _ in walk(flow) for name in functions_of(step)}
    digest = flow.digest() if names else ""
    return sorted(name for name in names if FUNCTIONS.find(name, run_id, digest, submission) is None)


def require_functions(run_id: str, submission: Submission) -> None:
    """Load the run's code if this process lacks it. Raises if that does not supply every function."""
    user_code.load_modules_if_there(submission.app)
    if missing_functions(run_id, submission):
        user_code.load_for_resume(run_id, submission)
    if missing := missing_functions(run_id, submission):
        if submission.flow.get("open_scope"):
            fix = f'It was started from Python: start it again there, with run_id="{run_id}".'
        else:
            hint = did_you_mean(missing[0], FUNCTIONS.named)
            fix = f"{hint} Mark it with @rondel.function, and name its module with --app.".strip()
        raise InputError(
            f"The flow needs the function `{missing[0]}`, which is not loaded. {fix}",
            code="FUNCTION_NOT_FOUND",
        )


def open_flow(
    source: FlowSource, modules: Sequence[str] = (), dialect: str | None = None
) -> tuple[CheckedFlow, dict[str, Any], App | None]:
    """A flow in any form, its own variables, and where its code is. `modules` are loaded first."""
    if isinstance(source, RemoteFlow):
        return load_flow(source, dialect), {}, None
    folder = Path.cwd()
    for module in modules:
        user_code.load_module(module, folder)
    target = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if "\n" in target or (parts := user_code.split_target(target)) is None:
        return load_flow(source, dialect), {}, App(str(folder), list(modules)) if modules else None
    compiled = user_code.load_target(*parts, folder)
    return (
        compiled.loaded,
        compiled.variables,
        App(str(folder), list(modules), target, flow_name=compiled.flow_name),
    )
