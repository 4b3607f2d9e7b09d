"""A run that is started inside a step of another joins that run's bill and budget."""

from __future__ import annotations

import threading
from dataclasses import replace

from rondel_client.queries.lookup import submission_of
from rondel_client.submit.new_run import NewRun
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_core.functions import CURRENT, FUNCTIONS, Parent, idempotency_key_for
from rondel_core.messages.refs import NewValues
from rondel_store.db.store import Store
from rondel_store.runs import runs

_NOT_INHERITED = ("session", "parent")
_STRAY = (
    "This run was started in a new thread while a durable function is running, and is NOT on that function's bill "
    "or under its budget. If it should be, give the thread your context: "
    "pool.submit(contextvars.copy_context().run, work, item), or asyncio.to_thread(work, item)."
)


def with_parent(new: NewRun, store: Store, settings: Settings, *, is_named: bool) -> NewRun:
    invocation, gateway = CURRENT.get(None), settings.get("RONDEL_GATEWAY_URL")
    if not (invocation or gateway):
        is_stray = any(
            threading.current_thread() not in known for known in list(FUNCTIONS.threads_before.values())
        )
        return replace(new, warnings=[*new.warnings, _STRAY]) if is_stray else new
    asked = [
        invocation and invocation.recorded_call,
        new.flow.digest(),
        new.submission.input,
        new.submission.inputs,
    ]
    digest = NewValues().add(asked)
    parent = invocation.meter.as_parent(digest) if invocation else _from_gateway(digest, settings)
    with store.read() as tx:
        if (row := runs.get(tx, parent.run_id)) is None or row.stamp != parent.stamp:
            return new  # It has another store, so the gateway bills its calls as the command's own.
        tags = {name: value for name, value in runs.tags_of(tx, row.id).items() if name not in _NOT_INHERITED}
        # A fork of the user's own code replays its calls, so its children reuse the original's turns too.
        original = runs.get(tx, row.forked_from) if row.forked_from and row.replay != "off" else None
        twin = original and not is_named and runs.get(tx, _child_id(original, parent))
    if twin and not twin.deleted and submission_of(store, row).own_code:
        new = replace(new, original=twin.id, reusable=lambda _: True)
    return replace(
        new,
        id=new.id if is_named else _child_id(row, parent),
        submission=replace(new.submission, parents_budgets=[(key, limits) for key, limits in parent.budgets]),
        tags=tags | dict(new.tags),
        started_in=(row.id, parent.address),
    )


def _child_id(run: runs.RunRow, parent: Parent) -> str:
    return idempotency_key_for(run.id, run.stamp, parent.place)[:12]


def _from_gateway(digest: str, settings: Settings) -> Parent:
    import httpx2

    url, key = f"{settings.get('RONDEL_GATEWAY_URL')}/parent?{digest}", settings.get("RONDEL_GATEWAY_KEY")
    try:
        return Parent(
            **httpx2.get(url, headers={"x-api-key": key or ""}, trust_env=False).raise_for_status().json()
        )
    except httpx2.HTTPError:
        message = (
            "This process was started by a metered command whose step has ended, so it can start no run."
        )
        raise UnavailableError(message, code="STEP_ENDED") from None
