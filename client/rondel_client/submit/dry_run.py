"""What a run would work on, with nothing stored or sent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

from rondel_client.models import BatchPreview, DryRun, Estimate
from rondel_client.queries.batches import attachments_of, contents
from rondel_client.queries.lookup import require_run, submission_of
from rondel_client.submit.item_sources import final_values, known_list
from rondel_client.submit.new_run import NewRun
from rondel_core.config.settings import Settings
from rondel_core.flow.difference import first_difference
from rondel_core.flow.model import ForEachStep, Step
from rondel_core.messages import refs
from rondel_core.messages.submission import Submission
from rondel_core.planning.constant_names import nesting
from rondel_core.text import as_text, counted, excerpt
from rondel_store import Store
from rondel_store.db.transaction import Transaction
from rondel_store.runs import progress
from rondel_store.runs.values import Values, ValuesBeforeSaving

_NOT_IN_A_REQUEST = (
    "name",
    "file",
    "files",
    "sheet",
    "hidden_rows",
    "summary_rows",
    "score",
    "concurrency",
    "budget",
    "description",
)


def dry_run(store: Store, settings: Settings, new: NewRun) -> DryRun:
    source, before = new.submission.reuse, None
    if source:
        with store.read() as tx:
            run = require_run(tx, source)
        before = submission_of(store, run)
    batches, sentences, lists = [], [], {}
    for index, line in enumerate(nesting(new.flow)):
        if isinstance(step := line[-1], ForEachStep) and not any(
            isinstance(s, ForEachStep) for s in line[:-1]
        ):
            if (listed := _listed(new, index, line, step)) is None:
                sentences.append(f"The items of `{step.id}` are not known until the run gets there.")
                continue
            with store.read() as tx:
                earlier = _done_before(tx, source, before, step.id) if source and before else None
            batches.append(batch := _preview(new, step.id, *listed, earlier))
            sentences += _described(batch, source)
            lists[id(step)] = listed[0], batch.items
    change = _change(before, new.submission) if before else None
    if change:
        sentences.append(f"Since `{source}`, {change}. Each request that this changes is paid for again.")
    found = _estimate(new, lists, settings)
    return DryRun(
        flow=new.flow.name,
        estimate=found,
        batches=batches,
        change=change,
        warnings=new.warnings,
        explanation="\n".join(
            [
                *(sentences or ["The flow has no `for_each`."]),
                _in_words(found, (new.submission.budget or {}).get("usd")),
                "Nothing was sent.",
            ]
        ),
    )


def _estimate(new: NewRun, lists: dict[int, tuple[str, int]], settings: Settings) -> Estimate:
    from rondel_client.submit.estimate import estimate

    values = ValuesBeforeSaving(new.values)

    def items_of(step: Step) -> Iterator[Any] | None:
        return islice(values.items(found[0]), found[1]) if (found := lists.get(id(step))) else None

    return estimate(
        new, values.resolve(new.submission.inputs | {"input": new.submission.input}), items_of, settings
    )


def _in_words(found: Estimate, budget: float | None) -> str:
    least, most = found.least_usd, found.most_usd
    if most is not None:
        said = f"It can cost {f'from ${least.normalize():f} to' if least else 'up to'} ${most.normalize():f}."
        if budget is not None and most >= Decimal(str(budget)):
            return f"{said} That is its budget."
        return (
            f"{said} That is a bound, and no forecast: a prompt or a reply of unknown size counts as the whole context."
            if most
            else said
        )
    said = f"It costs at least ${least.normalize():f}, and the most" if least else "The most that it can cost"
    return f"{said} cannot be known before it runs. A budget in dollars would bound it."


def _listed(new: NewRun, index: int, line: tuple[Step, ...], step: ForEachStep) -> tuple[str, int] | None:
    """The key and the length of the loop's list of items, or None if the list is not known before the run."""
    submission, over = new.submission, step.for_each.over
    if over is None:
        return submission.files[str(index)]
    if any(each.kind == "flow" for each in line):
        return None
    given = ValuesBeforeSaving(new.values).resolve(submission.inputs | {"input": submission.input})
    items = known_list(over, final_values(new.flow, line, given))
    return None if items is None else new.values.add_items(items)


def _done_before(tx: Transaction, run_id: str, submission: Submission, step_id: str) -> Counter[str]:
    done: Counter[str] = Counter()
    for loop in (each for each in progress.batches(tx, run_id) if each.id == step_id and each.items_key):
        ended = progress.iterations(tx, run_id, loop.path)
        found = contents(Values(tx, run_id), loop.items_key or "", attachments_of(submission, step_id))
        done.update(
            each for number, each in enumerate(found, 1) if number in ended and not ended[number].failure
        )
    return done


def _preview(
    new: NewRun, step_id: str, key: str, available: int, earlier: Counter[str] | None
) -> BatchPreview:
    values, count = ValuesBeforeSaving(new.values), min(available, new.submission.limit or available)
    first, last = (values.resolve([refs.ITEM, key, n]) if count else None for n in (0, count - 1))
    now = Counter(islice(contents(values, key, attachments_of(new.submission, step_id)), count))
    new_items = None if earlier is None else (now - earlier).total()
    return BatchPreview(loop=step_id, items=count, available=available, first=first, last=last, new=new_items)


def _described(batch: BatchPreview, source: str | None) -> Iterator[str]:
    of_all = f" of {batch.available:,}" if batch.available > batch.items else ""
    since = "" if batch.new is None else f", {batch.new:,} new or changed since `{source}`"
    yield f"`{batch.loop}`: {counted(batch.items, 'item')}{of_all}{since}."
    for name, item in (("first", batch.first), ("last", batch.last))[: batch.items]:
        if isinstance(item, dict):
            item = {key: excerpt(as_text(part), 60) or part for key, part in item.items()}
        yield f"  {name}: {excerpt(as_text(item), 600)}"


def _change(before: Submission, now: Submission) -> str | None:
    if change := first_difference(_requests_in(before.flow), _requests_in(now.flow)):
        return change
    if (before.model, before.default_model) != (now.model, now.default_model):
        return "the model has changed"
    if before.attached != now.attached:
        return "an attached file has changed"
    given, earlier = now.inputs | {"input": now.input}, before.inputs | {"input": before.input}
    in_requests = {name for node in now.plan.descendants() for name in node.reads}
    changed = [name for name in given if name in in_requests and given[name] != earlier.get(name)]
    return f"`{changed[0]}` has changed" if changed else None


def _requests_in(data: Any) -> Any:
    if isinstance(data, list):
        return [_requests_in(part) for part in data]
    if isinstance(data, dict):
        left_out = _NOT_IN_A_REQUEST if "steps" in data else ()
        return {key: _requests_in(part) for key, part in data.items() if key not in left_out}
    return data
