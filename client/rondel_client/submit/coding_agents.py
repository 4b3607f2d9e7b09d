"""What a flow's coding agents need, checked before anything is spent."""

from __future__ import annotations

import shutil

from rondel_core.config.providers import route_for_program
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, StepError
from rondel_core.flow.model import CodingAgentStep, Flow
from rondel_core.flow.parts import CODING_AGENTS
from rondel_core.messages.submission import Submission
from rondel_core.planning.constant_names import nesting

_HARD_LIMITS = ("usd", "tokens", "calls")


def require_coding_agents(flow: Flow, submission: Submission, settings: Settings) -> None:
    """Refuse a budget that could not be kept, because an agent with its own sign-in is under it."""
    for line in nesting(flow):
        if not (isinstance(step := line[-1], CodingAgentStep) and step.coding_agent.login):
            continue
        budgets = [submission.budget or {}, *(vars(own) for each in line if (own := each.own_budget()))]
        budgets += [*submission.loop_budgets.values(), *(limits for _, limits in submission.parents_budgets)]
        if settings.config.budget.daily_usd is not None or any(
            each.get(name) for each in budgets for name in _HARD_LIMITS
        ):
            raise InputError(
                f"`{step.id}` uses its own sign-in, so Rondel cannot stop it at a limit of dollars, tokens or calls. "
                "Remove that budget or the daily cap, give the budget a `time`, or use a key in place of `login`.",
                code="BUDGET_NOT_ENFORCEABLE",
            )


def require_programs(flow: Flow, settings: Settings) -> None:
    for step in (line[-1] for line in nesting(flow)):
        if not isinstance(step, CodingAgentStep):
            continue
        maker = CODING_AGENTS[step.coding_agent.use]
        if shutil.which(step.coding_agent.use) is None:
            message = (
                f"`{step.id}` needs the program `{step.coding_agent.use}`. Install it with `{maker.install}`."
            )
            raise InputError(message, code="AGENT_NOT_FOUND")
        try:
            if not step.coding_agent.login:
                route_for_program(
                    step.coding_agent.model or maker.family, maker.protocol, settings, None
                ).require_usable()
        except StepError as error:
            fix = f"To use the sign-in of {maker.name} instead, set `login: true`, or give `rondel work` --login."
            raise InputError(f"{error.message} {fix}", code=error.code) from None
