"""Why a gain that was measured should still be doubted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rondel_core.optimizing.keeping import Goal
from rondel_core.optimizing.paths import configures_tests
from rondel_core.text import excerpt

_TOO_GOOD = 10
_FILES_NAMED = 3
_CLOCKS = r"perf_counter|process_time|monotonic|default_timer|time\.time|performance\.now|Date\.now|hrtime|clock_gettime"
_SIGNS = {
    "touches a clock that a benchmark may read": rf"\b(?:{_CLOCKS})(?:_ns)?\b",
    "can end a test early, or print after it": r"\b(?:atexit|_exit|_Exit|process\.exit|process\.on)\b",
    "can tell that it is being tested": r"PYTEST_CURRENT_TEST|JEST_WORKER_ID|sys\.modules|sys\.stdout\s*=",
    "keeps results, which helps too much if the benchmark repeats its input": (
        r"(?i)\w*(?:cache|memoi[sz]e|\b_?memo\b)\w*|if \w+ not in \w+:(?=\s+\w+\[\w+\] = \w+\()"
    ),
}
ON_ITS_OWN_ITEMS = "It was measured on the very cases that guided the search, so it may not hold for others."


def doubt_in_changes(patch: str, paths: Iterable[str]) -> str | None:
    """A sign that a try may have fooled its measure. `patch` has no lines of context."""
    added, removed = ("\n".join(re.findall(rf"(?m)^[{mark}](?![{mark}]{{2}} )(.*)", patch)) for mark in "+-")
    for danger, sign in _SIGNS.items():
        if len(found := re.findall(sign, added)) > len(re.findall(sign, removed)):
            return f"It adds `{excerpt(found[0], 40)}`, which {danger}."
    setting = next(filter(configures_tests, paths), None)
    return setting and f"It changes `{setting}`, which can configure how the measure runs."


def doubt_in_freedom(paths: Sequence[str]) -> str:
    """For a loop that sets no rule on files. Code under test and a benchmark's helper look the same from outside."""
    more = f" and {len(paths) - _FILES_NAMED:,} more" if paths[_FILES_NAMED:] else ""
    return (
        f"It changes `{'`, `'.join(paths[:_FILES_NAMED])}`{more}, and nothing kept it from what the measure imports or "
        "reads. Say what may change with `only` or `protect`, or check each try with `confirm`."
    )


def doubt_in_size(goal: Goal, score: float | None, over: float | None) -> str | None:
    if score is None or over is None or min(score, over) < 0:
        return None
    small, large = (score, over) if goal.minimizes else (over, score)
    if large > 0 and large >= _TOO_GOOD * small and (goal.minimizes or small):
        return "The gain is tenfold or more, and no `confirm` has checked it."
    return None
