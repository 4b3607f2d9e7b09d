"""What the two ways of comparing tries have in common: by samples, and on cases."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from rondel_core.messages.refs import Ref, word
from rondel_core.optimizing.keeping import Claim
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import TryState
from rondel_workflows.steps.optimizing.tries import Trials

NOT_COMPARED = word("The run did not get to compare the best with the start on new measurements.")


@dataclass(frozen=True)
class Standing:
    """Whether the best is known to be better than the start, and what that rests on."""

    improved: bool
    evidence: list[Ref] = field(default_factory=list)
    claim: Claim | None = None
    held_out: int = 0
    """If the claim is about held-out cases: how many."""
    suspect: str | None = None


class Method(ABC):
    """Each method goes on from the state of the try, so it can be called again after continue-as-new."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._search, self._options, self._goal = (
            trials,
            trials.search,
            trials.options,
            trials.goal,
        )

    @abstractmethod
    async def measure_start(self) -> None: ...

    @abstractmethod
    def tries_at_once(self) -> int: ...

    @abstractmethod
    async def measure(self, made: TryState, place: Place) -> None:
        """Measure a try far enough to rank it. Give it a `reason` if it is out."""

    @abstractmethod
    def lead_of(self, made: TryState) -> float:
        """The try with the largest lead is the first that may be kept."""

    @abstractmethod
    async def settle(self, made: TryState) -> None:
        """Measure a try until it `is_ahead` or has a `reason`."""

    async def look_again(self) -> None:  # noqa: B027
        """No try has been kept. Clear the `reason` of any that deserves more measuring."""

    @abstractmethod
    def scores_as_the_best_does(self, made: TryState) -> bool: ...

    @abstractmethod
    async def notices(self, made: TryState, spoiled: TryState) -> bool:
        """Whether `measure` can tell a try from the same try with its files spoiled."""

    async def adopt(self, made: TryState) -> None:  # noqa: B027
        """Prepare a try to be the best. It can still get a `reason`."""

    @abstractmethod
    def standing_so_far(self, best: TryState) -> Standing:
        """What is known of a try that has just been kept."""

    @abstractmethod
    async def compare_with_start(self, last: TryState) -> None:
        """Take the measurements of the last comparison into `last`."""

    @abstractmethod
    def standing_after(self, last: TryState) -> Standing | None:
        """What those show, even if a budget cut them short. None if they change nothing."""
