"""The tries of an `optimize`: what became of each, what was gained, and how two differ."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rondel_client.models import Diff, FileDiff, Gain, Try
from rondel_client.queries.billing import price_of
from rondel_client.queries.drafts import changes_between, loop_meant
from rondel_client.queries.phrases import basis_of_gain, outcome_of_gain, with_commands
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.messages.results import FunctionResult
from rondel_core.optimizing.paths import part_at, try_at
from rondel_core.redaction import redact_content
from rondel_core.text import as_text, encodable, excerpt
from rondel_repositories.git import Git
from rondel_store.billing import ledger
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, progress, results
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.values import Values

_MOST_SAMPLES = 100


def optimize_meant(tx: Transaction, run_id: str, name: str | None) -> LoopRow:
    loops = [each for each in progress.loops_named(tx, run_id, name) if each.kind == "optimize"]
    return loop_meant(loops, name, "`optimize`, so it has no tries")


def tries_of(tx: Transaction, run_id: str, name: str | None) -> list[Try]:
    loop = optimize_meant(tx, run_id, name).path
    return [
        Try(**made, usd=price_of(ledger.summed_prices(tx, run_id, path_of_try(loop, made))))
        for made in records(tx, run_id, "try_ended", loop)
    ]


def path_of_try(loop: Address, made: Mapping[str, Any]) -> Address:
    return (
        try_at(loop.iteration(made["iteration"]), made["candidate"])
        if made["iteration"]
        else loop.iteration(0)
    )


def _latest_gains(tx: Transaction, run_id: str) -> dict[str, dict[str, Any]]:
    latest = {row.path or "": row.data for row in events.of_type(tx, run_id, "best_changed")}
    for row in events.of_type(tx, run_id, "gain_checked"):
        latest[row.path or ""] |= row.data
    return latest


def gain_in_a_word(tx: Transaction, loop: LoopRow) -> str | None:
    if loop.kind != "optimize" or not (gain := _latest_gains(tx, loop.run_id).get(loop.path)):
        return None
    return "not_shown" if not gain["improved"] else "suspect" if gain.get("suspect") else "improved"


def gains_of(tx: Transaction, run_id: str) -> list[Gain]:
    notes = {row.path: row.data["notes"] for row in events.of_type(tx, run_id, "repository_opened")}
    gains = (
        Gain(
            **data,
            loop=path,
            notes=notes.get(path, []),
            start_samples=_start_samples(tx, run_id, Address(path)),
        )
        for path, data in _latest_gains(tx, run_id).items()
    )
    return [with_commands(gain.model_copy(update={"explanation": _explained(gain)})) for gain in gains]


def _explained(gain: Gain) -> str:
    outcome = outcome_of_gain(gain)
    return f"{outcome[0].upper()}{outcome[1:]}. {basis_of_gain(gain)}".strip()


def _start_samples(tx: Transaction, run_id: str, loop: Address) -> list[float]:
    paths = [part_at(loop.iteration(0), "sample", number) for number in range(1, _MOST_SAMPLES + 1)]
    return [score for score in scores_at(tx, run_id, paths).values() if score is not None]


def scores_at(tx: Transaction, run_id: str, paths: Sequence[Address]) -> dict[Address, float | None]:
    """The score of each of these runs of `measure` that has ended."""
    found = results.among(tx, run_id, [path.with_part("score") for path in paths], FunctionResult)
    scores = {address.path: result.variables.get("score") for address, result in found.items()}
    return {path: score if isinstance(score, int | float) else None for path, score in scores.items()}


def diff_of_tries(tx: Transaction, run_id: str, loop: str, first: int | str, second: int | str) -> Diff:
    starts, tries = records(tx, run_id, "best_changed", loop)[:1], records(tx, run_id, "try_ended", loop)
    known = [*(start | {"commit": start.get("start_commit"), "candidate": 1} for start in starts), *tries]
    old, new = (try_named(str(name), known) for name in (first, second))
    for name, made in ((first, old), (second, new)):
        if not (made["commit"] or made.get("draft")):
            raise InputError(f"The try {name} left nothing to compare. {excerpt(made['reason'], 200)}")
    both: dict[str, Any] = {key: [old[key[:-1]], new[key[:-1]]] for key in ("iterations", "scores")}
    if old["commit"]:
        files = files_between(Path(starts[0]["clone"]), old["commit"], new["commit"])
        return Diff(
            loop=loop, **both, texts=[old.get("summary", ""), new.get("summary", "")], changes=[], files=files
        )
    texts = [as_text(Values(tx, run_id).resolve(made["draft"])) for made in (old, new)]
    return Diff(loop=loop, **both, texts=texts, changes=changes_between(*texts))


def records(tx: Transaction, run_id: str, kind: str, loop: str) -> list[dict[str, Any]]:
    return [row.data for row in events.of_type(tx, run_id, kind) if row.path == loop]


def try_named(name: str, known: list[dict[str, Any]]) -> dict[str, Any]:
    """Find the try named `ITERATION.CANDIDATE`, such as `2.1`, among the `known` tries.

    An iteration's number alone means the try that the iteration kept, or else its first try.
    """
    iteration, _, candidate = name.partition(".")
    fitting = [
        made
        for made in known
        if str(made["iteration"]) == iteration and candidate in ("", str(made["candidate"]))
    ]
    if not fitting:
        raise InputError(
            f"There is no try `{excerpt(name, 20)}`. Write ITERATION.CANDIDATE, such as 2.1, or 0 for the start.",
        )
    return max(fitting, key=lambda each: each.get("kept", False))


def files_between(clone: Path, old: str, new: str) -> list[FileDiff]:
    if not clone.is_dir():
        raise InputError(f"The files are in {clone}, on the host that ran them. Compare them there.")
    git = Git(clone, {"GIT_DIR": str(clone)})
    paths = git.paths("diff-tree", "-r", "--name-only", old, new)
    patches: dict[str, str] = defaultdict(str)
    # A file that became a link has two patches under one heading.
    for patch in re.split(r"(?m)^(?=diff --git )", git("diff-tree", "--patch", old, new) + "\n")[1:]:
        patches[patch.partition("\n")[0]] += patch
    return [
        FileDiff(path=encodable(path), patch=redact_content(encodable(patch)))
        for path, patch in zip(paths, patches.values(), strict=True)
    ]
