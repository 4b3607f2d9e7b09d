"""A loop's iterations: what each scored and cost, and how two drafts differ word by word."""

from __future__ import annotations

from rondel_client.models import Change, Diff, Iteration
from rondel_client.queries.billing import calls_by_iteration, price_of
from rondel_core.errors import InputError, Remedy
from rondel_core.text import as_text
from rondel_store import Transaction
from rondel_store.runs import progress
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.values import Values


def iterations_of(tx: Transaction, run_id: str, name: str | None) -> list[Iteration]:
    loop = _loop_meant(progress.latest_loops(tx, run_id), name, "loop, so it has no iterations")
    ended, calls = progress.iterations(tx, run_id, loop.path), calls_by_iteration(tx, run_id, loop.path)
    return [
        Iteration(
            iteration=number,
            ended=number in ended
            or (loop.kind == "talk" and (number < loop.iterations or bool(loop.stop_reason))),
            score=ended[number].score if number in ended else None,
            best=loop.kind == "repeat" and number == loop.best_iteration,
            calls=len(calls[number]),
            usd=price_of(calls[number]),
        )
        for number in range(1, loop.iterations + 1)
    ]


def _loop_meant(loops: list[LoopRow], name: str | None, lack: str) -> LoopRow:
    outermost = [each for each in loops if not each.path.is_in_loop] or loops
    fitting = outermost if name is None else [each for each in loops if name in (each.id, each.path)]
    if len(fitting) != 1:
        paths = ", ".join(each.path for each in loops[:10])
        raise InputError(
            f"Say which, with the option `loop`: {paths}." if loops else f"The run has no {lack}."
        )
    return fitting[0]


def diff_of(tx: Transaction, run_id: str, first: int, second: int, loop: str | None) -> Diff:
    repeats = [each for each in progress.latest_loops(tx, run_id) if each.kind == "repeat"]
    path = _loop_meant(repeats, loop, "`repeat`, so it has no drafts").path
    texts, scores = [], []
    for number in (first, second):
        if (row := progress.iteration(tx, run_id, path, number)) is None:
            raise InputError(
                f"`{path}` has no finished iteration {number}.",
                remedy=Remedy("{} shows how many ran.", "status", run_id),
            )
        texts.append(as_text(Values(tx, run_id).resolve(row.value_ref)))
        scores.append(row.score)
    from rondel_client.queries.word_diff import word_diff  # Its library is slow to load.

    changes = [Change(kind=kind, text=text) for kind, text in word_diff(*texts)]
    return Diff(loop=path, iterations=[first, second], scores=scores, texts=texts, changes=changes)
