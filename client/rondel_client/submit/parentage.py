"""A run that is started inside a step of another joins that run's bill and budget."""

from __future__ import annotations

from dataclasses import replace

from rondel_client.submit.new_run import NewRun
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_core.functions import CURRENT, Parent
from rondel_core.messages.refs import NewValues
from rondel_store.db.store import Store
from rondel_store.runs import runs

_NOT_INHERITED = ("session", "parent")


def with_parent(new: NewRun, store: Store, settings: Settings, *, is_named: bool) -> NewRun:
    invocation, gateway = CURRENT.get(None), settings.get("RONDEL_GATEWAY_URL")
    if not (invocation or gateway):
        return new
    asked = [invocation and invocation.key, new.flow.digest(), new.submission.input, new.submission.inputs]
    digest = NewValues().add(asked)
    parent = invocation.meter.as_parent(digest) if invocation else _from_gateway(digest, settings)
    with store.read() as tx:
        if (row := runs.get(tx, parent.run_id)) is None or row.stamp != parent.stamp:
            return new  # It has another store, so the gateway bills its calls as the command's own.
        tags = {name: value for name, value in runs.tags_of(tx, row.id).items() if name not in _NOT_INHERITED}
    return replace(
        new,
        id=new.id if is_named else parent.child_id,
        submission=replace(new.submission, parents_budgets=[(key, limits) for key, limits in parent.budgets]),
        tags=tags | dict(new.tags),
        started_in=(row.id, parent.address),
    )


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
