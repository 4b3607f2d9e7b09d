"""The tries of an `optimize`: what became of each, what was gained, and how two differ."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from rondel_client.models import Diff, FileDiff, Gain, Try
from rondel_client.queries.billing import price_of
from rondel_client.queries.drafts import changes_between, loop_meant
from rondel_core.errors import InputError
from rondel_core.optimizing.paths import try_at
from rondel_core.redaction import redact_content
from rondel_core.text import as_text, encodable, excerpt
from rondel_repositories.git import Git
from rondel_store.billing import ledger
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, progress
from rondel_store.runs.values import Values


def tries_of(tx: Transaction, run_id: str, name: str | None) -> list[Try]:
    loops = [each for each in progress.loops_named(tx, run_id, name) if each.kind == "optimize"]
    loop, calls = loop_meant(loops, name, "`optimize`, so it has no tries").path, defaultdict(list)
    for call in ledger.prices_under(tx, run_id, loop):
        calls[next((step for step, _ in call.path.steps() if step.startswith(f"{loop}[")), None)].append(call)
    return [
        Try(**made, usd=price_of(calls[try_at(loop.iteration(made["iteration"]), made["candidate"])]))
        for made in _records(tx, run_id, "try_ended", loop)
    ]


def gains_of(tx: Transaction, run_id: str) -> list[Gain]:
    latest = {row.path: row.data for row in events.of_type(tx, run_id, "best_changed")}
    for row in events.of_type(tx, run_id, "gain_checked"):
        latest[row.path] |= row.data
    notes = {row.path: row.data["notes"] for row in events.of_type(tx, run_id, "repository_opened")}
    return [Gain(**data, loop=path or "", notes=notes.get(path, [])) for path, data in latest.items()]


def diff_of_tries(tx: Transaction, run_id: str, loop: str, first: int | str, second: int | str) -> Diff:
    starts, tries = _records(tx, run_id, "best_changed", loop)[:1], _records(tx, run_id, "try_ended", loop)
    known = [*(start | {"commit": start.get("start_commit"), "candidate": 1} for start in starts), *tries]
    old, new = (_try_named(str(name), known) for name in (first, second))
    both: dict[str, Any] = {key: [old[key[:-1]], new[key[:-1]]] for key in ("iterations", "scores")}
    if old["commit"]:
        files = files_between(Path(starts[0]["clone"]), old["commit"], new["commit"])
        return Diff(
            loop=loop, **both, texts=[old.get("summary", ""), new.get("summary", "")], changes=[], files=files
        )
    texts = [as_text(Values(tx, run_id).resolve(made["draft"])) for made in (old, new)]
    return Diff(loop=loop, **both, texts=texts, changes=changes_between(*texts))


def _records(tx: Transaction, run_id: str, kind: str, loop: str) -> list[dict[str, Any]]:
    return [row.data for row in events.of_type(tx, run_id, kind) if row.path == loop]


def _try_named(name: str, known: list[dict[str, Any]]) -> dict[str, Any]:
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
    made = max(fitting, key=lambda each: each.get("kept", False))
    if not (made["commit"] or made.get("draft")):
        raise InputError(f"The try {name} left nothing to compare. {excerpt(made['reason'], 200)}")
    return made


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
