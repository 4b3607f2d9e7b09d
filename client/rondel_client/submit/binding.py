"""Joining a flow to the values and files of one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from rondel_client.submit.cases import held_out_files, split_at_submission
from rondel_client.submit.item_sources import Batch, StoredItems
from rondel_core import limits
from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, Problem, RondelError, StepError, did_you_mean
from rondel_core.flow.input_types import typed_inputs
from rondel_core.flow.model import (
    Flow,
    FlowStep,
    ForEach,
    ForEachStep,
    OptimizeStep,
    PromptStep,
    Step,
    as_for_each,
)
from rondel_core.flow.parts import ModelOptions, Repo
from rondel_core.flow.queries import may_change_files, speakers, walk
from rondel_core.home_paths import expand_home
from rondel_core.languages.templates import is_template, render, render_value, root_reads
from rondel_core.messages.python_values import flatten
from rondel_core.messages.refs import Ref, UnsavedValues
from rondel_core.planning.constant_names import item_paths, late_paths, nesting
from rondel_core.planning.plan import Finding, Location
from rondel_core.replies.parsing import parse_json
from rondel_core.text import compact_json, excerpt
from rondel_formats.attachments import paths_in, read_attachment
from rondel_formats.decoding import read_bytes
from rondel_formats.flows.loading import CheckedFlow
from rondel_formats.items.folders import find_files
from rondel_formats.plans import read_plan
from rondel_repositories.checkouts import Checkout, read_checkout


@dataclass
class Files:
    items: dict[str, tuple[str, int]] = field(default_factory=dict)
    attached: dict[str, str] = field(default_factory=dict)
    attached_by_item: dict[str, str] = field(default_factory=dict)
    plans: dict[str, str] = field(default_factory=dict)
    held_out: list[str] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)


def typed_variables(flow: Flow, defaults: Mapping[str, Any], written: Mapping[str, str]) -> dict[str, Any]:
    """Convert variables that were given as text on a command line.

    A value is parsed as JSON if its input has no declared type and has a default that is not text. Every
    other value stays text.
    """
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


def store_value(values: UnsavedValues, value: Any, what: str) -> Ref:
    try:
        return values.add_typed(value, what)
    except StepError as error:
        raise InputError(error.message, code=error.code) from None


def read_files(
    checked: CheckedFlow, known: Mapping[str, Any], values: UnsavedValues, *, required: bool
) -> Files:
    """Read and check the items of each batch, and the files that prompts attach.

    Unless `required`, a path is skipped if its template reads a variable whose value is not known yet.
    """
    files, lines = Files(), list(nesting(checked.flow))

    @contextmanager
    def checking(index: int, *keys: str) -> Iterator[Location]:
        """Yield the location of a step's `keys`. An error in the block becomes a problem at that location."""
        at = (*checked.plan.locations[index], *keys)
        try:
            yield at
        except RondelError as error:
            files.problems.append(checked.problem(Finding(error.code, error.message, at)))

    # A repository is checked only while no earlier step could have created it, and never for a flow that was
    # sent over HTTP or MCP.
    nothing_ran, checkout = not checked.sent, None
    if checked.flow.repo and (required or checked.sent):
        try:
            checkout = _read_repository(checked, checked.flow.repo, known)
            for pattern in filter(checkout.fits_no_file, checked.flow.repo.protect) if checkout else ():
                raise InputError(
                    f"`protect`: no tracked file fits `{pattern}`, so it would protect nothing. "
                    "Patterns are relative to the repository's `path`.",
                    code="BAD_REPOSITORY",
                )
        except RondelError as error:
            files.problems.append(checked.problem(Finding(error.code, error.message, ("repo",))))

    def read_source(
        index: int, source: ForEach, names: Mapping[str, Any], *keys: str
    ) -> StoredItems | list[Any] | None:
        """Check the items of a loop, and read them if they are in files. None if they are not known, or not usable."""
        written, key = (
            source.file or source.files,
            "file" if source.file else "files" if source.files else "over",
        )
        batch = Batch(checked.flow, checked.plan, lines, index, names, source)
        with checking(index, *keys, key) as at:
            read: StoredItems | list[Any] | None = None
            if not written:
                read, notes = (
                    batch.known_items(),
                    [Finding("CHECK_ITEMS", note, at) for note in batch.check_list()],
                )
            elif required or checked.sent or root_reads(written) <= names.keys():
                read = _read_batch(checked, batch, written, at, names, values)
                files.items[f"{index}.held_out" if "held_out" in keys else str(index)] = read.key, read.count
                files.attached_by_item |= read.attached
                notes = [Finding("FILE_GUESSED", note, at) for note in read.notes]
            else:
                return None
            files.notes += map(checked.problem, notes)
            files.problems += map(checked.problem, batch.faults)
            return read
        return None

    for index, (step, _, names) in enumerate(_known_at_each_step(checked.flow, known)):
        own_checkout = None
        if isinstance(step, OptimizeStep) and step.optimize.repo and nothing_ran and required:
            with checking(index, "optimize", "repo"):
                own_checkout = _read_repository(checked, step.optimize.rules(None), names)
        if isinstance(step, OptimizeStep) and (loop := step.optimize).cases:
            sources = {
                key: read_source(index, as_for_each(each), names, "optimize", key)
                for key, each in loop.case_sources.items()
            }
            with checking(index, "optimize", "cases") as at:
                node = next(each for each in checked.plan.root.descendants() if each.index == index)
                if split := split_at_submission(loop, node, sources, values):
                    files.counts[id(step)] = max(len(split.tuning), len(split.held_out))
                    # A run says the same itself, as it must for cases that only it can know.
                    files.notes += (
                        ()
                        if required
                        else (checked.problem(Finding("CHECK_CASES", note, at)) for note in split.notes)
                    )
                files.held_out += held_out_files(loop, sources, own_checkout or checkout, names)
        nothing_ran &= not may_change_files(step)
        if isinstance(step, PromptStep) and step.attach:
            not_now = [*late_paths(checked.flow, lines[index]), *item_paths(lines[index])]
            for position, template in enumerate(step.attach):
                if position not in not_now and (required or root_reads(template) <= names.keys()):
                    with checking(index, "attach") as at:
                        files.attached[f"{index}.{position}"] = _attach(checked, template, at, names, values)
        if not isinstance(step, ForEachStep):
            continue
        if step.for_each.plan is not None:
            with checking(index, "for_each", "plan") as at:
                if checkout:
                    files.plans[str(index)], tasks, notes = _read_plan(
                        checkout, step.for_each.plan, names, at
                    )
                    files.items[str(index)], files.counts[id(step)] = values.add_items(tasks), len(tasks)
                    files.notes += map(checked.problem, notes)
            continue
        if isinstance(read := read_source(index, step.for_each, names, "for_each"), StoredItems):
            files.counts[id(step)] = read.count
    return files


def _read_batch(
    checked: CheckedFlow,
    batch: Batch,
    written: str,
    at: Location,
    names: Mapping[str, Any],
    values: UnsavedValues,
) -> StoredItems:
    """Read a loop's items from a file or a folder.

    `written` is the template of the loop's `file` or `files`, and the location `at` ends with that key.
    """
    if checked.sent:
        raise InputError(
            "A flow sent over HTTP or MCP cannot read the server's files. Send the items as a variable, "
            f"and name it in `{'over' if at[-2] == 'for_each' else at[-2]}`.",
            code="FILES_NOT_ALLOWED",
        )
    if unknown := sorted(root_reads(written) - names.keys()):
        raise InputError(f"`{at[-1]}` is read before the run starts, when `{unknown[0]}` has no value yet.")
    name, folders = render(written, names).strip(), _folders(checked.folder_of(at), is_template(written))
    if at[-1] == "files":
        return batch.read_folder(find_files(name, folders), at, values)
    return batch.read_file(_first_found(expand_home(name), folders), values)


def _read_repository(checked: CheckedFlow, rules: Repo, names: Mapping[str, Any]) -> Checkout | None:
    if checked.sent:
        raise InputError(
            "A flow sent over HTTP or MCP cannot have `repo`. Start it on the machine itself.",
            code="FILES_NOT_ALLOWED",
        )
    if not root_reads(rules.path) <= names.keys():
        return None
    return read_checkout(Path.cwd() / expand_home(render(rules.path, names)), rules.link, rules.writable)


def _read_plan(
    checkout: Checkout, template: str, names: Mapping[str, Any], at: Location
) -> tuple[str, list[dict[str, str]], list[Finding]]:
    """A plan's path from the top of its repository, its open tasks, and what the user should know of it."""
    if unknown := sorted(root_reads(template) - names.keys()):
        raise InputError(f"`plan` is read before the run starts, when `{unknown[0]}` has no value yet.")
    path = checkout.tracked_file(name := render(template, names).strip())
    plan = read_plan(name, read_bytes(Path(checkout.top, path), "plan", limits.FLOW_FILE_BYTES))
    tasks = [each.as_item() for each in plan.tasks if each.is_open]
    return path, tasks, [Finding("CHECK_ITEMS", note, at) for note in filter(None, [plan.warning(name)])]


def _attach(
    checked: CheckedFlow, template: str, at: Location, names: Mapping[str, Any], values: UnsavedValues
) -> str:
    """Add the files that an `attach` template names to `values`, and return the key of their list."""
    folders = _folders(checked.folder_of(at), is_template(template))
    paths = [_first_found(path, folders) for path in paths_in(template, names)]
    if paths and checked.sent:
        raise InputError(
            "A flow sent over HTTP or MCP cannot attach the server's files.", code="FILES_NOT_ALLOWED"
        )
    return values.add([read_attachment(path, values) for path in paths])


def routes_of(
    flow: Flow, override: str | None, default: str, known: Mapping[str, Any], settings: Settings
) -> list[tuple[int, ModelRoute, ModelOptions]]:
    """The models that a run will use, as far as they are known before it starts.

    Each comes with the index and the model options of the first step that uses it with those options.
    """
    found: dict[tuple[object, ...], tuple[int, ModelRoute, ModelOptions]] = {}
    for index, (step, around, names) in enumerate(_known_at_each_step(flow, known)):
        for voice in speakers(step, around).values():
            for written in (voice.model, *voice.fallback):
                if override or root_reads(written) <= names.keys():
                    with suppress(StepError):
                        model = override or render(written or "", names).strip() or default
                        for_chat = voice.is_written_for_chat
                        key = (model, voice.reasoning, voice.temperature, voice.max_tokens, for_chat)
                        if key not in found:
                            found[key] = index, route_for(model, settings, written_for_chat=for_chat), voice
    return list(found.values())


def model_warnings(checked: CheckedFlow, routes: list[tuple[int, ModelRoute, ModelOptions]]) -> list[Problem]:
    found: dict[str, Finding] = {}
    for index, route, voice in routes:
        for code, key, message in (
            ("RETIRING_MODEL", "model", route.shutdown_warning(date.today())),
            ("REASONING_ADAPTED", "reasoning", route.reasoning_warning(voice.reasoning, voice.max_tokens)),
            ("NO_EFFECT", "temperature", route.temperature_warning(voice.temperature, voice.reasoning)),
        ):
            if message:
                found.setdefault(message, Finding(code, message, (*checked.plan.locations[index], key)))
    return [checked.problem(finding) for finding in found.values()]


def _known_at_each_step(
    flow: Flow, known: Mapping[str, Any]
) -> Iterator[tuple[Step, tuple[Flow, ...], Mapping[str, Any]]]:
    """Each step in `walk` order, with the flows around it and the inputs that are known at submission."""
    by_flow: dict[int, Mapping[str, Any]] = {id(flow): known}
    for step, around in walk(flow):
        names = by_flow[id(around[-1])]
        yield step, around, names
        if isinstance(step, FlowStep):
            inner = {
                name: value
                for name, value in ({"input": names.get("input")} | step.flow.inputs).items()
                if name not in step.with_
            }
            for name, template in step.with_.items():
                if root_reads(template) <= names.keys():
                    with suppress(StepError):
                        inner[name] = render_value(template, names)
            by_flow[id(step.flow)] = inner


def _folders(flow_folder: Path, from_variable: bool) -> list[Path]:
    """The folders in which to look for a relative path, in order.

    A path written in the flow is looked for beside the flow first. A path from a variable is looked for in
    the current folder first.
    """
    return [Path(), flow_folder] if from_variable else [flow_folder, Path()]


def _first_found(path: Path, folders: list[Path]) -> Path:
    places = [folder / path for folder in folders]
    for place in places:
        with suppress(OSError, ValueError):
            if place.exists():
                return place
    return places[0]
