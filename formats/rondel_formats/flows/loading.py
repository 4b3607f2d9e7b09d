"""From a file, text or mapping to a checked flow."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rondel_core import limits
from rondel_core.errors import InputError, InvalidFlowError, Problem
from rondel_core.flow.model import STEP_KINDS, Flow
from rondel_core.planning.plan import Finding, Location, Plan
from rondel_core.planning.planner import plan_flow
from rondel_core.planning.warnings import warnings_for
from rondel_formats.decoding import read_text, without_fence
from rondel_formats.dialects.detection import to_native
from rondel_formats.dialects.iterate import iterate_talk
from rondel_formats.dialects.source import Source, native
from rondel_formats.document import Rows, Span, Table, from_data, parse_document, span_at
from rondel_formats.flows.shape import check_shape, step_lists


@dataclass(frozen=True)
class RemoteFlow:
    """A flow that came over HTTP or MCP, as text or data.

    The text is never taken for a path, and the flow may not read files on the server.
    """

    flow: str | Mapping[str, Any] | list[Any]


FlowSource = str | os.PathLike[str] | Mapping[str, Any] | list[Any] | BaseModel | RemoteFlow
"""A path, the text of a flow (anything with a line break, or that starts with `{`), or its data.

Runtype's SDK builds that data as a pydantic model.
"""


RepoEdit = Callable[[dict[str, Any]], Mapping[str, Any]]
"""Is given the `repo` that a flow has, which may be empty, and gives the one to use."""


@dataclass(frozen=True)
class CheckedFlow:
    flow: Flow
    plan: Plan
    data: Any
    """The flow as written, with its lines."""
    warnings: list[Problem]
    sent: bool = False

    def problem(self, finding: Finding) -> Problem:
        return _located(finding, self.data)

    def folder_of(self, location: Location) -> Path:
        """The folder of the flow file that holds `location`, or the working folder if there is no file."""
        span = span_at(self.data, location)
        return Path(span.file).parent if span and span.file else Path()


def load_flow(source: FlowSource, dialect: str | None = None, repo: RepoEdit | None = None) -> CheckedFlow:
    """Read, check and plan a flow. Raises `InvalidFlowError`, which lists every error that was found."""
    assembly = _Assembly(dialect, sent := isinstance(source, RemoteFlow))
    if isinstance(source, BaseModel):
        source = source.model_dump(mode="json", by_alias=True, exclude_none=True)
    data = assembly.read(source.flow if isinstance(source, RemoteFlow) else source)
    if repo:
        written = data.get("repo")
        data["repo"] = from_data(
            repo({"path": written} if isinstance(written, str) else dict(written or {}))
        )[0]
    flow, findings = check_shape(data)
    assumed = frozenset(assembly.ids if findings or assembly.problems else ())
    plan = plan_flow(flow, assumed) if flow else None
    findings += plan.errors if plan else []
    problems = assembly.problems + [_located(finding, data) for finding in findings]
    if problems or flow is None or plan is None:
        raise InvalidFlowError(
            sorted(dict.fromkeys(problems), key=lambda each: (each.file or "", each.line or 0))
        )
    warnings = assembly.warnings + [_located(finding, data) for finding in warnings_for(flow, plan)]
    return CheckedFlow(
        flow, plan, data, sorted(dict.fromkeys(warnings), key=lambda each: each.line or 0), sent
    )


def _located(finding: Finding, data: Any) -> Problem:
    span = span_at(data, finding.at)
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in finding.at).lstrip(".")
    line, file = (span.line_of(finding.word), span.file) if span else (None, None)
    message = finding.message
    if span and span.key:
        native_key = next((part for part in reversed(finding.at) if isinstance(part, str)), "")
        message = message.replace(f"`{native_key}`", f"`{span.key}`", 1)
    return Problem(finding.code, message, span.path if span and span.path else path, line, file)


class _Assembly:
    """Reads a flow and the flow files that it includes into one tree, and enforces the limits on its size."""

    def __init__(self, dialect: str | None, sent: bool) -> None:
        self._dialect = dialect
        self._sent = sent
        self.warnings: list[Problem] = []
        self.problems: list[Problem] = []
        self.ids: set[str] = set()
        self._kinds: Counter[str] = Counter()
        self._bytes = 0

    def read(self, source: str | os.PathLike[str] | Mapping[str, Any] | list[Any]) -> Any:
        if isinstance(source, Mapping | list):
            data, self._bytes = from_data(source)
            return self._flow(data, None, (), 0)
        if isinstance(source, str) and (
            self._sent or "\n" in source or source.lstrip().startswith(("{", "["))
        ):
            return self._text(source, None, (), 0)
        try:
            return self._file(Path(source), (), 0)
        except InvalidFlowError:
            raise
        except InputError as error:
            raise InvalidFlowError([Problem(error.code, error.message)]) from None

    def _file(self, path: Path, including: tuple[Path, ...], depth: int) -> Any:
        if self._sent:
            raise InputError(
                "A flow sent over HTTP or MCP cannot read the server's files. Write the other flow out under `flow:`.",
                code="FILES_NOT_ALLOWED",
            )
        text = read_text(path, "flow file", limits.FLOW_FILE_BYTES)
        if path.resolve() in including:
            raise InputError(
                f"{path} includes itself, directly or through another flow.", code="CIRCULAR_FLOW"
            )
        return self._text(text, path, (*including, path.resolve()), depth)

    def _text(self, text: str, path: Path | None, including: tuple[Path, ...], depth: int) -> Any:
        file = str(path) if path else None
        self._bytes += len(text)
        if self._bytes > limits.FLOW_FILE_BYTES:
            raise self._over(f"{limits.FLOW_FILE_BYTES // limits.MEGABYTE} MB", Span(1, 1, file))
        data, problems = parse_document(without_fence(text), file)
        self.problems += problems
        return self._flow(data, path, including, depth)

    def _flow(self, data: Any, path: Path | None, including: tuple[Path, ...], depth: int) -> Any:
        source, file = Source(), str(path) if path else None
        data = to_native(data, None if depth else self._dialect, source)
        self.problems += source.errors
        self.warnings += source.warnings
        if not isinstance(data, Table):
            what = "is empty" if data is None else "is not a mapping"
            message = f"The flow {what}. It needs `steps:`, with a list of steps under it."
            message += (
                " Send the flow itself, not a file's name." if self._sent and isinstance(data, str) else ""
            )
            raise InvalidFlowError([Problem("INVALID_VALUE", message, line=1, file=file)])
        data.pop("$schema", None)
        if path and "name" not in data:
            data["name"] = path.stem[:200]
        return self._with_steps_filled(data, including, depth)

    def _with_steps_filled(self, holder: Table, including: tuple[Path, ...], depth: int) -> Table:
        """Return a copy of `holder` whose nested steps have their ids and their included flows filled in.

        `holder` itself is not changed, because a YAML alias can put the same mapping in several places.
        """
        copy = _copy(holder)
        for location, steps in step_lists(holder):
            assert isinstance(steps, Rows)
            filled = Rows(steps.span)
            for position, step in enumerate(steps):
                for each in self._expanded(step, location) if isinstance(step, Table) else [step]:
                    filled.add(
                        self._step(each, including, depth + 1) if isinstance(each, Table) else each,
                        steps.spans[position],
                    )
            if len(location) == 2:
                copy[str(location[0])] = _copy(copy[str(location[0])])
            (copy[str(location[0])] if len(location) == 2 else copy)[str(location[-1])] = filled
        return copy

    def _expanded(self, written: Table, location: Location) -> list[Table]:
        """Expand an `iterate` step to a `talk` step, then a step that saves the talk's result as `payload`.

        Directly under `parallel`, only the `talk` step is made. A step of any other kind is unchanged.
        """
        if not isinstance(written.get("iterate"), Table) or "talk" in written:
            return [written]
        source, step = Source(), _copy(written)
        talk = iterate_talk(
            step.pop("iterate"), source, "(input if previous_result is none else previous_result)"
        )
        step.put("talk", talk, step.spans["iterate"])
        self.problems += source.errors
        after = {"set": "previous_result", "save_as": "payload", "aside": True, "listed": False}
        return [step] if location == ("parallel",) else [step, native(after, step.span)]

    def _step(self, written: Table, including: tuple[Path, ...], depth: int) -> Table:
        kind = next((key for key in written if key in STEP_KINDS), "step")
        self._kinds[kind] += 1
        if self._kinds.total() > limits.STEPS:
            raise self._over(f"{limits.STEPS:,} steps", written.span)
        if depth > limits.NESTING + 1:
            raise self._over(f"{limits.NESTING} levels of nesting", written.span)
        number = self._kinds[kind]
        step = self._with_steps_filled(written, including, depth)
        self.ids.add(str(step.setdefault("id", f"{kind}_{number}")))
        if isinstance(step.get("flow"), str):
            span = step.spans["flow"]
            try:
                step["flow"] = self._file(Path(span.file or "").parent / step["flow"], including, depth)
            except InvalidFlowError:
                raise
            except InputError as error:
                self.problems.append(Problem(error.code, error.message, "flow", span.first, span.file))
                step.clear()
                step |= {"id": written.get("id", f"flow_{number}"), "set": "null"}
        return step

    def _over(self, limit: str, span: Span) -> InvalidFlowError:
        message = f"The flow is over the limit of {limit}. Split it, or use a loop."
        return InvalidFlowError([Problem("LIMIT_EXCEEDED", message, line=span.first, file=span.file)])


def _copy(table: Table) -> Table:
    copy = Table(table.span)
    copy |= table
    copy.spans |= table.spans
    return copy
