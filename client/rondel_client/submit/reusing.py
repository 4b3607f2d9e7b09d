"""A run that takes answers from an earlier one."""

from __future__ import annotations

from dataclasses import replace

from rondel_client.queries.lookup import require_run, require_text, submission_of
from rondel_client.queries.provider_batches import require_no_open_batch
from rondel_client.submit.new_run import NewRun
from rondel_core.config.providers import route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError
from rondel_core.flow.model import ApprovalStep, CallStep, CodingAgentStep, ShellStep
from rondel_core.flow.queries import walk
from rondel_store import Store
from rondel_store.billing import ledger


def reusing(new: NewRun, store: Store, settings: Settings, source: str) -> NewRun:
    with store.read() as tx:
        run = require_text(require_run(tx, source))
        if run.id != new.id:
            require_no_open_batch(tx, source, "a run that reuses it")
        servers = ledger.servers_of(tx, source)
    if submission_of(store, run).own_code:
        raise InputError(
            f"`{source}` ran a program's own calls, which a flow cannot reuse. Name a run of a flow."
        )
    warnings = list(new.warnings)
    if not run.ended and run.id != new.id:
        warnings.append(f"`{source}` has not ended. Only the answers that it has now are reused.")
    for model, before in servers:
        if (now := route_for(model, settings).server) != before:
            warnings.append(
                f"`{source}` reached `{model}` at {before}, and that name now goes to {now}. "
                "The reused answers are the old server's. Leave `reuse` out to ask the new one."
            )
    if again := [
        step.id
        for step, _ in walk(new.flow)
        if isinstance(step, ShellStep | CallStep | CodingAgentStep | ApprovalStep)
        or any(user.tools for user in step.tool_users())
    ]:
        warnings.append(
            "Only models' answers are reused. Commands, functions, tools and approvals happen again for every item, "
            f"and any calls that they make are paid for: {', '.join(dict.fromkeys(again))}."
        )
    return replace(new, submission=replace(new.submission, reuse=source), warnings=warnings)
