"""Comparing the batches of two runs, item by item."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rondel_client.models import Comparison, ComparisonVerdict, Difference, Item, ItemPair
from rondel_client.queries.batches import attachments_of, batch_of, contents, items_of, lower_is_better
from rondel_client.queries.billing import cost_summary
from rondel_client.queries.paired import difference
from rondel_core.errors import InputError, did_you_mean
from rondel_core.messages.codec import from_data
from rondel_core.messages.submission import Submission
from rondel_core.text import as_text, counted, excerpt, loose_name
from rondel_store.coordination import leases
from rondel_store.db.transaction import Transaction
from rondel_store.runs import progress
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

_ENOUGH_ITEMS = 30
_VERDICTS = {
    "better": "`{second}` is better than `{first}`, by more than chance.",
    "worse": "`{second}` is worse than `{first}`, by more than chance.",
    "mixed": "`{second}` is better than `{first}` on one measure and worse on another.",
    "no_clear_difference": "The difference between `{first}` and `{second}` is within what chance gives.",
    "too_few_items": "There are too few items to tell `{first}` from `{second}`.",
    "unfinished": "Neither `{first}` nor `{second}` can be called better yet.",
}


def compare(tx: Transaction, first: RunRow, second: RunRow, key: str | None, loop: str | None) -> Comparison:
    before, after = (_finished_items(tx, run, key, loop) for run in (first, second))
    pairs = [ItemPair(first=before[name], second=item) for name, item in after.items() if name in before]
    if not pairs:
        advice = (
            "Check the option `key`."
            if key
            else "If their items differ in some fields, name the one that stays, with the option `key`."
        )
        raise InputError(
            f"`{first.id}` and `{second.id}` have no finished item in common. {advice}", code="NO_ITEMS"
        )
    batches = [batch_of(tx, run.id, loop) for run in (first, second)]
    directions = {lower_is_better(tx, batch) for batch in batches}
    sign = -1 if directions == {True} else 1
    scores = [
        (a, b)
        for pair in pairs
        if (a := pair.first.score) is not None and (b := pair.second.score) is not None
    ]
    score = difference(scores) if scores and len(directions) == 1 else None
    pass_rate = difference([(not pair.first.failed, not pair.second.failed) for pair in pairs])
    lost = [sum(_is_lost(getattr(pair, side), bool(score)) for pair in pairs) for side in ("first", "second")]
    left = [batch.cap - len(ended) for batch, ended in zip(batches, (before, after), strict=True)]
    gains = [_gain(pair, sign if score else 0) for pair in pairs]
    losses = sorted((n for n, gain in enumerate(gains) if gain < (0, 0)), key=gains.__getitem__)
    verdict = discount_dropped_items(verdict_on(pass_rate, score, sign), lost, left)
    sentences = [_VERDICTS[verdict].format(first=first.id, second=second.id)]
    for run, items_left, items_lost in zip((first, second), left, lost, strict=True):
        if items_left or not run.ended:
            how = f"was cut short ({run.stop_reason})" if run.ended else "has not ended"
            sentences.append(f"`{run.id}` {how}, with {counted(items_left, 'item')} left.")
        if items_lost and score:
            sentences.append(f"In `{run.id}`, {counted(items_lost, 'item')} did not pass or had no score.")
    if not scores:
        sentences.append(
            "No item has a score in both runs, so only passing was compared. Add `score` to the `for_each`."
        )
    elif score is None:
        sentences.append("One run's scores are minimised and the other's are not, so they were not compared.")
    elif len(scores) < len(pairs):
        sentences.append(f"The scores leave out {counted(len(pairs) - len(scores), 'item')} that lacked one.")
    live = leases.live_workers(tx)
    return Comparison(
        runs=(first.id, second.id),
        loops=(batches[0].path, batches[1].path),
        verdict=verdict,
        explanation=" ".join(sentences),
        matched=len(pairs),
        unmatched=(batches[0].cap - len(pairs), batches[1].cap - len(pairs)),
        pass_rate=pass_rate,
        score=score,
        lower_is_better=sign < 0,
        wins=sum(gain > (0, 0) for gain in gains),
        losses=len(losses),
        ties=gains.count((0, 0)),
        costs=(cost_summary(tx, first.id, live), cost_summary(tx, second.id, live)),
        worse=[pairs[n] for n in losses],
    )


def verdict_on(pass_rate: Difference, score: Difference | None, sign: int = 1) -> ComparisonVerdict:
    measures = ((pass_rate, 1), (score, sign))
    rose = {(each.second - each.first) * way > 0 for each, way in measures if each and each.beyond_chance}
    if rose:
        return "mixed" if len(rose) == 2 else "better" if True in rose else "worse"
    return "too_few_items" if (score or pass_rate).items < _ENOUGH_ITEMS else "no_clear_difference"


def discount_dropped_items(
    verdict: ComparisonVerdict, lost: Sequence[int], left: Sequence[int]
) -> ComparisonVerdict:
    """Withdraw a verdict of `better` or `worse` that may come only from the items that the winner dropped.

    The verdict becomes `unfinished` if the winning run has items left, and `mixed` if that run lost more
    items than the other. For each run, `lost` counts the items that did not pass or had no score, and `left`
    counts the items that have not ended.
    """
    if verdict not in ("better", "worse"):
        return verdict
    favoured, other = (1, 0) if verdict == "better" else (0, 1)
    if left[favoured]:
        return "unfinished"
    return "mixed" if lost[favoured] > lost[other] else verdict


def _is_lost(item: Item, needs_score: bool) -> bool:
    return item.failed or (needs_score and item.score is None)


def _gain(pair: ItemPair, sign: int) -> tuple[int, float]:
    """Return how much better an item did in the second run, as (change in passing, change in score).

    The tuples sort by passing first. Any score counts as better than no score.
    """
    old, new = pair.first.score, pair.second.score
    by_passing = pair.first.failed - pair.second.failed
    if old is None or new is None:
        return by_passing, abs(sign) * ((new is not None) - (old is not None))
    return by_passing, (new - old) * sign


def _finished_items(
    tx: Transaction, run: RunRow, key: str | None, loop: str | None
) -> dict[tuple[str, int], Item]:
    """Return the run's finished items, under names by which they can be matched with another run's.

    A name is the value of the item's field `key`, or else a digest of the item's content. It is paired with a
    count from 1, which tells equal items apart by their order.
    """
    batch, values, items = batch_of(tx, run.id, loop), Values(tx, run.id), items_of(tx, run, loop)
    files = attachments_of(from_data(Submission, values.resolve(run.submission_key)), batch.id)
    names = (
        [_key_of(item, key, run.id) for item in items]
        if key
        else contents(values, batch.items_key or "", files)
    )
    ended, seen, found = progress.iterations(tx, run.id, batch.path), Counter[str](), {}
    for name, item in zip(names, items, strict=True):
        seen[name] += 1
        if key and seen[name] > 1:
            raise InputError(
                f"Several items of `{run.id}` have `{excerpt(name)}` for `{key}`. Name a field that tells them apart."
            )
        if item.index in ended:
            found[name, seen[name]] = item
    return found


def _key_of(item: Item, key: str, run_id: str) -> str:
    fields = item.input if isinstance(item.input, dict) else {}
    fitting = [key] if key in fields else [name for name in fields if loose_name(name) == loose_name(key)]
    if not fitting:
        listed = f"Its fields are: {', '.join(list(fields)[:20]) or 'none'}."
        raise InputError(
            f"Item {item.index} of `{run_id}` has no field `{key}`.{did_you_mean(key, fields)} {listed}"
        )
    return as_text(fields[fitting[0]])
