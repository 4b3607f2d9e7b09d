"""Having an approver correct a draft in their own editor."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rondel_client.display.terminal import say
from rondel_client.models import RunStatus
from rondel_core import limits
from rondel_core.errors import InputError
from rondel_formats.decoding import read_text


@contextmanager
def edited_draft(run: RunStatus, request: str | None) -> Iterator[tuple[str, str]]:
    """Open a pending approval's draft in the user's editor, and yield the approval's id and the edited text.

    The caller answers by that id, so that the answer cannot go to an approval that was requested meanwhile.
    If the editing or the caller's block fails, the temporary file is kept, so that the user's text is not
    lost.
    """
    editable = {
        each.id: each.draft for each in run.approvals if each.draft is not None and request in (None, each.id)
    }
    if len(editable) != 1:
        several = f"Say which approval, with --request: {', '.join(editable)}."
        raise InputError(
            several if editable else "No pending approval has a text to change.", code="NOT_EDITABLE"
        )
    ((request, draft),) = editable.items()
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="draft-", suffix=".md", delete=False
    ) as file:
        file.write(draft)
    path, editor = Path(file.name), os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        if code := subprocess.call(f"{editor} {shlex.quote(file.name)}", shell=True):
            raise InputError(f"The editor `{editor}` exited with status {code}, so nothing was approved.")
        text = read_text(path, "draft", limits.VALUE_BYTES)
        if draft.strip() and not text.strip():
            raise InputError("The draft was saved empty, so nothing was approved.")
        yield request, text if draft.endswith("\n") else text.removesuffix("\n")
    except Exception:
        say(f"Your text is in {path}.")
        raise
    path.unlink()
