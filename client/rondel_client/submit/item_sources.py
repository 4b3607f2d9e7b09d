"""Reading a `for_each`'s items into the values of a run, so that the run has them as they were when it was submitted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rondel_client.submit.item_check import ItemCheck, outcome_of
from rondel_core.errors import InputError, StepError
from rondel_core.flow.model import CallStep, Flow, ForEach, Step
from rondel_core.languages.expressions import expression_reads
from rondel_core.languages.templates import render
from rondel_core.messages.conversation import Attachment
from rondel_core.messages.python_values import flatten
from rondel_core.messages.refs import UnsavedValues
from rondel_core.planning.constant_names import batch_around, item_paths, known_at_submission, shows_item_text
from rondel_core.planning.item_reads import ItemRead, item_names, item_reads, tests_around
from rondel_core.planning.lists import NOT_A_LIST, list_from
from rondel_core.planning.plan import Finding, Location, Plan
from rondel_core.text import counted, excerpt
from rondel_formats.attachments import read_attachment
from rondel_formats.items.folders import FileItem, read_file_item
from rondel_formats.items.reading import read_items

Line = tuple[Step, ...]
_MOST_FILES_NAMED = 200


@dataclass(frozen=True)
class StoredItems:
    key: str
    count: int
    notes: list[str]
    paths: Sequence[Path]
    attached: dict[str, str] = field(default_factory=dict)
    """As `Submission.attached_by_item`."""


class Batch:
    """Reads and checks the items of one `for_each`, or the cases of an `optimize`, at submission.

    Wherever the items do not fit the loop's steps, a finding is added to `faults`.
    """

    def __init__(
        self,
        flow: Flow,
        plan: Plan,
        lines: Sequence[Line],
        index: int,
        names: Mapping[str, Any],
        source: ForEach,
    ) -> None:
        """`lines` is the flow's `nesting`, `index` the loop's place in it, and `names` the inputs that it sees."""
        self._step, self._plan, self._lines, self._index, self._names = (
            lines[index][-1],
            plan,
            lines,
            index,
            names,
        )
        self._source = source
        self._known = final_values(flow, lines[index], names)
        self.faults: list[Finding] = []

    def check_list(self) -> list[str]:
        """Check the items of a loop with `over`, if its list is known before the run, and return the
        warnings.
        """
        if (items := self.known_items()) is None:
            return []
        check = self._check()
        count = sum(1 for _ in check.watching(items))
        return self._conclude(check, count, f"the list `{excerpt(self._source.over or '', 40)}`", "field")

    def known_items(self) -> list[Any] | None:
        with suppress(StepError):  # The run reports it, if it gets to this loop.
            return known_list(self._source.over or "", self._known)
        return None

    def read_file(self, path: Path, values: UnsavedValues) -> StoredItems:
        each, check = self._source, self._check()
        options: ForEach = each.model_copy(update={"sheet": each.sheet and render(each.sheet, self._names)})
        reads_all = _has_call(self._step) or any(not read.field.path for read in check.reads)
        read = read_items(path, options, check.wanted, reads_all=reads_all)
        key, count = values.add_items(check.watching(read.items))
        if read.columns and not count:  # A header alone still shows a wrong column, or a wrong sheet.
            check.see(1, dict.fromkeys(read.columns, ""))
        notes = self._conclude(check, count, str(path), "column" if read.columns else "field", read.notes)
        return StoredItems(key, count, read.notes + notes, [path])

    def read_folder(self, paths: Sequence[Path], at: Location, values: UnsavedValues) -> StoredItems:
        """Read and store one item for each file, and check that the loop's steps can use the files.

        All unusable files are reported in one fault. A file gets only a warning if an `on_error` lets its
        item fail without failing the run.
        """
        check = self._check()
        attaching = [
            n for n, line in enumerate(self._lines) if batch_around(line) is self._step and item_paths(line)
        ]
        attachments: list[Attachment | str | None] = []
        refused: list[str] = []
        failing: list[str] = []
        guessed: list[str] = []
        with_nul: list[str] = []

        def items() -> Iterator[dict[str, str | None]]:
            for path in paths:
                file = read_file_item(path, self._source.encoding)
                if file.decoded and file.decoded.guessed:
                    guessed.append(f"{path} was read as {file.decoded.guessed}")
                if file.decoded and file.decoded.nul_line:
                    with_nul.append(f"line {file.decoded.nul_line} of {path}")
                attachment = _attachment(path, file, values) if attaching and not file.decoded else None
                attachments.append(attachment)
                for reason, step in self._obstacles(check, path, file, attaching, attachment):
                    (failing if step is not None and self._goes_on_after(step) else refused).append(reason)
                yield file.item

        key, count = values.add_items(check.watching(items()))
        if refused:
            message = f"The steps cannot use these files. Mend them, or narrow `files`.{_listed(refused)}"
            self._refuse([Finding("BAD_ATTACHMENT" if attaching else "NOT_TEXT", message, at)])
        notes = self._conclude(check, count, "an item of `files`", "field")
        if failing:
            notes.append(f"The items of these files will fail.{_listed(failing)}")
        if guessed:
            notes.append(
                f"The encoding of {counted(len(guessed), 'file')} was guessed: {guessed[0]}. "
                "If that is wrong, set `encoding` beside `files`, or save them as UTF-8."
            )
        if with_nul:
            notes.append(
                f"NUL characters were left out of {counted(len(with_nul), 'file')}, as on {with_nul[0]}."
            )
        attached = dict.fromkeys(map(str, attaching), values.add_items(attachments)[0]) if attaching else {}
        return StoredItems(key, count, notes, paths, attached)

    def _obstacles(
        self,
        check: ItemCheck,
        path: Path,
        file: FileItem,
        attaching: Sequence[int],
        attachment: Attachment | str | None,
    ) -> Iterator[tuple[str, int | None]]:
        """Each reason why a step cannot use this file, with that step's index if it would fail for that reason."""
        for step in attaching:
            reason = attachment if isinstance(attachment, str) else None
            if file.decoded and not shows_item_text(self._lines[step]):
                reason = f"`{path}` is text, which cannot be attached. Put {{{{ item.text }}}} in the prompt."
            if reason and check.runs(
                tests_around(self._lines[step][len(self._lines[self._index]) :]), file.item
            ):
                yield reason, step
        if file.decoded:
            return
        reads = [read for read in check.reads if read.step not in attaching]
        if file.fault and not attaching and (_has_call(self._step) or any(map(_may_use_text, reads))):
            yield file.fault, None
        elif any(_shows_text(read) and check.reaches(read, file.item) is not False for read in reads):
            advice = 'Show an image or a PDF with `attach: ["{{ item.path }}"]`, or skip it with `when: item.text`.'
            yield file.fault or f"`{path}` is not text, so `item.text` would be empty. {advice}", None

    def _goes_on_after(self, step: int) -> bool:
        """Whether an `on_error` on this step, on the loop or between them passes over the step's failure."""
        return any(each.on_error != "fail" for each in self._lines[step][len(self._lines[self._index]) - 1 :])

    def _check(self) -> ItemCheck:
        reads = item_reads(self._plan, self._lines, self._index)
        return ItemCheck(reads, self._known, item_names(self._step))

    def _conclude(
        self, check: ItemCheck, count: int, source: str, noun: str, hints: Sequence[str] = ()
    ) -> list[str]:
        """Add the faults that `check` found to `self.faults`, and return the warnings."""
        self._refuse(list(check.faults(source, noun, hints)))
        if self.faults or self._is_skipped():
            return []
        if not count:
            return [f"There are no items in {source}, so `{self._step.label}` will do nothing."]
        return list(check.notes(source, noun))

    def _refuse(self, faults: list[Finding]) -> None:
        if not self._is_skipped():
            self.faults += faults

    def _is_skipped(self) -> bool:
        """Whether the inputs alone show that this loop will not run.

        Conditions outside the loop's own flow are ignored, since they read another flow's variables.
        """
        line = self._lines[self._index]
        start = max((n + 1 for n, step in enumerate(line) if step.kind == "flow"), default=0)
        return outcome_of(tests_around(line[start:]), self._known) is False


def final_values(flow: Flow, line: Line, names: Mapping[str, Any]) -> dict[str, Any]:
    """The variables in `names` that no step changes before the last step of `line`, as JSON values."""
    final = {}
    for name in known_at_submission(flow, line) & names.keys():
        with suppress(ValueError):
            final[name] = flatten(names[name])[0]
    return final


def known_list(over: str, known: Mapping[str, Any]) -> list[Any] | None:
    """The list that the expression `over` gives. None if it reads more than `known`, or gives no list."""
    if not {name.partition(".")[0] for name in expression_reads(over)} <= known.keys():
        return None
    try:
        return list_from(over, known)
    except StepError as error:
        if error.code != NOT_A_LIST:
            raise
        return None


def _has_call(step: Step) -> bool:
    return isinstance(step, CallStep) or any(map(_has_call, step.children()))


def _may_use_text(read: ItemRead) -> bool:
    return read.field.path[:1] in ((), ("text",))


def _shows_text(read: ItemRead) -> bool:
    """Whether the read needs the file to have text.

    A read of the whole item counts only in a `prompt` or a `system`, where the item is shown to a model.
    """
    is_text = read.field.path[:1] == ("text",) or (
        not read.field.path and read.at[-1] in ("prompt", "system")
    )
    return is_text and not read.field.optional


def _attachment(path: Path, file: FileItem, values: UnsavedValues) -> Attachment | str:
    """The file as an attachment, or the reason why it cannot be one."""
    try:
        return read_attachment(path, values)
    except InputError as error:
        return file.fault or error.message


def _listed(reasons: list[str]) -> str:
    distinct = list(dict.fromkeys(reasons))
    more = [f"And {len(distinct) - _MOST_FILES_NAMED:,} more."] if len(distinct) > _MOST_FILES_NAMED else []
    return "".join(f"\n  {reason}" for reason in distinct[:_MOST_FILES_NAMED] + more)
