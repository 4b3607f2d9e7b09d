"""Finding the variables that stay constant through a run or a loop.

That decides when an attached file is read, and which part of a prompt is cached.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rondel_core.flow.model import Flow, FlowStep, ForEachStep, PromptStep, ShellStep, Step
from rondel_core.flow.queries import is_for_repository, uses_file_tools, walk
from rondel_core.languages.templates import BUILT_IN_NAMES, root_reads, template_reads
from rondel_core.planning.names import IN_FOR_EACH, IN_REPEAT, names_set_by_loop, variables_of

Names = frozenset[str]


def nesting(flow: Flow) -> Iterator[tuple[Step, ...]]:
    """For each step in `walk` order: the steps around it, outermost first, and then itself."""

    def visit(steps: Iterable[Step], around: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
        for step in steps:
            yield (*around, step)
            yield from visit(step.children(), (*around, step))

    return visit(flow.steps, ())


def known_at_submission(flow: Flow, line: Sequence[Step]) -> Names:
    """The names whose values are final before the run starts, as the last step of `line` sees them."""
    if flow.open_scope:
        return BUILT_IN_NAMES
    names = frozenset([*flow.inputs, *flow.optional, "input"]) - _written(flow.steps)
    for step in line[:-1]:
        names = _passed_into(step, names) if isinstance(step, FlowStep) else names
    return names | BUILT_IN_NAMES


def late_paths(flow: Flow, line: Sequence[Step]) -> list[int]:
    """The positions in `attach` of the paths that are not known until the step starts."""
    if not isinstance(step := line[-1], PromptStep) or not step.attach:
        return []
    if any(map(is_for_repository, line)):
        # Inside an `optimize` of a repository, files come from the try's copy, so none is read early.
        return list(range(len(step.attach)))
    known, own = known_at_submission(flow, line), item_paths(line)
    return [
        n
        for n, path in enumerate(step.attach)
        if n not in own and (flow.repo or not root_reads(path) <= known)
    ]


def batch_around(line: Sequence[Step]) -> ForEachStep | None:
    """The `for_each` whose `item` the last step of a `nesting` reads."""
    nearest = next((step for step in reversed(line[:-1]) if isinstance(step, ForEachStep | FlowStep)), None)
    return nearest if isinstance(nearest, ForEachStep) else None


def item_paths(line: Sequence[Step]) -> list[int]:
    """The positions in `attach` that name the current item's file, in a `for_each` over `files`.

    Those files are read at submission.
    """
    step, batch = line[-1], batch_around(line)
    if not (isinstance(step, PromptStep) and batch and batch.for_each.files) or any(
        map(is_for_repository, line)
    ):
        return []
    own = {f"{{{{{name}.path}}}}" for name in ("item", batch.for_each.item_as)}
    return [position for position, path in enumerate(step.attach) if "".join(path.split()) in own]


def shows_item_text(line: Sequence[Step]) -> bool:
    step, batch = line[-1], batch_around(line)
    assert isinstance(step, PromptStep) and batch
    whole_or_text = {f"{name}{field}" for name in ("item", batch.for_each.item_as) for field in ("", ".text")}
    read = template_reads([step.prompt, step.system])
    return any(".".join(name.split(".")[:2]) in whole_or_text for name in read)


def file_users(flow: Flow) -> list[int]:
    """The positions of the steps that run commands or use local files while the run is going.

    Such steps need permission, and must run on the host where the flow was submitted.
    """
    return [
        index
        for index, line in enumerate(nesting(flow))
        if isinstance(line[-1], ShellStep)
        or (flow.repo and index == 0)
        or late_paths(flow, line)
        or uses_file_tools(line[-1])
        or is_for_repository(line[-1])
    ]


def constant_in(loop: int, flow: Flow, line: Sequence[Step]) -> Names:
    """The names whose values are the same in every iteration of `line[loop]`, as `line[-1]` sees them."""
    if flow.open_scope:
        return BUILT_IN_NAMES
    every = {"input", "run"}
    for step, around in walk(flow):
        every |= {*variables_of([step]), *around[-1].inputs, *around[-1].optional}
    for step in line[:loop]:
        every |= names_set_by_loop(step)
    names = frozenset(every) - _written([line[loop]])
    for step in line[loop:]:
        names = _passed_into(step, names) if isinstance(step, FlowStep) else names - names_set_by_loop(step)
    return names | BUILT_IN_NAMES


def _written(steps: Sequence[Step]) -> Names:
    names = set(variables_of(steps))
    for step in steps:
        if not isinstance(step, FlowStep):
            names |= _written(step.children()) | (names_set_by_loop(step) - IN_REPEAT - IN_FOR_EACH)
    return frozenset(names)


def _passed_into(step: FlowStep, constant: Names) -> Names:
    given = {"input": "{{ input }}", **dict.fromkeys([*step.flow.inputs, *step.flow.optional]), **step.with_}
    passed = (name for name, template in given.items() if root_reads(template) <= constant | BUILT_IN_NAMES)
    return frozenset(passed) - _written(step.flow.steps)
