"""A judge's votes, for a loop's condition and for the `judge` step."""

from __future__ import annotations

from rondel_core.messages.refs import JOINED, SEQUENCE, Ref
from rondel_core.messages.results import CheckResult
from rondel_core.messages.skeleton import ConditionSkeleton
from rondel_core.messages.tasks import REQUEST, SUBJECT, TurnTask
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.walker import Visit
from rondel_workflows.steps.exchange import exchange


async def run_judge(visit: Visit) -> Ref:
    node, place = visit.node, visit.place
    assert node.judge is not None
    subject = place.read([node.loop.keep]).get(node.loop.keep) if node.loop.keep else place.variables.last
    prompts = (
        asked
        for scope in place.scopes
        for name, asked in scope.asked.items()
        if scope.names.get(name) == subject
    )
    given = {SUBJECT: subject, REQUEST: next(prompts, None) or place.read(["input"]).get("input")}
    votes = await take_votes(visit, place, node.judge, given)
    verdict = majority_of(votes)
    each = [{"passed": vote.passed, "reasons": vote.feedback} for vote in votes]
    return {"passed": verdict.passed, "reasons": verdict.feedback, "votes": [SEQUENCE, each]}


async def take_votes(
    visit: Visit,
    place: Place,
    judge: ConditionSkeleton,
    given: dict[str, Ref],
    part: str = "",
    position: int = 0,
) -> list[CheckResult]:
    """Ask for one vote after another, until the rest could not change the outcome."""
    votes: list[CheckResult] = []
    while (
        2 * (yes := sum(vote.passed for vote in votes)) <= judge.votes
        and 2 * (len(votes) - yes) < judge.votes
    ):
        own_part = f"{part}.vote{len(votes) + 1}".lstrip(".") if votes else part
        fields = visit.effects.step_fields(visit.node, place, judge.reads, own_part, given)
        task = TurnTask(**fields, role="judge", position=position, vote=len(votes))
        votes.append((await exchange(visit, place, "judge", task)).verdict or CheckResult())
    return votes


def majority_of(votes: list[CheckResult]) -> CheckResult:
    """The verdict, with the reasons of those who voted for it. A tie does not pass."""
    passed = votes[-1].passed  # Voting ended because this vote settled it.
    reasons = list(dict.fromkeys(vote.feedback for vote in votes if vote.passed == passed))
    return CheckResult(passed, feedback=[JOINED, "\n\n", reasons] if reasons[1:] else reasons[0])
