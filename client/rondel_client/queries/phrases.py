"""Words for how a batch or an `optimize` went, and the commands for its branch. The terminal and the page share them."""

from __future__ import annotations

import shlex
from typing import TypeVar

from rondel_client.models import Gain, Items, Repository
from rondel_core.text import told_apart

OnABranch = TypeVar("OnABranch", Gain, Repository)


def tally(passed: int, unchecked: int, failed: int) -> str:
    """Return counts in words, such as `3 passed, 2 done, 1 did not pass`. "Done" items had no check."""
    parts = [f"{passed:,} passed"] if passed or (failed and not unchecked) else []
    parts += [f"{unchecked:,} done"] if unchecked or not parts else []
    return ", ".join(parts + ([f"{failed:,} did not pass"] if failed else []))


def outcome_of(items: Items) -> str:
    said = tally(items.passed - items.unchecked, items.unchecked, items.failed)
    if items.mean_score is None:
        return said
    some = "" if items.scored == items.passed + items.failed else f" for the {items.scored:,} that have one"
    return f"{said}, with a mean score of {told_apart(items.mean_score)[0]}{some}"


def outcome_of_gain(gain: Gain) -> str:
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


def basis_of_gain(gain: Gain) -> str:
    interval = gain.held_out or gain
    if not gain.iteration or interval.low is None or interval.high is None:
        return gain.evidence
    low, high = told_apart(interval.low, interval.high, digits=3)
    return f"The gain is between {low} and {high} (95% interval). {gain.evidence}".strip()


def with_commands(made: OnABranch) -> OnABranch:
    """Add the commands that review the branch and take it."""
    if not (made.files_changed and made.repo and made.branch and made.start_commit):
        return made
    git, branch = f"git -C {shlex.quote(made.repo)}", shlex.quote(made.branch)
    span = f"{made.start_commit[:12]} {branch}"
    # If the branch began with the user's uncommitted edits, `git merge` would refuse to touch the edited
    # files. The changes are then applied as a patch.
    take = (
        f"{git} diff-tree -p --binary {span} | {git} apply"
        if made.had_uncommitted_edits
        else f"{git} merge {branch}"
    )
    is_in_doubt = isinstance(made, Gain) and not made.improved
    return made.model_copy(update={"review": f"{git} diff {span}", "take": None if is_in_doubt else take})
