"""Which of a program's functions a run may use, when the program has changed since the run began.

A run keeps the flow that it began with, and finds its functions by name. Most names come from the user's own
function, as in `clean:step`. Others say only where the function stands, as in `lambda_2:step` or
`repeat:until1`. After an edit, such a name could lead to another function, so it is trusted only while the
flow has the same shape.
"""

from __future__ import annotations

import re
from collections import defaultdict

from rondel_core.flow.model import Flow, PromptStep
from rondel_core.flow.queries import functions_of, walk

_NUMBERS = re.compile(r"_\d+(?=[:.]|$)|(?<=until)\d+$|(?<=evaluator)\d+$")


def names_that_bind(stored: Flow, today: Flow) -> set[str]:
    """The names of the stored flow's functions that mean the same function in today's flow."""
    before, now = _shape(stored), _shape(today)
    if before == now:
        return set(before)
    alike_before, alike_now = _alike(before), _alike(now)
    return {
        names[0]
        for family, names in alike_before.items()
        if len(names) == 1 and names == alike_now.get(family) and not family.startswith("lambda:")
    }


def _shape(flow: Flow) -> list[str]:
    """The flow's functions and the ids of its prompts, in order. No wording or setting is part of it."""
    return [
        name
        for step, _ in walk(flow)
        for name in (*([step.id] if isinstance(step, PromptStep) else []), *functions_of(step))
    ]


def _alike(names: list[str]) -> dict[str, list[str]]:
    """Group the names that only a number tells apart."""
    families = defaultdict(list)
    for name in dict.fromkeys(names):
        families[_NUMBERS.sub("", name)].append(name)
    return families
