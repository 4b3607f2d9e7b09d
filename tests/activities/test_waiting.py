"""Faults of the account or the provider belong to the run, which waits for them or fails and can be resumed."""

import collections
import time
from datetime import UTC, datetime

import pytest

from rondel.testing import Reply
from support import ONE_PROMPT, echo, eventually, flow

NO_QUOTA = Reply.error(429, "You exceeded your current quota.", code="insufficient_quota")


def batch(rows, concurrency=1, **top):
    each = {"over": list(range(rows)), "concurrency": concurrency, "steps": [{"prompt": "{{ item }}"}]}
    return flow({"id": "rows", "for_each": each, "on_error": "continue"}, **top)


class Quota:
    """An account that answers so many requests, and then none until it is reset."""

    def __init__(self, answers, refusal=NO_QUOTA):
        self.left, self.refusal, self.paid = answers, refusal, collections.Counter()

    def __call__(self, request):
        if self.left <= 0:
            return self.refusal
        self.left -= 1
        self.paid[request.prompt] += 1
        return request.prompt

    def reset(self):
        self.left = 10**6


@pytest.mark.parametrize(
    ("refusal", "code"), [(NO_QUOTA, "QUOTA_EXHAUSTED"), (Reply.error(401), "AUTHENTICATION_FAILED")]
)
def test_a_fault_of_the_account_fails_the_run_and_no_item(client, model, refusal, code):
    model.script(quota := Quota(2, refusal))
    run = client.run(batch(12))
    assert run.status == "failed"
    assert run.error.code == code
    assert run.items.failed == 0
    quota.reset()
    assert client.resume(run.id).output == [str(row) for row in range(12)]


def test_a_fault_of_the_input_fails_its_item_alone(client, model):
    model.script(echo)
    model.when("1", Reply.error(400, "too long", code="context_length_exceeded"))
    run = client.run(batch(3))
    assert run.status == "completed"
    assert run.output == ["0", None, "2"]


def test_a_stated_reset_an_hour_off_is_waited_for_and_status_says_when(rondel_client, model):
    model.script(Reply.error(429, retry_after=3600))
    run = rondel_client.start(ONE_PROMPT)
    status = eventually(lambda: (status := run.status()).status != "running" and model.requests and status)
    assert status.waiting_for == "retry"
    assert (status.retry_at - datetime.now(UTC)).total_seconds() == pytest.approx(3600, abs=120)


def test_a_stated_reset_beyond_max_wait_fails_at_once_and_is_named(client, model):
    model.script(Reply.error(429, retry_after=3600))
    run = client.run(ONE_PROMPT | {"max_wait": "10m"})
    assert run.status == "failed"
    assert "past the limit of 10" in run.error.message
    assert len(model.requests) == 1


@pytest.mark.parametrize("period", ["requests per day (RPD)", "your weekly limit"])
def test_a_spent_quota_for_a_period_is_not_taken_for_throttling(rondel_client, model, period):
    model.script(Reply.error(429, f"Limit reached on {period}."))
    ended = rondel_client.start(ONE_PROMPT).result(timeout=20)
    assert ended.error.code == "QUOTA_EXHAUSTED"
    assert len(model.requests) == 1


def test_a_time_budget_ends_a_wait(client, model):
    model.script(NO_QUOTA)
    assert client.run(ONE_PROMPT | {"max_wait": "8h", "budget": {"time": 2}}).stop_reason == "budget"


def test_a_fallback_is_tried_before_any_wait(client, model):
    model.script(lambda request: "fine" if request.model == "gpt-4o" else NO_QUOTA)
    run = client.run(flow({"prompt": "x", "fallback": ["gpt-4o"]}, max_wait="8h"))
    assert run.output == "fine"
    assert len(model.requests) == 2


@pytest.mark.long
def test_with_max_wait_a_batch_outlasts_a_spent_quota_and_the_death_of_its_worker(cli, client, model):
    model.script(quota := Quota(49))
    first = cli.worker()
    run = client.get(cli.json("start", cli.file(batch(200, concurrency=8)), "--max-wait", "8h")["id"])
    eventually(lambda: run.status().waiting_for == "retry" and run.status().items.passed == 49)
    first.kill()
    first.wait()
    refused = len(model.requests)
    cli.worker()
    model.wait_for(refused + 1)
    time.sleep(0.5)
    quota.reset()
    assert run.result().output == [str(row) for row in range(200)]
    assert set(quota.paid.values()) == {1}


@pytest.mark.long
def test_without_max_wait_that_batch_fails_and_resume_finishes_it(cli, client, model):
    model.script(quota := Quota(49))
    failed = client.run(batch(200, concurrency=8))
    assert failed.error.code == "QUOTA_EXHAUSTED"
    assert "max_wait" in failed.error.message
    quota.reset()
    (resumed,) = cli.json("resume", "--all", "--failed")
    assert resumed["output"] == [str(row) for row in range(200)]
    assert set(quota.paid.values()) == {1}
