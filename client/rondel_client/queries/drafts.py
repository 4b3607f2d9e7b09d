"""A loop's iterations: what each scored and cost, and how two drafts differ word by word."""

from __future__ import annotations

import re

from rondel_client.models import Change, Diff, Iteration
from rondel_client.queries.billing import calls_by_iteration, price_of
from rondel_client.queries.lookup import error_of, require_run
from rondel_core.errors import InputError, Remedy
from rondel_core.messages.skeleton import KEEP_A_BEST
from rondel_core.text import as_text
from rondel_store import Transaction
from rondel_store.runs import progress
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.values import Values


def iterations_of(tx: Transaction, run_id: str, name: str | None) -> list[Iteration]:
    loop = loop_meant(progress.loops_named(tx, run_id, name), name, "loop, so it has no iterations")
    ended, calls = progress.iterations(tx, run_id, loop.path), calls_by_iteration(tx, run_id, loop.path)
    values = None if require_run(tx, run_id).deleted else Values(tx, run_id)
    errors = {
        number: error.message for number, row in ended.items() if (error := error_of(values, row.failure))
    }
    return [
        Iteration(
            iteration=number,
            ended=number in ended
            or (loop.kind == "talk" and (number < loop.iterations or bool(loop.stop_reason))),
            score=ended[number].score if number in ended else None,
            best=loop.kind in KEEP_A_BEST and number == loop.best_iteration,
            calls=len(calls[number]),
            usd=price_of(calls[number]),
            error=errors.get(number),
        )
        for number in range(1, loop.iterations + 1)
    ]


def loop_meant(loops: list[LoopRow], name: str | None, lack: str) -> LoopRow:
    outermost = [each for each in loops if not each.path.is_in_loop] or loops
    fitting = outermost if name is None else [each for each in loops if name in (each.id, each.path)]
    if len(fitting) != 1:
        paths = ", ".join(each.path for each in loops[:10])
        raise InputError(
            f"Say which, with the option `loop`: {paths}." if loops else f"The run has no {lack}."
        )
    return fitting[0]


def loop_with_drafts(tx: Transaction, run_id: str, name: str | None) -> LoopRow:
    loops = [each for each in progress.loops_named(tx, run_id, name) if each.kind in KEEP_A_BEST]
    return loop_meant(loops, name, "`repeat` or `optimize`, so it has no drafts")


def diff_of(tx: Transaction, run_id: str, path: str, first: int | str, second: int | str) -> Diff:
    texts, scores = [], []
    for number in (first, second):
        is_number = re.fullmatch("[0-9]{1,9}", str(number))
        if not is_number or (row := progress.iteration(tx, run_id, path, int(number))) is None:
            raise InputError(
                f"`{path}` has no finished iteration {number}.",
                remedy=Remedy("{} shows how many ran.", "status", run_id),
            )
        texts.append(as_text(Values(tx, run_id).resolve(row.value_ref)))
        scores.append(row.score)
    numbers = [int(first), int(second)]
    return Diff(loop=path, iterations=numbers, scores=scores, texts=texts, changes=changes_between(*texts))


def changes_between(old: str, new: str) -> list[Change]:
    from rondel_core.word_diff import word_diff  # Its library is slow to load.

    return [Change(kind=kind, text=text) for kind, text in word_diff(old, new)]
