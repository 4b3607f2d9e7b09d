"""A flow's skeleton: all that the workflow needs to walk it, and none of its text.

These classes are stored with each run, so a field can be added with a default, never changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

LOOP_UNITS = {"repeat": "iteration", "optimize": "iteration", "talk": "round", "for_each": "item"}
"""The kinds of step that are loops, each with the word for one pass through it."""
KEEP_A_BEST = ("repeat", "optimize")
ROOT = -1
EVERYTHING = "*"
"""In a list of the names that a step reads, this stands for every variable."""
_ALIAS_PREFIX = "__named_"


def alias_of(variable: str) -> str:
    """An identifier by which a template or an expression can read a variable such as `Lead Writer_output`."""
    return _ALIAS_PREFIX + variable.encode().hex()


def variable_read_by(name: str) -> str:
    """The variable behind an alias. Any other name reads the variable of that name."""
    with suppress(ValueError):
        if name.startswith(_ALIAS_PREFIX):
            return bytes.fromhex(name.removeprefix(_ALIAS_PREFIX)).decode()
    return name


@dataclass
class ConditionSkeleton:
    """One condition of a loop."""

    kind: Literal["check", "judge", "call"]
    """A `check` is an expression or a marker."""
    reads: list[str] = field(default_factory=list)
    votes: int = 1


@dataclass
class OptimizeSkeleton:
    proposing: int
    """How many of the node's steps are `propose`. `measure` follows them, and then `confirm`."""
    in_repository: bool = False
    candidates: int = 1
    samples: int | None = 1
    """None if the number follows from the noise."""
    gain_is_share: bool = False
    """The loop's `min_gain` is a fraction of the best score."""
    score_reads: list[str] = field(default_factory=list)
    """What `require` and the score read."""
    has_require: bool = False
    on_flows_files: bool = False
    """The loop improves the files of the flow's `repo`, and has no repository of its own."""
    confirming: int = 0
    measures_with: Literal["expressions", "commands", "models"] = "commands"
    """The least certain thing that `measure` uses. A function counts as a command."""
    rechecks_best: bool = False
    """When no try of an iteration beats the best's earlier score, the best is measured again."""
    probes: bool = False
    has_cases: bool = False
    case_fields: list[str] = field(default_factory=list)
    """The fields of a case that are measured. Empty if any of it may be."""
    cases_at_once: int = 1
    has_own_items: bool = False
    """`measure` has a `for_each` of model calls, so none of its items is held out."""


@dataclass
class PlanSkeleton:
    """What a `for_each` over a plan needs in order to report on each task."""

    summary_from: str | None = None
    """The variable that holds what the model said of its work."""
    check: int | None = None
    """The position of the `repeat` among the loop's steps whose check can be run before a task, if one can."""
    check_varies: bool = False
    """That check reads the item, so its result for one task says nothing of the next."""


@dataclass
class LoopSkeleton:
    cap: int = 0
    """The most iterations or rounds. Unused by a `for_each`, whose count is known only when it starts."""
    conditions: list[ConditionSkeleton] = field(default_factory=list)
    scored: bool = False
    check_reads: list[str] = field(default_factory=list)
    body_names: list[str] = field(default_factory=list)
    """The variables that make up `previous` and `best`."""
    keep: str | None = None
    collect: bool = False
    concurrency: int = 1
    parties: list[str] = field(default_factory=list)
    opening_reads: list[str] = field(default_factory=list)
    """What `over` or `topic` reads."""
    index_as: str | None = None
    count_as: str | None = None
    item_as: str | None = None
    share_variables: bool = False
    selects: bool = False
    fail_fast: bool = False
    patience: int | None = None
    min_gain: float = 0
    by_all: bool = False
    merge_variables: bool = False
    leaves_item: bool = False
    """Whether the loop's item is bound only to `item_as`, so that an outer `item` can still be read."""
    tells_reasons: bool = False
    """Whether the loop's prompts and functions are given `REASONS` automatically, as in a Python `repeat`."""
    partial: bool = False
    branches_at_once: int | None = None
    minimizes: bool = False
    optimize: OptimizeSkeleton | None = None
    plan: PlanSkeleton | None = None
    changes_files: bool = False
    """For a `for_each` in a flow with `repo`: its items may change the files."""
    has_free_items: bool = False
    """Its items or cases do nothing but ask models. So while one waits for a provider's batch, others may pass it."""
    tells_idle: bool = False
    """For a `repeat`: its steps read the built-in `idle`."""


@dataclass
class Node:
    index: int
    """The step's position in `flow.walk`, or `ROOT`."""
    id: str
    kind: str
    reads: list[str] = field(default_factory=list)
    when: list[str] | None = None
    """What `when` reads; None if the step has none."""
    output: list[str] | None = None
    """What a flow's `output` reads; None if it has none."""
    timeout: float | None = None
    retries: int | None = None
    on_error: Literal["fail", "continue", "keep"] = "fail"
    steps: list[Node] = field(default_factory=list)
    otherwise: list[Node] = field(default_factory=list)
    loop: LoopSkeleton = field(default_factory=LoopSkeleton)
    introduces: list[str] = field(default_factory=list)
    """The variables that this step defines and that no earlier step does.

    They are cleared, so that values from an earlier iteration are not read by mistake.
    """
    name: str | None = None
    variable: str | None = None
    aside: bool = False
    listed: bool = True
    guarded: bool = False
    budgeted: bool = False
    seconds: float | None = None
    """The time limit in the step's budget."""
    tool_reads: list[str] = field(default_factory=list)
    attach_reads: list[str] | None = None
    """The variables that the paths in `attach` read, or None if every file is read at submission."""

    lists_tools: bool = False
    """Whether the step uses tools of MCP servers, which have to be listed first."""
    mends: list[int] = field(default_factory=list)
    """The indexes of the earlier steps whose unmet checks are forgiven if this loop passes."""
    about: list[str] = field(default_factory=list)
    """For an approval: the variables that it shows, such as `draft` or `previous.draft`."""
    is_required: bool = False
    """For an approval: the run may not go on past it without a yes."""
    only_checks: bool = False
    """For a command whose result decides a `repeat`: what it writes in the copy is no part of the work."""
    has_repo: bool = False
    """For the root: the flow has `repo`. `reads` is then what its path reads."""
    judge: ConditionSkeleton | None = None
    """For a `judge` step. `loop.keep` is then the variable that its `of` names, if it is just that."""
    handles_null: bool = False
    """For a `set`: whether its expression handles a missing value itself, as with `??` or `?.`."""

    @property
    def is_check(self) -> bool:
        """Whether the step itself tests the work, apart from any step inside it."""
        search = self.loop.optimize
        return (
            self.guarded
            or bool(self.loop.conditions)
            or bool(search and (search.has_require or not self.loop.scored))
        )

    @property
    def label(self) -> str:
        return self.name or self.id

    def descendants(self) -> Iterator[Node]:
        """In file order, which is the order of their indexes."""
        for child in self.steps + self.otherwise:
            yield child
            yield from child.descendants()
