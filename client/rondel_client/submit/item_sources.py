"""Reading a `for_each`'s items into the values of a run, so that the run has them as they were when it was submitted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rondel_core.errors import InputError
from rondel_core.flow.model import CallStep, ForEachStep, IfStep, Step
from rondel_core.languages.templates import render
from rondel_core.messages.conversation import Attachment
from rondel_core.messages.refs import UnsavedValues
from rondel_core.planning.constancy import batch_around, item_paths, shows_item_text
from rondel_core.planning.plan import Plan
from rondel_core.text import counted
from rondel_formats.attachments import read_attachment
from rondel_formats.items.folders import read_file_item
from rondel_formats.items.reading import read_items

Line = tuple[Step, ...]


@dataclass(frozen=True)
class StoredItems:
    key: str
    count: int
    notes: list[str]
    attached: dict[str, str] = field(default_factory=dict)
    """As `Submission.attached_by_item`."""


def read_item_file(
    path: Path, plan: Plan, step: ForEachStep, index: int, names: Mapping[str, Any], values: UnsavedValues
) -> StoredItems:
    each = step.for_each
    reads_all = bool(each.item_as) or _has_call(step) or any(name == "item" for name, _ in plan.dotted_reads)
    sheet = each.sheet and render(each.sheet, names)
    read = read_items(
        path, plan.item_fields[index], each.format, each.encoding, each.delimiter, sheet, reads_all=reads_all
    )
    return StoredItems(*values.add_items(read.items), read.notes)


def _has_call(step: Step) -> bool:
    return isinstance(step, CallStep) or any(map(_has_call, step.children()))


def read_folder(
    paths: Sequence[Path], lines: Sequence[Line], index: int, values: UnsavedValues
) -> StoredItems:
    """`lines` is the flow's `nesting`, and `index` the loop's place in it."""
    step = lines[index][-1]
    assert isinstance(step, ForEachStep)
    attaching = {n: line for n, line in enumerate(lines) if batch_around(line) is step and item_paths(line)}
    always = [line for line in attaching.values() if not _is_conditional(line[len(lines[index]) :])]
    attachments: list[Attachment | str | None] = []
    not_text: list[Path] = []
    guessed: list[tuple[Path, str]] = []

    def items() -> Iterator[dict[str, str | None]]:
        for path in paths:
            read = read_file_item(path, step.for_each.encoding)
            is_text = read.item["text"] is not None
            not_text.extend([] if is_text else [path])
            guessed.extend([(path, read.guessed)] if read.guessed else [])
            if is_text and not all(map(shows_item_text, always)):
                raise InputError(
                    f"`{path}` is text, which cannot be attached. Put {{{{ item.text }}}} in the prompt, or narrow `files`.",
                    code="BAD_ATTACHMENT",
                )
            if attaching:
                attachments.append(None if is_text else _attachment(path, values, needed=bool(always)))
            yield read.item

    key, count = values.add_items(items())
    notes = []
    if not_text and not attaching:
        notes.append(
            f"`item.text` is null for {counted(len(not_text), 'file')}, so a prompt shows nothing of them: "
            f"{', '.join(map(str, list({path.suffix.lower(): path for path in reversed(not_text)}.values())[:5]))}. "
            'For images and PDFs, add `attach: ["{{ item.path }}"]` to the prompt. '
            "Save any other kind as text, or narrow `files`."
        )
    if guessed:
        notes.append(
            f"The encoding of {counted(len(guessed), 'file')} was guessed: {guessed[0][0]} was read as "
            f"{guessed[0][1]}. If that is wrong, set `encoding` beside `files`, or save them as UTF-8."
        )
    attached = dict.fromkeys(map(str, attaching), values.add_items(attachments)[0]) if attaching else {}
    return StoredItems(key, count, notes, attached)


def _is_conditional(steps: Line) -> bool:
    return any(step.when or isinstance(step, IfStep) for step in steps)


def _attachment(path: Path, values: UnsavedValues, *, needed: bool) -> Attachment | str:
    try:
        return read_attachment(path, values)
    except InputError as error:
        if needed:
            raise
        return error.message
