"""What an `optimize` gained, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rondel_client.models import Gain, Repository
from rondel_client.queries.phrases import basis_of_gain, outcome_of_gain
from rondel_core.text import counted, excerpt, told_apart

_FILES_SHOWN = 8


def try_line(made: Mapping[str, Any]) -> str:
    if not made["kept"]:
        return f"not kept. {excerpt(made['reason'], 160)}"
    said = "kept" if made["score"] is None else f"kept, with a score of {told_apart(made['score'])[0]}"
    return f"{said}, but suspect. {made['suspect']}" if made.get("suspect") else said


def gain_lines(gain: Gain) -> list[str]:
    """The outcome in one line, and then what it rests on and any reason to doubt it."""
    branch = f", on the branch {gain.branch}" if gain.iteration and gain.branch else ""
    doubt = gain.suspect and f"suspect: {gain.suspect}"
    return list(filter(None, [f"{gain.loop}: {outcome_of_gain(gain)}{branch}", basis_of_gain(gain), doubt]))


def taking_lines(gain: Gain | Repository) -> list[str]:
    """Return lines that say which files a run changed, and how to review and take the changes."""
    if not gain.review:
        return []
    more = " and more" if gain.files_changed > _FILES_SHOWN else ""
    lines = [f"{counted(gain.files_changed, 'file')} changed: {', '.join(gain.files[:_FILES_SHOWN])}{more}"]
    lines += [f"warning: {note}" for note in gain.notes]
    if gain.test_settings:
        lines.append(
            f"warning: These can configure tests, so read them first: {', '.join(gain.test_settings)}"
        )
    return [*lines, f"Review: {gain.review}", *([f"Take:   {gain.take}"] if gain.take else [])]
