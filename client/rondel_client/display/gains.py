"""What an `optimize` gained, in words."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from rondel_client.models import Gain, Repository
from rondel_core.text import counted, excerpt

_FILES_SHOWN = 8


def try_line(made: Mapping[str, Any]) -> str:
    if not made["kept"]:
        return f"not kept. {excerpt(made['reason'], 160)}"
    return "kept" if made["score"] is None else f"kept, with a score of {made['score']:g}"


def gain_line(gain: Gain) -> str:
    start, score = gain.start_score, gain.score
    if not gain.improved:
        said = "no try was kept" + ("" if start is None else f", and the score stays {start:g}")
        said += "" if gain.meets_require else ". `require` still does not hold"
    elif score is None or start is None:
        said = "`require` now holds" + ("" if score is None else f", with a score of {score:g}")
    else:
        said = f"{start:g} → {score:g}" + (f" ({(score - start) / abs(start):+.1%})" if start else "")
    return f"{gain.loop}: {said}" + (
        f", on the branch {gain.branch}" if gain.improved and gain.branch else ""
    )


def taking_lines(gain: Gain | Repository) -> list[str]:
    """Return lines that say which files a run changed, and how to review and take the changes."""
    if not (gain.files_changed and gain.repo and gain.branch and gain.start_commit):
        return []
    more = " and more" if gain.files_changed > _FILES_SHOWN else ""
    lines = [f"{counted(gain.files_changed, 'file')} changed: {', '.join(gain.files[:_FILES_SHOWN])}{more}"]
    lines += [f"warning: {note}" for note in gain.notes]
    if gain.test_settings:
        lines.append(
            f"warning: These can configure tests, so read them first: {', '.join(gain.test_settings)}"
        )
    git, branch = f"git -C {shlex.quote(gain.repo)}", shlex.quote(gain.branch)
    span = f"{gain.start_commit[:12]} {branch}"
    # If the branch began with the user's uncommitted edits, `git merge` would refuse to touch the edited
    # files. The changes are then applied as a patch.
    take = (
        f"{git} diff-tree -p --binary {span} | {git} apply"
        if gain.had_uncommitted_edits
        else f"{git} merge {branch}"
    )
    return [*lines, f"Review: {git} diff {span}", f"Take:   {take}"]
