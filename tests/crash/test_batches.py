"""A worker is killed at each move of a provider's batch. A seeded slice runs by default, as for the matrix.

In RONDEL_TEST_KIND, these are `economy`.
"""

import itertools
import math
import os
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from providers.batch_desk import BatchDesk, Plan, config_for

from crash import victim
from crash.test_matrix import LANES, PROTOCOLS, WHOLE, matrix  # noqa: F401
from kinds import RUN_ID, answer, run_of
from support import eventually


def cases_for(store_kind):
    cases = [
        ("hurried" if "cancel" in boundary else kind, boundary, nth, protocol)
        for kind, boundary, nth, protocol in itertools.product(
            ("batched", "unanswered"), victim.AROUND_A_BATCH, (1, 2), PROTOCOLS
        )
        if not (boundary == "after the upload" and protocol == "messages")
        if nth == 1 or not ("cancel" in boundary or kind == "unanswered")
        if kind == "batched" or boundary in ("after the creation", "before the collection")
    ]
    by_boundary = {case[1]: case for case in random.Random(store_kind).sample(cases, len(cases))}
    return (
        cases
        if WHOLE
        else [by_boundary[name] for name in ("after the upload", "after the creation", "after a cancel")]
    )


@pytest.fixture
def desk(matrix, config):  # noqa: F811
    def plan(batch):
        desk.is_unanswered = " unanswered " in str(batch.lines)
        return Plan(math.inf, 0.5) if " hurried " in str(batch.lines) else Plan()

    with BatchDesk() as desk:
        config(config_for(desk.url))
        desk.script(answer)
        desk.plan, desk.loses_reply = plan, lambda what: what == "create" and desk.is_unanswered
        yield desk


@pytest.mark.parametrize("store_kind", ["sqlite", "postgresql"])
@pytest.mark.timeout(1800 if WHOLE else 200)
@pytest.mark.long
def test_no_request_is_bought_twice_and_the_ledger_is_the_providers(matrix, desk, store_kind):  # noqa: F811
    def outcome(numbered):
        number, (kind, boundary, nth, protocol) = numbered
        run_id = f"case-{number}"
        env = matrix.env | {"RONDEL_TASK_QUEUE": run_id, "CASE_PROTOCOL": protocol}
        assert matrix.process(victim.start_and_die, env, run_id, kind, boundary, nth) == -signal.SIGKILL, (
            numbered
        )
        assert matrix.process(victim.survive, env, run_id, False) == 0, numbered
        run = matrix.client.get(run_id)
        said = {RUN_ID.sub("", turn.prompt[-1]["content"]) for turn in run.transcript(prompts=True)}
        return run.status().verdict, len(said), run.status().cost

    if "economy" not in os.environ.get("RONDEL_TEST_KIND", "economy").split(","):
        pytest.skip("RONDEL_TEST_KIND names other kinds")
    cases = cases_for(store_kind)
    with ThreadPoolExecutor(LANES[store_kind]) as lanes:
        outcomes = list(lanes.map(outcome, enumerate(cases)))
    print(f"\n{store_kind}: {len(cases)} kills, {len(desk.requests)} requests, {len(desk.batches)} batches")
    assert {(verdict, turns, cost.unconfirmed_calls) for verdict, turns, cost in outcomes} == {("done", 8, 0)}
    assert set(Counter((run_of(request), request.prompt) for request in desk.requests).values()) == {1}
    assert (len(desk.requests), sum(cost.usd for *_, cost in outcomes)) == (8 * len(cases), desk.usd)
    with victim.client_for(matrix.env):  # A worker removes what a run's last worker had no time to.
        eventually(lambda: not desk.left_behind)
