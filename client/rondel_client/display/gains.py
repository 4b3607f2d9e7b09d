"""What an `optimize` gained, in words."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from rondel_client.models import Gain, Repository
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
    interval = gain.held_out or gain
    bounds = ""
    if gain.iteration and interval.low is not None and interval.high is not None:
        bounds = "The gain is between {} and {} (95% interval).".format(
            *told_apart(interval.low, interval.high, digits=3)
        )
    doubt = gain.suspect and f"suspect: {gain.suspect}"
    return list(
        filter(None, [f"{gain.loop}: {_outcome(gain)}{branch}", f"{bounds} {gain.evidence}".strip(), doubt])
    )


def _outcome(gain: Gain) -> str:
    scores, where = gain.held_out or gain, " on the held-out cases" if gain.held_out else ""
    start, score = scores.start_score, scores.score
    if not gain.iteration:
        said = "no try was kept" + (
            "" if start is None else f", and the score stays {told_apart(start)[0]}{where}"
        )
        return said + ("" if gain.meets_require else ". `require` still does not hold")
    if score is None or start is None:
        return "`require` now holds" + ("" if score is None else f", with a score of {told_apart(score)[0]}")
    before, after = told_apart(start, score)
    if gain.improved and not (gain.start_met_require or where):
        return f"`require` now holds, with a score of {after} against the start's {before}"
    if not gain.improved:
        return f"no gain could be shown. The best try scored {after} against the start's {before}{where}"
    percent = 100 * (score - start) / abs(start) if start else None
    share = "" if percent is None else f" ({percent:+.1f}%)" if abs(percent) >= 0.1 else f" ({percent:+.2g}%)"
    return f"{before} → {after}{share}{where}"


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
    is_in_doubt = isinstance(gain, Gain) and not gain.improved
    return [*lines, f"Review: {git} diff {span}", *([] if is_in_doubt else [f"Take:   {take}"])]
