"""Words for how a batch went. The explanation of a run, its last lines and its progress all use them."""

from __future__ import annotations

from rondel_client.models import Items
from rondel_core.text import told_apart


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
