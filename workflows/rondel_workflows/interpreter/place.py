"""Where a step runs: its address and what it can read. Rebuilt from frames after continue-as-new."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from rondel_core.address import Address
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import EVERYTHING, Node, variable_read_by
from rondel_core.messages.tasks import FEEDBACK, REASONS, SHADOWING, Deadline, Workbench
from rondel_core.messages.verdict import Verdict, combine
from rondel_core.optimizing.reserves import HeldBack
from rondel_workflows.interpreter.state import Frame, Variables

_FOR_FUNCTIONS = ("input", "iteration", "item", REASONS)
_FREE_IN_PYTHON = ("iteration", "previous", "run", "loops")


@dataclass(frozen=True)
class Place:
    scopes: tuple[Variables, ...]
    """The scopes of variables, innermost first. Only the first is written to."""
    judged_in: Frame
    """The frame that collects the verdicts of the steps that end here."""
    built_ins: dict[str, Ref] = field(default_factory=dict)
    path: Address = field(default=Address())
    iteration: int | None = None
    label: str = ""
    """The innermost loop and its count, for Temporal's UI."""
    deadline: Deadline | None = None
    budgets: tuple[tuple[int, str], ...] = ()
    held_back: HeldBack | None = None
    width: int = 1
    public: bool = False
    """Whether the variables set here are the run's own, and so are reported to the store."""
    shown: bool = False
    """Whether a value made here becomes the run's best output so far."""
    only_shown: str | None = None
    attempt: str = ""
    """Added to a step's addresses, to tell them from those of an earlier attempt that its guard rejected."""
    abandoned: tuple[Callable[[], bool], ...] = ()
    """One function for each enclosing fan-out. It is true after a halt, or after a failure under `fail_fast`."""
    workbench: Workbench | None = None
    loop_names: tuple[dict[str, Ref], ...] = ()
    """The item and the index of each loop around this place, innermost first. They hide the flow's variables."""

    @property
    def variables(self) -> Variables:
        return self.scopes[0]

    def loop_holding(self, name: str) -> dict[str, Ref] | None:
        return next((names for names in self.loop_names if name in names), None)

    def has_failed(self, name: str) -> bool:
        """Whether the variable's step failed, which left it null or out of date."""
        if name == "previous_result":
            return self.variables.last is None and self.variables.passed_over is not None
        holders = (scope for scope in self.scopes if name in scope.names or name in scope.failed)
        return next((name in scope.failed for scope in holders), False)

    def shows(self, node: Node) -> bool:
        return self.shown and not node.aside and self.only_shown in (None, node.variable)

    def until(self, deadline: Deadline) -> Place:
        return replace(self, deadline=min(deadline, self.deadline or deadline))

    def count(self, verdict: Verdict) -> None:
        self.judged_in.verdict = combine(self.judged_in.verdict, verdict)

    def judged_apart(self, frame: Frame) -> Place:
        """Give a place whose steps add their verdicts to `frame`.

        Those verdicts reach the enclosing steps only if the frame's owner passes them on.
        """
        return replace(self, judged_in=frame)

    def of(self, node: Node) -> Place:
        return replace(self, path=self.path.step(node.id))

    def in_iteration(self, node: Node, number: int, count: int, **built_ins: Ref) -> Place:
        return replace(
            self,
            path=self.path.iteration(number),
            iteration=number,
            label=f"{node.label} {number}/{count} · ",
            built_ins={**self.built_ins, "iteration": number, **built_ins},
        )

    def in_branch(self, variables: Variables) -> Place:
        return replace(self, scopes=(variables, *self.scopes), public=False, shown=False)

    def read(self, names: Iterable[str]) -> dict[str, Ref]:
        found: dict[str, Ref] = {}
        layers = (*self.loop_names, *(scope.names for scope in self.scopes))
        for name in names:
            if name == EVERYTHING:
                found |= {key: self.built_ins[key] for key in _FOR_FUNCTIONS if key in self.built_ins}
                found[FEEDBACK] = self.built_ins.get("feedback")
                for layer in reversed(layers):
                    found |= layer
                if own := {key: found[key] for key in _FREE_IN_PYTHON if any(key in each for each in layers)}:
                    found[SHADOWING] = own
                found["previous_result"] = self.variables.last
            elif name == "previous_result":
                found[name] = self.variables.last
            elif name == "loops":
                found[name] = {
                    key: loop for scope in reversed(self.scopes) for key, loop in scope.loops.items()
                }
            else:
                variable = variable_read_by(name)
                for layer in (*layers, self.built_ins):
                    if variable in layer:
                        found[name] = layer[variable]
                        break
        return found
