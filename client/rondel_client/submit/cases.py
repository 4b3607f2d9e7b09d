"""Checking the cases of an `optimize` before a run starts: that there are enough, and that some stay unseen."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rondel_client.submit.item_sources import StoredItems
from rondel_core.errors import InputError
from rondel_core.flow.model import Optimize
from rondel_core.flow.queries import may_change_files, uses_file_tools, with_inner_steps
from rondel_core.home_paths import expand_home
from rondel_core.languages.templates import render, root_reads
from rondel_core.messages.refs import UnsavedValues
from rondel_core.messages.skeleton import Node
from rondel_core.optimizing.cases import Split, split_cases
from rondel_repositories.checkouts import Checkout
from rondel_store.runs.values import ValuesBeforeSaving

Sources = Mapping[str, StoredItems | list[Any] | None]
"""`cases` and `held_out` as far as they are known: read from files, given as a list, or not yet known."""


def split_at_submission(loop: Optimize, node: Node, sources: Sources, values: UnsavedValues) -> Split | None:
    assert node.loop.optimize is not None
    given: dict[str, Any] = {"held_out": loop.held_out}
    for key, read in sources.items():
        if read is None:
            return None
        given[key] = ValuesBeforeSaving(values).items(read.key) if isinstance(read, StoredItems) else read
    return split_cases(**given, fields=node.loop.optimize.case_fields)


def held_out_files(
    loop: Optimize, sources: Sources, checkout: Checkout | None, names: Mapping[str, Any]
) -> list[str]:
    """The files that hold held-out cases. Raises an `InputError` if one is among the files that `propose` works on."""
    read = sources.get("held_out", sources["cases"])
    if not (loop.held_out and isinstance(read, StoredItems)):
        return []
    paths, steps = [path.resolve() for path in read.paths], list(with_inner_steps(loop.propose))
    if checkout and any(may_change_files(step) or uses_file_tools(step) for step in steps):
        top = Path(checkout.top)
        tracked, linked = (
            {top / name for name in checkout.git.paths("ls-files")},
            [top / name for name in checkout.borrowed],
        )
        for path in (each for each in paths if each in tracked or any(map(each.is_relative_to, linked))):
            raise _in_sight(path, "the repository that `propose` works in", "Move it out of the repository.")
    elif not checkout:
        for user in (user for step in steps if uses_file_tools(step) for user in step.tool_users()):
            if root_reads(user.workspace) <= names.keys():
                folder = expand_home(render(user.workspace or "", names)).resolve()
                for path in (each for each in paths if each.is_relative_to(folder)):
                    raise _in_sight(
                        path, "the folder that `propose` can read", "Move it, or set that step's `workspace`."
                    )
    return list(map(str, paths))


def _in_sight(path: Path, where: str, fix: str) -> InputError:
    return InputError(f"{path} has held-out cases, and is in {where}. {fix}", code="HELD_OUT_IN_SIGHT")
