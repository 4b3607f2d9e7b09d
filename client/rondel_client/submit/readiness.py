"""Whether this process can work on a run. It is asked before anything is spent."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rondel_client.submit import user_code
from rondel_client.submit.binding import routes_of
from rondel_client.submit.coding_agents import require_programs
from rondel_core.config.mcp_servers import SERVER_FAILED, configured_server, require_variables
from rondel_core.config.providers import ModelRoute
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, Problem, StepError, did_you_mean
from rondel_core.flow.mcp_names import OWN, McpName
from rondel_core.flow.model import Flow
from rondel_core.flow.parts import COMMAND_TOOL, SEARCH_TOOL
from rondel_core.flow.queries import functions_of, has_a_repository, servers_of, walk
from rondel_core.messages.submission import Submission
from rondel_core.planning.constant_names import file_users
from rondel_core.planning.plan import Finding
from rondel_core.registry import REGISTRY
from rondel_formats.confinement import confined_templates
from rondel_formats.flows.loading import CheckedFlow

_NO_SHELL = "Shell steps, file tools and paths to attach that are read later need a server that was started with --allow-shell."
_NO_CODE = "This server loads no code for a caller. Start it with --app."


def require_ready(run_id: str, flow: Flow, submission: Submission, settings: Settings) -> list[ModelRoute]:
    """Raise unless this process can work on the run for a local user. Return the models that the flow names.

    The run's code is loaded if need be.
    """
    if submission.host and not settings.is_this_host(submission.host):
        raise InputError(
            f"The run `{run_id}` works on files of the host {submission.host}. Go on with it there.",
            code="WRONG_HOST",
        )
    routes = _require_providers(flow, submission, settings)
    require_programs(flow, settings)
    _require_functions(run_id, flow, submission)
    _require_servers(run_id, flow, submission, settings)
    return routes


@dataclass(frozen=True)
class RemoteCallers:
    """The restrictions on callers who reach the service over HTTP or MCP.

    They may not read this machine's files, or load code.
    """

    allow_shell: bool

    allow_mcp: Collection[str] = ()

    def require_ready(self, run_id: str, flow: Flow, submission: Submission, settings: Settings) -> None:
        self.require_allowed(run_id, flow, submission)
        _require_providers(flow, submission, settings)

    def require_allowed(self, run_id: str, flow: Flow, submission: Submission) -> None:
        if submission.host and not self.allow_shell:
            raise InputError(_NO_SHELL, code="SHELL_NOT_ALLOWED")
        for _, message in self._closed_servers(flow):
            raise InputError(message, code="MCP_NOT_ALLOWED")
        if missing := missing_function(run_id, flow, submission):
            is_unknown = missing[1].code == "FUNCTION_NOT_FOUND"
            message = f"There is no function `{missing[0]}`. {_NO_CODE}" if is_unknown else missing[1].message
            if is_unknown and submission.app and (place := submission.app.place_of_flow()):
                message = (
                    f"This server has not loaded {place[0].file.name}, which has the run's code. "
                    "Start it with --app for that file."
                )
            raise InputError(message, code=missing[1].code)

    def refusals(self, checked: CheckedFlow) -> list[Problem]:
        forbidden = [] if self.allow_shell else file_users(checked.flow)
        shells = (
            Finding("SHELL_NOT_ALLOWED", _NO_SHELL, checked.plan.locations[index]) for index in forbidden
        )
        servers = (
            Finding("MCP_NOT_ALLOWED", message, checked.plan.locations[index])
            for index, message in self._closed_servers(checked.flow)
        )
        return [*map(checked.problem, (*shells, *servers)), *unknown_functions(checked, _NO_CODE)]

    def _closed_servers(self, flow: Flow) -> Iterator[tuple[int, str]]:
        for index, (step, _) in enumerate(walk(flow)):
            for name in servers_of(step):
                if name not in self.allow_mcp:
                    yield (
                        index,
                        f"The MCP server `{name}` needs a server that was started with --allow-mcp {name}.",
                    )


def _require_servers(run_id: str, flow: Flow, submission: Submission, settings: Settings) -> None:
    for name in dict.fromkeys(name for step, _ in walk(flow) for name in servers_of(step)):
        try:
            function = McpName(name, None).function
            own = REGISTRY.functions_for(run_id, flow, submission)(function) if function else None
            server = (own and own.server) or configured_server(name, settings)
            require_variables(name.removeprefix(OWN), server, settings)
        except StepError as error:
            raise InputError(error.message, code=error.code) from None
        if (
            server.command
            and "/" not in server.command
            and not shutil.which(server.command, path=server.env.get("PATH"))
        ):
            fix = (
                "Put its arguments in `args`."
                if " " in server.command
                else "Install it, or give its whole path."
            )
            message = f"The MCP server `{name.removeprefix(OWN)}` cannot start: there is no program `{server.command}`. {fix}"
            raise InputError(message, code=SERVER_FAILED)


def _require_providers(flow: Flow, submission: Submission, settings: Settings) -> list[ModelRoute]:
    """Raises unless this process has an endpoint and a key for each model that the flow names outright."""
    for route in (routes := require_prices(flow, submission, settings)):
        try:
            route.require_usable()
        except StepError as error:
            raise InputError(error.message, code=error.code) from None
    return routes


def require_prices(flow: Flow, submission: Submission, settings: Settings) -> list[ModelRoute]:
    """Return the models that the flow names. Raises if one has no price while a dollar budget applies."""
    default = submission.default_model or settings.default_model
    with confined_templates(submission.sent):
        routes = [route for _, route, _ in routes_of(flow, submission.model, default, {}, settings)]
    budgets = [
        submission.budget or {},
        *submission.loop_budgets.values(),
        *(vars(budget) for step, _ in walk(flow) if (budget := step.own_budget())),
    ]
    if settings.config.budget.daily_usd is not None or any(budget.get("usd") for budget in budgets):
        from rondel_core.billing.pricing import is_priced, unpriced_message

        for route in (route for route in routes if not is_priced(route)):
            raise InputError(unpriced_message(route, settings), code="UNPRICED_MODEL")
    return routes


def missing_function(run_id: str, flow: Flow, submission: Submission) -> tuple[str, StepError] | None:
    """The first function of the run that this process cannot find, with the reason. None if it has them all."""
    find = REGISTRY.functions_for(run_id, flow, submission)
    for name in sorted({name for step, _ in walk(flow) for name in functions_of(step)}):
        try:
            find(name)
        except StepError as error:
            return name, error
    return None


def _require_functions(run_id: str, flow: Flow, submission: Submission) -> None:
    """Load the run's code if this process lacks it. Raises if that does not supply every function."""
    user_code.load_modules_if_there(submission.app)
    if missing_function(run_id, flow, submission):
        user_code.load_for_resume(run_id, submission)
    if (missing := missing_function(run_id, flow, submission)) is None:
        return
    name, error = missing
    message = error.message
    if error.code == "FUNCTION_NOT_FOUND" and submission.flow.get("open_scope"):
        message = (
            f"The flow needs the function `{name}`, which is not loaded. "
            f'It was started from Python: start it again there, with run_id="{run_id}".'
        )
    elif name == SEARCH_TOOL:
        message += " For the built-in tool, give the step a `workspace`."
    raise InputError(message, code=error.code)


def unknown_functions(checked: CheckedFlow, advice: str) -> list[Problem]:
    known = REGISTRY.marked_names()
    return [
        checked.problem(
            Finding(
                "FUNCTION_NOT_FOUND",
                f"There is no function `{name}`.{did_you_mean(name, known)} {advice}",
                place,
            )
        )
        for place, (step, _) in zip(checked.plan.locations, walk(checked.flow), strict=True)
        for name in functions_of(step)
        if name not in known and name.rpartition(":")[2] not in known
        if not (name == COMMAND_TOOL and has_a_repository(checked.flow))
    ]
