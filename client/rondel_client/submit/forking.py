"""Preparing a fork: from the original run and the fork's options to a `NewRun` that is ready to store."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from rondel_client.models import Item
from rondel_client.queries.batches import batch_of, items_of
from rondel_client.queries.lookup import require_run, submission_of
from rondel_client.queries.provider_batches import require_no_open_batch
from rondel_client.queries.status import summary_of
from rondel_client.submit.new_run import NewRun, require_replies_to_drop
from rondel_client.submit.preparing import (
    OpenedFlow,
    RunOptions,
    prepare_run,
    receivers,
    require_known_options,
    run_budget,
)
from rondel_core.address import Address
from rondel_core.billing.economy import Asked, economy_option
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, did_you_mean
from rondel_core.flow.model import Flow, OptimizeStep, Step
from rondel_core.flow.queries import has_a_repository, walk
from rondel_core.messages.refs import NewValues
from rondel_core.messages.skeleton import Node
from rondel_core.messages.submission import Submission
from rondel_core.optimizing.paths import is_in, sample_around
from rondel_core.text import counted
from rondel_core.units import duration_option
from rondel_formats.flows.loading import FlowSource, RepoEdit
from rondel_store import Store, Transaction
from rondel_store.runs import exchanges, forks, runs
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values


class ForkOptions(TypedDict, total=False):
    after_iteration: int | None
    """Reuse no iteration past this one."""
    max_iterations: int | None
    loop: str | None
    """The id of the loop that the other options mean, if the flow has several."""
    redo: str | Sequence[int] | None
    """`failed`, or the indexes of the items to do again from scratch."""
    limit: int | None
    max_usd: float | None
    max_calls: int | None
    max_wait: str | float | None
    economy: str | float | None
    """Unless this or the flow sets one, the fork has the original's deadline."""
    loop_max_usd: float | None
    loop_max_calls: int | None
    """`loop_max_usd` and `loop_max_calls` replace the limits in the loop's own `budget`."""
    drop_last: int | None
    """For the user's own code: ask again for this many of its last replies."""
    model: str | None
    """The model for the turns that are not reused."""
    flow: FlowSource | None
    id: str | None
    tags: Mapping[str, str] | None
    """Tags to add to the original's tags."""
    notify: Sequence[str] | None
    """The receivers to notify, in place of the original's."""


OpenEdited = Callable[[FlowSource, Sequence[str], None, RepoEdit | None], OpenedFlow]
"""Opens an edited flow, given the modules that the original was started with."""


def prepare_fork(
    store: Store, settings: Settings, run_id: str, options: ForkOptions, open_edited: OpenEdited
) -> NewRun:
    require_known_options(options, ForkOptions, "a fork")
    with store.read() as tx:
        original, tags = require_run(tx, run_id), runs.tags_of(tx, run_id) | dict(options.get("tags") or {})
    before = submission_of(store, original)
    new = NewRun(Flow.model_validate(before.flow), before, NewValues(), tags=tags)
    if before.own_code and (options.get("model") or options.get("flow")):
        raise InputError(
            "This run's own code chooses its models and its steps. Change them there, and fork with neither."
        )
    if (source := options.get("flow")) is not None:
        # The original may have got its `repo` from an option. Without one, the fork would edit the user's own files.
        repo = (lambda written: written or before.flow["repo"]) if new.flow.repo else None
        edited = open_edited(source, before.app.modules if before.app else (), None, repo)
        new = _with_edited_flow(store, settings, run_id, new, edited)
    if (dropped := options.get("drop_last")) is not None:
        with store.read() as tx:
            offered = exchanges.offers_to_a_fork(tx, run_id, lambda _: True)
            open_steps = exchanges.unfinished_steps(tx, run_id)
        require_replies_to_drop(
            dropped,
            sum(bool(each.model and (before.own_code or each.address in open_steps)) for each in offered),
        )
    submission = replace(
        new.submission,
        model=options.get("model") or before.model,
        budget=run_budget(new.submission.budget, options.get("max_usd"), options.get("max_calls")),
        origin=before.origin or run_id,
        carried=before.carried,
        reuse=before.reuse,
        parents_budgets=[],
        redone=f"{options.get('after_iteration')} {options.get('redo')}" + (f" {dropped}" if dropped else ""),
        local_turns=settings.local_turns,
        limit=options.get("limit") or (before.limit if options.get("redo") else None),
    )
    after, cap = options.get("after_iteration"), options.get("max_iterations")
    if (after or 0) < 0 or (cap is not None and cap < 1):
        raise InputError("`after_iteration` is 0 or more, and `max_iterations` 1 or more.")
    loops = _loops_meant(submission.plan, options.get("loop")) if after is not None or cap is not None else []
    for loop in loops:
        loop.loop.cap = cap or loop.loop.cap
    if limits := run_budget(None, options.get("loop_max_usd"), options.get("loop_max_calls")):
        submission = _with_loop_limits(submission, options.get("loop"), limits)
    with store.read() as tx:
        rejections = forks.final_rejections(tx, run_id)
        unfinished = _unfinished_samples(forks.recorded(tx, run_id)) if has_a_repository(new.flow) else set()
    chosen: dict[str, Any] = {"id": options["id"]} if options.get("id") else {}
    chosen["max_wait"] = (
        original.max_wait if (wait := options.get("max_wait")) is None else duration_option("max_wait", wait)
    )
    chosen["economy"] = _economy_of_fork(store, original, new, options.get("economy"))
    chosen["drop_last"] = dropped or 0
    chosen["compacts"] = bool(original.compacts)
    if before.limit and not submission.limit:
        new.warnings.append(
            f"The original had a limit of {counted(before.limit, 'item')}. The fork has none, and pays for all the rest"
            + (f" that `{before.reuse}` did not answer." if before.reuse else ".")
        )
    notify = options.get("notify")
    chosen["notify"] = (original.notify or []) if notify is None else receivers(notify, settings)
    redone: set[tuple[Address, int]] = set()
    if (redo := options.get("redo")) is not None:
        with store.read() as tx:
            for path in _batches_meant(tx, original, options.get("loop"), every=redo == "failed"):
                redone |= {(Address(path), number) for number in _numbers(redo, items_of(tx, original, path))}
        chosen["keeps_failures"] = True

    def reusable(address: Address) -> bool:
        around = set(address.loops())
        is_late = after is not None and any(loop.step_id == loops[0].id and n > after for loop, n in around)
        # Both sides of a last comparison must come from one model, or the change of model would pass for a gain.
        is_late |= is_in("last", address) and submission.model != before.model
        return not (
            is_late or address in rejections or around & redone or sample_around(address) in unfinished
        )

    # A fork with another model or other inputs may be meant to cure the tries that failed.
    is_alike = (submission.model, submission.inputs) == (before.model, before.inputs)
    earlier = _searches(Flow.model_validate(before.flow)) if is_alike or after is not None else []
    chosen["same_searches"] = frozenset(search[0] for search in _searches(new.flow) if search in earlier)
    return replace(new, submission=submission, original=run_id, reusable=reusable, **chosen)


def _economy_of_fork(store: Store, original: RunRow, new: NewRun, given: str | float | None) -> Asked | None:
    with store.read() as tx:
        require_no_open_batch(tx, original.id, "a fork")
        now = tx.now
    if asked := economy_option(new.flow.economy if given is None else given):
        return asked
    if (economy := original.economy) is None:
        return None
    if economy.until <= now and economy.seconds:
        new.warnings.append(
            "The original's `economy` has run out, so the fork pays the usual price. Give it one of its own to pay less."
        )
    return Asked(original.economy_given or "", economy.seconds, economy.until - now)


def _searches(flow: Flow) -> list[tuple[str, list[Step], list[str | None]]]:
    return [
        (step.id, step.children(), [each.model for each in around])
        for step, around in walk(flow)
        if isinstance(step, OptimizeStep)
    ]


def _unfinished_samples(results: list[forks.ResultRow]) -> set[Address]:
    """The addresses of the `optimize` samples that the original began but did not score.

    A fork does these again from the start. Their remaining steps may need files that the earlier steps built,
    which exist only in the original's copy of the repository.
    """
    scored = {
        row.address.path
        for row in results
        if row.address.part.endswith(("score", "confirm")) and row.state == "done"
    }
    return {sample for row in results if (sample := sample_around(row.address))} - scored


def _with_edited_flow(
    store: Store, settings: Settings, run_id: str, original: NewRun, edited: OpenedFlow
) -> NewRun:
    before, flow = original.submission, edited.checked.flow
    with store.read() as tx:
        given, input = Values(tx, run_id).restored(before.inputs), Values(tx, run_id).restored(before.input)
    # Keep only the variables that differed from the old defaults, so that the edited flow's defaults apply.
    kept = {
        name: value
        for name, value in given.items()
        if value != original.flow.inputs.get(name)
        and name in (*flow.inputs, *flow.optional, *edited.variables)
    }
    new = prepare_run(
        edited, settings, input, RunOptions(variables=kept, model=before.model, tags=original.tags)
    )
    budget = (before.budget or {}) | (new.submission.budget or {})
    return replace(new, submission=replace(new.submission, budget=budget))


def _numbers(redo: str | Sequence[int], items: list[Item]) -> set[int]:
    if redo == "failed":
        return {item.index for item in items if item.failed}
    numbers: set[int] = set()
    for part in redo.split(",") if isinstance(redo, str) else map(str, redo):
        found = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= len(items):
            raise InputError(
                f"`redo` takes `failed`, or indexes from 1 to {len(items)} such as 3,17-20. It got `{part}`."
            )
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


def _loops_meant(plan: Node, name: str | None) -> list[Node]:
    loops = [node for node in plan.descendants() if node.kind in ("repeat", "optimize", "talk")]
    ids = sorted({loop.id for loop in loops})
    if name is None and len(ids) == 1:
        return loops
    if name not in ids:
        choices = f"Say which, with the option `loop`: {', '.join(ids)}." if ids else "This flow has none."
        raise InputError(
            f"An iteration belongs to one `repeat`, `optimize` or `talk`.{did_you_mean(name or '', ids)} {choices}"
        )
    return [loop for loop in loops if loop.id == name]


def _with_loop_limits(submission: Submission, name: str | None, limits: dict[str, Any]) -> Submission:
    able = [node for node in submission.plan.descendants() if node.kind in ("repeat", "optimize", "flow")]
    budgeted = [node for node in able if node.budgeted]
    meant = [node for node in able if node.id == name] if name else budgeted or able
    if len({node.id for node in meant}) != 1:
        ids = ", ".join(dict.fromkeys(node.id for node in budgeted or able))
        choices = f"Say which, with the option `loop`: {ids}." if ids else "This flow has none."
        raise InputError(f"A loop's budget belongs to one `repeat`, `optimize` or `flow` step. {choices}")
    budgets = dict(submission.loop_budgets)
    for node in meant:
        node.budgeted = True
        budgets[str(node.index)] = budgets.get(str(node.index), {}) | limits
    return replace(submission, loop_budgets=budgets)


def _batches_meant(tx: Transaction, run: RunRow, name: str | None, *, every: bool) -> list[str]:
    """The paths of the `for_each` loops that `name` matches.

    If it matches none, the paths of all the run's batches with `every`, and otherwise of the last batch.
    """
    batches = [loop for loop in summary_of(tx, run, set()).loops if loop.items]
    named = [loop.path for loop in batches if name in (loop.id, loop.path)]
    return named or ([loop.path for loop in batches] if every else []) or [batch_of(tx, run.id).path]
