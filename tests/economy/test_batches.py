"""Runs whose turns go in providers' batches."""

import math
import random
import time
from collections import Counter
from contextlib import suppress
from decimal import Decimal

import pytest
from providers.batch_desk import MODELS, Plan

import rondel
from kinds import CASES, KINDS, answer
from rondel.testing import Reply
from support import eventually, flow

BOTH = pytest.mark.parametrize("protocol", ["chat", pytest.param("messages", marks=pytest.mark.long)])
NEVER = Plan(math.inf, 0.5)


def listed(count, steps=2, protocol="chat", **loop):
    body = [
        {
            "id": f"s{n}",
            "prompt": "{{ previous_result }}" if n else "item {{ item }}\u2028.",
            "max_tokens": 50,
        }
        for n in range(steps)
    ]
    return flow({"id": "each", "for_each": {"over": list(range(count)), "steps": body, **loop}}) | {
        "model": MODELS[protocol]
    }


def expected(count, steps=2):
    return [f"{'<' * steps}item {n}\u2028.{'>' * steps}" for n in range(count)]


def sizes(desk):
    return [len(batch.lines) for batch in desk.batches.values()]


def is_square(run, desk):
    """The ledger is the provider's, nothing was bought twice, and nothing is left there."""
    assert (run.cost.usd, run.cost.unconfirmed_calls, desk.left_behind, desk.refused) == (desk.usd, 0, [], [])
    return max(Counter(request.prompt for request in desk.requests).values()) == 1


def waiting(client):
    return eventually(
        lambda: (
            (run := client.get("job").status()).waiting_for == "batch"
            and run.batches[-1].state == "running"
            and run
        ),
        rondel.RondelError,
    )


@pytest.mark.parametrize(
    ("protocol", "store_kind"), [("chat", "sqlite"), ("responses", "sqlite"), ("messages", "postgresql")]
)
def test_each_step_of_all_the_items_is_one_batch_at_half_price(protocol, client, desk):
    run = client.run(listed(30, protocol=protocol), economy="1h")
    assert (run.output, sizes(desk), is_square(run, desk)) == (expected(30), [30, 29], True)
    assert (run.cost.usd + run.cost.saved_usd, [batch.state for batch in run.batches]) == (
        desk.uncached_usd,
        ["completed"] * 2,
    )
    turns = client.get(run.id).transcript(prompts=True)
    assert (len(turns), sum(turn.usd for turn in turns), turns[-1].prompt[0]["content"][0]) == (
        60,
        desk.usd,
        "<",
    )


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[] if kind == "judge" else pytest.mark.long) for kind in [*KINDS, "cases"]],
)
def test_every_kind_of_flow_gives_what_a_usual_run_gives(kind, client, desk):
    desk.script(answer)
    source = KINDS.get(kind, CASES)
    usual, cheap = (
        client.run(source, "case-1", model=MODELS["responses"], economy=each) for each in (None, "1h")
    )
    said = [
        sorted((turn.path, turn.text) for turn in client.get(run.id).transcript()) for run in (usual, cheap)
    ]
    assert (cheap.output, cheap.verdict, said[1]) == (usual.output, usual.verdict, said[0])
    assert (usual.cost.usd + cheap.cost.usd, cheap.cost.usd < usual.cost.usd) == (desk.usd, True)


@BOTH
def test_a_bad_line_fails_its_item_and_one_that_expired_or_met_an_outage_is_tried_again(
    protocol, client, desk
):
    desk.when("item 2\u2028", Reply.error(400, "Not this one."))
    desk.when("item 3\u2028", Reply.error(500, "Oops."), "again")
    desk.plan = lambda batch: Plan(share=1 if desk.batches else 0.6)
    run = client.run(keep_going(listed(11, 1, protocol)), economy="1h")
    assert (run.output, sizes(desk)) == ([*expected(2, 1), None, "again", *expected(11, 1)[4:]], [10, 5])
    assert (run.cost.usd, run.verdict, run.batches[0].state) == (desk.usd, "not_passed", "expired")


def keep_going(source):
    source["steps"][0]["on_error"] = "continue"
    return source


def test_an_item_that_fails_its_loop_loses_no_answer_of_the_others(client, desk):
    desk.when("item 2\u2028", Reply.error(400, "Not this one."), "mended")
    run = client.run(listed(6, 1), economy="1h")
    assert run.status == "failed"
    run = client.get(run.id).resume()
    assert (run.output[2], len(desk.requests), run.cost.usd) == ("mended", 7, desk.usd)


@BOTH
@pytest.mark.long
def test_a_batch_that_never_ends_is_cancelled_in_time_and_what_finished_is_kept(protocol, client, desk):
    desk.plan = lambda batch: NEVER
    run = client.run(listed(9, 3, protocol), economy="12s")
    assert (run.output, is_square(run, desk), run.ended_at <= run.economy_until) == (
        expected(9, 3),
        True,
        True,
    )
    assert (run.batches[0].state, len(desk.batched) >= 4) == ("cancelled", True)


@pytest.mark.long
def test_hurry_ends_the_wait_and_status_says_what_the_wait_is_for(cli, client, desk, behind):
    desk.plan = lambda batch: NEVER
    ending = behind(listed(8), economy="8h")
    batch = waiting(client).batches[0]
    assert (batch.id, batch.provider, batch.requests) == (next(iter(desk.batches)), "chat", 8)
    assert (
        f"8 requests at chat since {batch.submitted_at:%Y-%m-%d %H:%M:%S} UTC" in cli("status", "job").stdout
    )
    watching = cli.spawn("watch", "job")
    eventually(lambda: "8 requests at chat since" in watching.log.read_text())
    with pytest.raises(rondel.RondelError, match="would buy again"):
        client.get("job").fork()
    cli("hurry", "job")
    run = ending.result(60)
    assert (run.output, is_square(run, desk), len(desk.batched)) == (expected(8), True, 4)


@BOTH
def test_a_cancel_bills_what_finished_and_a_fork_does_not_buy_it_again(protocol, client, desk, behind):
    desk.plan = lambda batch: Plan() if desk.batches else NEVER
    behind(listed(9, 1, protocol), economy="8h")
    waiting(client)
    run = client.get("job").cancel()
    assert (run.status, is_square(run, desk), len(desk.batched)) == ("cancelled", True, 4)
    fork = client.get("job").fork().result()
    assert (fork.output, len(desk.requests), fork.cost.reused_usd) == (expected(9, 1), 9, run.cost.usd)
    assert run.cost.usd + fork.cost.usd == desk.usd


@pytest.mark.long
def test_with_no_worker_a_batch_goes_on_and_delete_leaves_it_billed_and_removed(cli, desk):
    desk.plan = lambda batch: NEVER
    process = cli.spawn("run", cli.file(listed(7, 1)), "--id", "job", "--economy", "8h")
    eventually(lambda: "as the batch" in process.log.read_text())
    process.kill()
    process.wait()
    eventually(lambda: "has had a batch since" in (cli.json("status", "job")["waiting_reason"] or ""))
    desk.before = lambda what: Reply.error(503, "Away.")
    assert "The bill is not final" in cli("cancel", "job").stderr
    desk.before = lambda what: None
    status = cli.json("delete", "job")
    assert (Decimal(status["cost"]["usd"]), len(desk.batched), desk.left_behind) == (desk.usd, 3, [])
    assert not any(b"item 2" in path.read_bytes() for path in cli.folder.glob("rondel.db*"))


@pytest.mark.long
def test_a_paused_run_sends_no_batch_and_a_steer_does_not_change_one_that_was_sent(client, desk, behind):
    desk.plan = lambda batch: Plan(math.inf) if not desk.batches else Plan()
    ending = behind(listed(4), economy="8h")
    waiting(client)
    client.get("job").steer("Be brief.")
    client.get("job").pause()
    next(iter(desk.batches.values())).plan = Plan()
    eventually(lambda: client.get("job").status().batches[0].state == "completed")
    assert (client.get("job").status().cost.usd, len(desk.batches)) == (desk.usd, 1)
    client.get("job").unpause()
    run, sent = ending.result(60), sorted(request.prompt for request in desk.requests)
    assert (
        sorted(
            turn.prompt[-1]["content"] for turn in client.get(run.id).transcript(prompts=True) if turn.model
        )
        == sent
    )


@BOTH
def test_a_creation_whose_reply_is_lost_is_found_and_not_made_again(protocol, client, desk):
    desk.loses_reply = lambda what: what == "create" and len(desk.batches) == 1
    run = client.run(listed(5, 2, protocol), economy="1h")
    assert (run.output, sizes(desk), is_square(run, desk)) == (expected(5), [5, 4], True)


@pytest.mark.long
def test_an_anthropic_batch_that_cannot_be_found_in_time_is_left_alone_and_unconfirmed(client, desk):
    desk.loses_reply, desk.plan = (lambda what: what == "create"), (lambda batch: NEVER)
    run = client.run(listed(5, 1, "messages"), economy="6s")
    assert (run.output, run.cost.unconfirmed_calls, run.batches[0].state) == (expected(5, 1), 4, "lost")
    assert ([batch.status for batch in desk.batches.values()], "unconfirmed" in run.warnings[0]) == (
        ["in_progress"],
        True,
    )


@pytest.mark.long
def test_a_batch_too_large_for_the_accounts_queue_goes_in_parts(client, desk):
    desk.most_queued = 5
    run = client.run(listed(17, 1), economy="1h")
    assert (run.output, is_square(run, desk), len(desk.batched)) == (expected(17, 1), True, 16)


@pytest.mark.long
def test_a_server_that_refuses_batches_is_used_as_usual_with_a_warning(client, desk):
    desk.before = lambda what: Reply.error(404, "No such path.")
    run = client.run(listed(4), economy="1h")
    assert (run.output, run.cost.usd, "at the full price" in run.warnings[0]) == (expected(4), desk.usd, True)


@pytest.mark.parametrize(
    ("when", "error", "code"),
    [
        ("create", Reply.error(401, "Incorrect API key."), "AUTHENTICATION_FAILED"),
        ("look", Reply.error(401, "Incorrect API key."), "AUTHENTICATION_FAILED"),
        ("create", Reply.error(429, "insufficient_quota"), "QUOTA_EXHAUSTED"),
    ],
)
@pytest.mark.long
def test_a_bad_key_or_a_spent_quota_fails_the_run_which_can_be_resumed(when, error, code, client, desk):
    desk.before = lambda what: error if what == when else None
    run = client.run(listed(4, 1), economy="1h")
    assert run.error.code == code
    desk.before = lambda what: None
    run = client.get(run.id).resume()
    assert (run.output, is_square(run, desk), len(desk.batched)) == (expected(4, 1), True, 3)


@pytest.mark.long
def test_with_max_wait_a_batch_waits_for_its_quota(client, desk):
    refusals = [Reply.error(429, "insufficient_quota")] * 2
    desk.before = lambda what: refusals.pop() if what == "create" and refusals else None
    run = client.run(listed(4, 1), economy="1h", max_wait="1h")
    assert (run.output, is_square(run, desk), len(desk.batched)) == (expected(4, 1), True, 3)


def test_a_batch_holds_only_what_the_budget_can_reserve(client, desk):
    run = client.run(listed(20, 1, "messages"), economy="1h", max_usd=0.003)
    assert (run.output, is_square(run, desk), 1 < max(sizes(desk)) < 10) == (expected(20, 1), True, True)


def test_under_a_limit_on_calls_as_many_items_end_as_in_a_usual_run(client, desk):
    run = client.run(listed(20), economy="1h", max_calls=12)
    assert (run.stop_reason, run.items.passed, len(desk.requests)) == ("budget", 6, 12)


@pytest.mark.long
def test_a_reply_that_is_cut_at_its_share_of_the_budget_is_asked_for_again(client, desk):
    def long_if_allowed(request):
        return Reply("whole") if request.body["max_tokens"] > 2000 else Reply("cut", finish_reason="length")

    desk.when("item 3", long_if_allowed)
    source = listed(40, 1, "messages")
    del source["steps"][0]["for_each"]["steps"][0]["max_tokens"]
    run = client.run(source, economy="1h", max_usd=0.3)
    assert (run.verdict, run.output[3], run.cost.usd) == ("done", "whole", desk.usd)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 24))])
@pytest.mark.long
def test_with_random_budgets_deadlines_failures_and_hurries_no_item_is_lost_or_doubled(
    seed, client, desk, behind
):
    chance, answered = random.Random(seed), Counter()
    count, steps, protocol = chance.randint(3, 14), chance.randint(1, 3), chance.choice(list(MODELS))
    budget = chance.choice(
        [
            {},
            {"max_calls": chance.randint(2, 50)},
            {"max_usd": chance.uniform(0.002, 0.02) / (1 if protocol == "messages" else 20)},
        ]
    )

    def sometimes_fails(request):
        if request in desk.batched and chance.random() < 0.15:
            return Reply.error(chance.choice([429, 500]), "Not now.")
        answered[request.prompt] += 1
        return f"<{request.prompt}>"

    desk.script(sometimes_fails)
    desk.plan = lambda batch: Plan(chance.choice([0, 0, 0.5, math.inf]), chance.choice([1, 1, 0.5, 0]))
    ending = behind(
        listed(count, steps, protocol, concurrency=chance.choice([1, 4])),
        economy=f"{chance.randint(5, 10)}s",
        **budget,
    )
    if chance.random() < 0.4:
        eventually(lambda: desk.batches or ending.done())
        time.sleep(chance.random())
        with suppress(rondel.InputError):  # It has ended.
            client.get("job").hurry()
    run = ending.result(80)
    assert (run.cost.usd, max(answered.values(), default=1), desk.left_behind) == (desk.usd, 1, [])
    assert (desk.usd <= budget.get("max_usd", 1), len(desk.requests) <= budget.get("max_calls", 999)) == (
        True,
        True,
    )
    if run.stop_reason == "budget":
        run = client.get("job").fork(max_usd=1, max_calls=999, economy="off").result()
    assert (run.output, max(answered.values())) == (expected(count, steps), 1)


@pytest.mark.parametrize("shape", ["parallel", "for_each"])
@pytest.mark.long
def test_an_approval_does_not_hold_up_the_branches_that_wait_for_batches(shape, client, desk, behind):
    source, asking = listed(3), {"approval": "Go on?"}
    if shape == "parallel":
        source["steps"] = [{"parallel": [asking, *source["steps"]]}]
    else:
        loop = source["steps"][0]["for_each"]
        loop |= {
            "over": [9, 0, 1, 2],
            "concurrency": 3,
            "steps": [asking | {"when": "item == 9"}, *loop["steps"]],
        }
    ending = behind(source, economy="8h")
    eventually(lambda: len(desk.requests) == 6, seconds=25)
    client.get("job").approve()
    assert (is_square(ending.result(60), desk), len(desk.requests) - len(desk.batched)) == (True, 1)


def test_reuse_takes_what_a_cancelled_runs_batch_had_finished(client, desk, behind):
    desk.plan = lambda batch: NEVER
    behind(source := listed(9, 1), economy="8h")
    waiting(client)
    with pytest.raises(rondel.RondelError, match="would buy again"):
        client.run(source, reuse="job")
    paid = client.get("job").cancel().cost.usd
    source["steps"][0]["for_each"]["over"].reverse()
    run = client.run(source, reuse="job")
    assert (run.output, len(desk.requests), run.cost.reused_usd) == (expected(9, 1)[::-1], 9, paid)


@pytest.mark.long
def test_a_time_budget_too_short_for_a_batch_is_kept_and_said(client, desk):
    run = client.run(listed(3) | {"budget": {"time": 60}}, economy="8h")
    assert (run.output, sizes(desk), "too little time" in run.warnings[0]) == (expected(3), [], True)
