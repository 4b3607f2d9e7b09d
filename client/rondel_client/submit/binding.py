"""Joining a flow to the values and files of one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, Problem, RondelError, StepError, did_you_mean
from rondel_core.flow.input_types import typed_inputs
from rondel_core.flow.model import Flow, FlowStep, ForEachStep, Step
from rondel_core.flow.queries import speakers, walk
from rondel_core.languages.templates import is_template, render, render_value, template_reads
from rondel_core.messages.python_values import flatten
from rondel_core.messages.refs import NewValues, Ref
from rondel_core.planning.plan import Finding
from rondel_core.replies.parsing import parse_json
from rondel_core.text import compact_json, excerpt
from rondel_formats.flows.loading import CheckedFlow
from rondel_formats.items.reading import read_items


@dataclass
class Files:
    items: dict[str, tuple[str, int]] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)


def typed_variables(flow: Flow, defaults: Mapping[str, Any], written: Mapping[str, str]) -> dict[str, Any]:
    """Variables from a command line: text, unless an input with no declared type has a default of another."""
    typed: dict[str, Any] = dict(written)
    for name, text in written.items():
        default = defaults.get(name)
        if name not in flow.types and default is not None and not isinstance(default, str):
            try:
                typed[name] = parse_json(text)
            except ValueError:
                example = excerpt(compact_json(flatten(default)[0]), 40)
                raise InputError(
                    f"`{name}` takes JSON, like its default {example}, but got `{excerpt(text, 40)}`."
                ) from None
    return typed


def all_variables(flow: Flow, given: Mapping[str, Any]) -> dict[str, Any]:
    known = [*flow.inputs, *flow.optional]
    # A Z.E.N. name may have hyphens, which a variable cannot.
    given = {
        plain if (plain := str(name).replace("-", "_")) in known else name: value
        for name, value in given.items()
    }
    faults = [
        f"The flow has no input `{name}`."
        + (did_you_mean(str(name), known) or f" Its inputs are: {', '.join(known) or 'none'}.")
        for name in given
        if name not in known and not flow.open_scope
    ]
    missing = [name for name, default in flow.inputs.items() if default is None and name not in given]
    faults += [
        f"The flow needs `{name}`. Give it with --var {name}=VALUE, or in `variables`." for name in missing
    ]
    if faults:
        raise InputError("\n".join(faults), code="MISSING_INPUT" if missing else "UNKNOWN_INPUT")
    return typed_inputs(flow.types, flow.inputs | dict(given))


def store_value(values: NewValues, value: Any, what: str) -> Ref:
    try:
        return values.add_typed(value, what)
    except StepError as error:
        raise InputError(error.message, code=error.code) from None


def read_files(checked: CheckedFlow, known: Mapping[str, Any], values: NewValues, *, required: bool) -> Files:
    """Read each `for_each`'s file. Unless `required`, one whose name is not known yet is passed over."""
    files = Files()
    for index, (step, names) in enumerate(_known_at_each_step(checked.flow, known)):
        if not isinstance(step, ForEachStep) or (written := step.for_each.file) is None:
            continue
        at = (*checked.plan.locations[index], "for_each", "file")
        try:
            if checked.sent:
                raise InputError(
                    "A flow sent over HTTP or MCP cannot read the server's files. Send the items as a variable, "
                    "and name it in `over`.",
                    code="FILES_NOT_ALLOWED",
                )
            if unknown := sorted(_roots(written) - names.keys()):
                if not required:
                    continue
                raise InputError(
                    f"`file` is read before the run starts, when `{unknown[0]}` has no value yet."
                )
            path = _find(
                Path(render(written, names).strip()).expanduser(), checked.folder_of(at), is_template(written)
            )
            each = step.for_each
            read = read_items(
                path, checked.plan.item_fields[index], each.format, each.encoding, each.delimiter
            )
            files.items[str(index)] = values.add_items(read.items)
            files.notes += [checked.problem(Finding("FILE_GUESSED", note, at)) for note in read.notes]
            files.counts[id(step)] = files.items[str(index)][1]
        except RondelError as error:
            files.problems.append(checked.problem(Finding(error.code, error.message, at)))
    return files


def routes_of(
    flow: Flow, override: str | None, default: str, known: Mapping[str, Any], settings: Settings
) -> list[tuple[int, ModelRoute]]:
    """The models that a run will use, as far as they are known before it starts, each with its first step's index."""
    models: dict[str, int] = {}
    for index, ((step, around), (_, names)) in enumerate(
        zip(walk(flow), _known_at_each_step(flow, known), strict=True)
    ):
        for written in (
            each for voice in speakers(step, around).values() for each in (voice.model, *voice.fallback)
        ):
            if override or _roots(written) <= names.keys():
                with suppress(StepError):
                    models.setdefault(override or render(written or "", names).strip() or default, index)
    return [(index, route_for(model, settings)) for model, index in models.items()]


def _roots(template: Any) -> set[str]:
    return {name.partition(".")[0] for name in template_reads(template)}


def _known_at_each_step(flow: Flow, known: Mapping[str, Any]) -> Iterator[tuple[Step, Mapping[str, Any]]]:
    """Each step in `walk` order, with the inputs whose values are known at submission."""
    by_flow: dict[int, Mapping[str, Any]] = {id(flow): known}
    for step, around in walk(flow):
        names = by_flow[id(around[-1])]
        yield step, names
        if isinstance(step, FlowStep):
            inner = {
                name: value
                for name, value in ({"input": names.get("input")} | step.flow.inputs).items()
                if name not in step.with_
            }
            for name, template in step.with_.items():
                if _roots(template) <= names.keys():
                    with suppress(StepError):
                        inner[name] = render_value(template, names)
            by_flow[id(step.flow)] = inner


def _find(path: Path, flow_folder: Path, from_variable: bool) -> Path:
    """A name written in the flow is relative to the flow, and one typed by the user to where they are."""
    places = [path, flow_folder / path] if from_variable else [flow_folder / path, path]
    for place in places:
        with suppress(OSError, ValueError):
            if place.exists():
                return place
    return places[0]
