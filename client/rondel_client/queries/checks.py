"""What a loop's judges and `until` functions made of one iteration."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count, takewhile
from typing import Any, TypedDict

from rondel_core import limits
from rondel_core.address import Address
from rondel_core.messages.results import CheckResult, FunctionResult, TurnResult
from rondel_store import Transaction
from rondel_store.runs import results
from rondel_store.runs.values import Values

_CONDITIONS = [f"until{position}" for position in range(8)]


class Check(TypedDict):
    passed: bool
    feedback: Any


class Checks:
    def __init__(self, tx: Transaction, run_id: str, values: Values) -> None:
        self._tx, self._run_id, self._values = tx, run_id, values

    def of_functions(self, iteration: Address) -> list[Check]:
        addresses = [iteration.with_part(part) for part in _CONDITIONS]
        found = results.among(self._tx, self._run_id, addresses, FunctionResult).values()
        return [self._as_check(each.verdict) for each in found if each.verdict]

    def votes_of(self, judge: Address) -> list[Check]:
        """The votes cast so far. `judge` is the address of the first."""
        votes = takewhile(bool, (self._vote(judge, number) for number in count(1)))
        return [self._as_check(vote) for vote in votes if vote]

    def objections(self, iteration: Address, judge_steps: Iterable[str]) -> list[Any]:
        """The reasons of each function and each judge that did not pass the iteration."""
        against = [check for check in self.of_functions(iteration) if not check["passed"]]
        judges = [*map(iteration.step, judge_steps), *map(iteration.step("judge").with_part, _CONDITIONS)]
        for votes in map(self.votes_of, judges):
            if votes and not votes[-1]["passed"]:  # Voting ends with the vote that settles it.
                against += [vote for vote in votes if not vote["passed"]]
        return [check["feedback"] for check in against if check["feedback"]]

    def _vote(self, judge: Address, number: int) -> CheckResult | None:
        own = [judge.part, f"vote{number}" if number > 1 else ""]
        tries = (".".join(filter(None, (*own, str(repair or "")))) for repair in range(1 + limits.REPAIRS))
        found = results.among(self._tx, self._run_id, list(map(judge.path.with_part, tries)), TurnResult)
        return next((each.verdict for each in found.values() if each.verdict), None)

    def _as_check(self, verdict: CheckResult) -> Check:
        return Check(passed=verdict.passed, feedback=self._values.resolve(verdict.feedback))
