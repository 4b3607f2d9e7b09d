"""What a flow with `repo` has made: its branch, and what each item changed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rondel_client.models import Diff, ItemChange, Repository
from rondel_client.queries.phrases import with_commands
from rondel_client.queries.tries import files_between
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events


def repository_of(tx: Transaction, run_id: str, *, with_items: bool) -> Repository | None:
    opened = next((row.data for row in events.of_type(tx, run_id, "repository_opened") if not row.path), None)
    if opened is None:
        return None
    moved, items = (
        events.last_data(tx, run_id, "branch_moved"),
        changes_of_items(tx, run_id) if with_items else [],
    )
    return with_commands(Repository(**opened | moved, items=items))


def changes_of_items(tx: Transaction, run_id: str) -> list[ItemChange]:
    return [ItemChange(**data, path=path) for path, data in _settled(tx, run_id).items()]


def diff_of_item(tx: Transaction, run_id: str, index: int, loop: str | None) -> Diff:
    fitting = {
        str(path): data
        for address, data in _settled(tx, run_id).items()
        for path, number in Address(address).loops()
        if number == index and loop in (None, path, path.step_id)
    }
    if not fitting:
        raise InputError(
            f"The run has no item {index} that has ended and could change the files of a `repo`."
        )
    if len(fitting) > 1:
        raise InputError(f"Say which, with the option `loop`: {', '.join(fitting)}.")
    ((path, item),) = fitting.items()
    files = files_between(Path(item["clone"]), *item["compare"])
    return Diff(
        loop=path,
        iterations=[index, index],
        scores=[None, None],
        texts=["", item["summary"]],
        changes=[],
        files=files,
    )


def _settled(tx: Transaction, run_id: str) -> dict[str, dict[str, Any]]:
    """The latest record of each item, by its path. An item that failed and was then retried has two."""
    return {row.path or "": row.data for row in events.of_type(tx, run_id, "item_settled")}
