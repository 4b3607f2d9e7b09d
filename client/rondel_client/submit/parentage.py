"""A run that is started or forked inside a step of another joins that run's bill and budget."""

from __future__ import annotations

from dataclasses import replace

from rondel_client.queries.lookup import require_run, submission_of
from rondel_client.submit.new_run import NewRun
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_core.functions import CURRENT, Parent, idempotency_key_for, step_that_started_this_thread
from rondel_core.messages.refs import NewValues
from rondel_store.db.store import Store
from rondel_store.db.transaction import Transaction
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow

_NOT_INHERITED = ("session", "parent")
_STRAY = (
    "A run was started in a thread that a function began by hand, so it is NOT on that function's bill or under "
    "its budget. Use a ThreadPoolExecutor or asyncio.to_thread, which pass the function's context on."
)


def with_parent(new: NewRun, store: Store, settings: Settings, *, is_named: bool) -> NewRun:
    invocation = CURRENT.get()
    if starter := step_that_started_this_thread():
        starter.meter.flag_bill(_STRAY)
        new = replace(new, warnings=[*new.warnings, _STRAY])
    if not (invocation or settings.get("RONDEL_GATEWAY_URL")):
        return new
    asked = [
        invocation and "".join(invocation.recorded_calls[-1:]),
        new.flow.digest(),
        new.submission.input,
        new.submission.inputs,
        *([new.original] if new.original else []),
    ]
    if (parent := enclosing_step(NewValues().add(asked), store, settings)) is None:
        return new
    with store.read() as tx:
        row = require_run(tx, parent.run_id)
        tags = {name: value for name, value in runs.tags_of(tx, row.id).items() if name not in _NOT_INHERITED}
        original = runs.get(tx, row.forked_from) if row.forked_from else None
        twin = runs.get(tx, _child_id(original, parent)) if original else None
        cut_short = _cut_short_elsewhere(tx, row, new) if is_named else None
    if cut_short:
        # The requested id belongs to another run's child, so this run gets an id as an unnamed child does.
        twin, is_named = twin or cut_short, False
    elif is_named or row.replay == "off" or not submission_of(store, row).own_code:
        twin = None
    # `twin` is the matching child of the run that the parent was forked from. Make the new run a fork of it,
    # so that its turns are reused as the parent's own calls are.
    if twin and not twin.deleted:
        new = replace(new, original=twin.id, reusable=lambda _: True)
    return replace(
        new,
        id=new.id if is_named else _child_id(row, parent),
        submission=replace(new.submission, parents_budgets=[(key, limits) for key, limits in parent.budgets]),
        tags=tags | dict(new.tags),
        started_in=parent,
    )


def enclosing_step(digest: str, store: Store, settings: Settings) -> Parent | None:
    """The step whose code is making this request, or None if no step of a run in this store is.

    `digest` tells this request apart from the other requests that the step makes.
    """
    if invocation := CURRENT.get():
        parent = invocation.meter.as_parent(digest)
    elif settings.get("RONDEL_GATEWAY_URL"):
        parent = _from_gateway(digest, settings)
    else:
        return None
    with store.read() as tx:
        row = runs.get(tx, parent.run_id)
    # If the step's run is in another store, the step's gateway bills the calls, as for any other command.
    return parent if row and row.stamp == parent.stamp else None


def _cut_short_elsewhere(tx: Transaction, parent: RunRow, new: NewRun) -> RunRow | None:
    """Return the run that already has the id of `new`, if it did part of the same work for another parent.

    That is so if a budget which it shared stopped it, or if it did not complete and `parent` is a fork of the run
    that started it. Its result must not be taken for the whole.
    """
    child = runs.get(tx, new.id)
    if child is None or child.parent_run == parent.id or child.flow_hash != new.flow.digest():
        return None
    if child.stopped_by or child.status == "completed":
        return child if child.stopped_by else None
    line: RunRow | None = parent
    while line and line.forked_from:
        if child.parent_run == line.forked_from:
            return child
        line = runs.get(tx, line.forked_from)
    return None


def _child_id(run: RunRow, parent: Parent) -> str:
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
