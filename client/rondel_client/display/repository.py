"""What a flow with `repo` has made, in words."""

from __future__ import annotations

import textwrap

from rondel_client.display.gains import taking_lines
from rondel_client.models import ItemChange, RunStatus
from rondel_core.text import counted, excerpt

_MOST_ITEMS = 30
_LINES_OF_A_REASON = 6


def item_line(item: ItemChange) -> str:
    held = " (the check held before it too)" if item.passed and item.check_held_before else ""
    return f"{'done ' if item.passed else 'stuck'} {item.index}. {excerpt(item.title, 80)}{held}"


def repository_lines(run: RunStatus) -> list[str]:
    if (made := run.repository) is None:
        return []
    lines, stuck = [], [each for each in made.items if not each.passed]
    shown = made.items if len(made.items) <= _MOST_ITEMS else stuck[:_MOST_ITEMS]
    for item in shown:
        lines.append(item_line(item))
        first, *rest = (item.reason or "").splitlines() or [""]
        if first:
            lines.append(textwrap.indent("\n".join([first, *rest[-_LINES_OF_A_REASON:]]), " " * 6))
    if len(shown) < len(made.items):
        lines.append(f"`rondel items {run.id}` lists the other {len(made.items) - len(shown):,}.")
    if stuck:
        lines.append(f"What a stuck one tried: rondel diff {run.id} --item {stuck[0].index}")
    if made.branch is None:
        return [*lines, "Nothing was committed, so there is no branch."] if run.ended_at else lines
    return [*lines, f"{counted(made.commits, 'commit')} on the branch {made.branch}", *taking_lines(made)]
