"""What a run was asked to do. It is stored once and never changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_core.module_names import ModuleName

FORMAT = 3
OwnCode = Literal["program", "function"]
"""A run whose prompts Rondel does not write: one of `rondel exec`, or of a durable function."""
ReplayMode = Literal["on", "off", "strict"]
SESSION = "__session"
"""Among the `carried` variables: the id of the session that later runs will go on with."""


@dataclass(frozen=True)
class App:
    """Where a run's functions come from, so that `resume` can load them."""

    folder: str
    modules: list[str] = field(default_factory=list)
    target: str | None = None
    """`file.py:name`."""
    script: str | None = None
    arguments: list[str] = field(default_factory=list)
    flow_name: str | None = None
    """The full name of a Python flow, an agent or a durable function: `module:variable`."""
    flow_file: str | None = None
    """Where that module was on the host that submitted the run."""

    def place_of_flow(self) -> tuple[ModuleName, str] | None:
        """The module that holds the run's Python flow, and its variable there, which is "" if not known."""
        if self.flow_name:
            module, _, variable = self.flow_name.rpartition(":")
            file = Path(self.flow_file or Path(self.folder, f"{module}.py"))
            return ModuleName(tuple(module.split("/")), file), variable
        module, _, variable = (self.target or self.script or "").partition(".py:")
        if not module:
            return None
        return ModuleName.written_as(f"{module.removesuffix('.py')}.py", Path(self.folder)), variable


@dataclass(frozen=True)
class Submission:
    flow: dict[str, Any]
    """The flow model's data, with sub-flows inside it."""
    plan: Node
    input: Ref = None
    inputs: dict[str, Ref] = field(default_factory=dict)
    files: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each file of items or cases, by its step's index: their key and their count.

    A file of held-out cases is under `INDEX.held_out`.
    """
    model: str | None = None
    """A model that replaces every model named in the flow."""
    default_model: str | None = None
    """`RONDEL_MODEL` as the submitter had it, so that a resume from another shell does not change it."""
    app: App | None = None
    carried: dict[str, Ref] = field(default_factory=dict)
    """Variables from a session. Unlike `inputs`, they may have moved on when the same id is started again."""
    folder: str | None = None
    host: str | None = None
    """For a flow that touches files: where it was submitted, which is where it must run."""
    budget: dict[str, Any] | None = None
    """The flow's budget. Any limits that were given at the start of the run override the flow's own."""
    origin: str | None = None
    """For a fork: the run at the start of its chain of forks."""
    limit: int | None = None
    """Run only the first items of each outermost `for_each`."""
    loop_budgets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a fork: limits in place of a loop's own, by its step's index."""
    sent: bool = False
    """The flow came over HTTP or MCP, so its templates are rendered where they cannot take a worker down."""
    attached: dict[str, str] = field(default_factory=dict)
    """For each `attach` path that was read at submission, by `step index.position`: the key of its attachments."""
    format: int = 1
    """`FORMAT` when it was submitted. A fork that keeps the flow keeps this too."""
    parents_budgets: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """For a run that a step started: the scope and the limits of each budget around that step."""
    own_code: OwnCode | None = None
    piped: str | None = None
    """For a program: the key of its standard input, in base64."""
    attached_by_item: dict[str, str] = field(default_factory=dict)
    """For each step that attaches its item's file, by its index: the key of a list with an entry for each item.

    An entry is an attachment, null for a text file, or a text that says why the file cannot be attached.
    """
    reuse: str | None = None
    """An earlier run whose answers are reused for identical requests in this run."""
    redone: str | None = None
    """For a fork: its `after_iteration` and `redo`, so that other choices are refused under the same id."""
    plans: dict[str, str] = field(default_factory=dict)
    """For each `for_each` over a plan, by its step's index: the plan's path from the top of the repository."""
    held_out_files: list[str] = field(default_factory=list)
    """The files that hold held-out cases. No command in a try's copy may read them."""
    local_turns: bool = False
    """`RONDEL_TURNS` as the submitter had it."""
