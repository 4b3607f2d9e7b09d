"""Comparing two iterations' drafts, word by word."""

from __future__ import annotations

import json
import re
from difflib import SequenceMatcher

from rondel_client.models import Change, Diff
from rondel_core.errors import InputError
from rondel_core.text import as_text
from rondel_store import Transaction, progress
from rondel_store.values import Values

_MOST_WORDS = 20_000  # Past this, by lines: the comparison is quadratic at worst.


def diff_of(tx: Transaction, run_id: str, first: int, second: int, loop: str | None) -> Diff:
    loops = [each for each in progress.latest_loops(tx, run_id, None) if each["kind"] == "repeat"]
    outermost = [each for each in loops if "[" not in each["path"]] or loops
    fitting = [
        each["path"]
        for each in (outermost if loop is None else loops)
        if loop in (None, each["id"], each["path"])
    ]
    if len(fitting) != 1:
        paths = ", ".join(each["path"] for each in loops[:10])
        raise InputError(
            f"Say which loop with --loop: {paths}."
            if loops
            else "The run has no `repeat`, so it has no drafts."
        )
    texts, scores = [], []
    for number in (first, second):
        if (row := progress.iteration(tx, run_id, fitting[0], number)) is None:
            raise InputError(
                f"`{fitting[0]}` has no finished iteration {number}. `rondel status {run_id}` shows how many ran."
            )
        texts.append(as_text(Values(tx, run_id).resolve(json.loads(row["value_ref"]))))
        scores.append(row["score"])
    old, new = (re.findall(r"\s+|\S+", text) for text in texts)
    if len(old) + len(new) > _MOST_WORDS:
        old, new = (text.splitlines(keepends=True) for text in texts)
    changes = []
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(
        str.isspace, old, new, autojunk=False
    ).get_opcodes():
        before, after = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
        pieces = (
            [Change(kind="same", text=before)]
            if kind == "equal"
            else [Change(kind="removed", text=before), Change(kind="added", text=after)]
        )
        changes += [piece for piece in pieces if piece.text]
    return Diff(loop=fitting[0], iterations=[first, second], scores=scores, texts=texts, changes=changes)
