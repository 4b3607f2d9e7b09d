"""Budgets hold against the endpoint's own bill; plateaus, rate limits and fallbacks."""

import random
import re
import threading
import time
from decimal import Decimal

import pytest
import yaml

import rondel
from rondel import Client, InputError
from rondel.testing import Reply
from rondel.testing._writing import WRITERS
from support import ONE_PROMPT, TAGLINE, eventually, flow, sized, tagline_answer

LONG_CONTEXT = 272_000
TIERS = {"default": 1, "flex": Decimal("0.5"), "priority": 2}


def price(tier, fresh, written_to_cache, read_from_cache, output):
    """OpenAI's list for gpt-6-luna, kept apart from the one that Rondel uses."""
    is_long = fresh + written_to_cache + read_from_cache > LONG_CONTEXT
    sent = fresh * Decimal("0.1") + written_to_cache * Decimal("0.125") + read_from_cache * Decimal("0.01")
    reply = output * Decimal("0.5")
    return (2 * sent + Decimal("1.5") * reply if is_long else sent + reply) * TIERS[tier] / 10**6


class Meter:
    """An endpoint that obeys `max_tokens`, and charges in full even for the calls that it cuts short."""

    def __init__(self, pick, account_tier="default", failures=0.0):
        self.pick, self.account_tier, self.failures, self.usd, self.tokens = (
            pick,
            account_tier,
            failures,
            0,
            0,
        )

    def __call__(self, request):
        if self.pick.random() < self.failures / 2:
            return Reply.error(500)
        tier = request.body.get("service_tier", self.account_tier)
        read, wanted = len(request.prompt.encode()), self.pick.choice([5, 80, 400, 900])
        written = min(wanted, request.body.get("max_tokens") or request.body["max_output_tokens"])
        to_cache, from_cache = self.pick.choice([(0, 0), (read, 0), (read, 0), (read // 3, read // 2)])
        self.usd += price(tier, read - to_cache - from_cache, to_cache, from_cache, written)
        self.tokens += read + written
        if self.pick.random() < self.failures / 2:
            return Reply(f"reply {request.number}", breaks="midway")
        details = {"cache_write_tokens": to_cache, "cached_tokens": from_cache}
        usage = {"prompt_tokens": read, "completion_tokens": written, "prompt_tokens_details": details}
        reply = Reply("reply", "length" if written < wanted else "stop", usage)
        body = WRITERS[request.protocol](request, reply).whole()
        (body["usage"] if request.protocol == "messages" else body)["service_tier"] = tier
        return Reply(body=body, delay=self.pick.random() / 20)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.long) for n in range(6, sized(14, 100)))]
)
def test_the_endpoints_own_bill_never_passes_the_budget(config, request, model, seed):
    pick, protocol = random.Random(seed), ("chat", "responses", "messages")[seed // 2 % 3]
    config(f'[providers.openai]\nprotocol = "{protocol}"\n')
    rondel_client = request.getfixturevalue("rondel_client")
    if is_long := seed % 4 == 1:
        unit, limit = "usd", pick.choice([0.2, 0.35, 0.5])
        items = ["x" * pick.randrange(LONG_CONTEXT - 9000, LONG_CONTEXT + 30_000)] * 40
    else:
        unit, limit = pick.choice(
            [("usd", 0.003), ("usd", 0.01), ("usd", 0.01), ("tokens", 9000), ("calls", 17)]
        )
        items = ["é" * pick.randrange(1, 1600) for _ in range(200)]
    failures = 0 if is_long else pick.choice([0, 0.2])
    model.script(meter := Meter(pick, pick.choice(["default", "priority"]), failures))
    ask = {
        "prompt": "{{ item }}",
        "model": "gpt-6-luna",
        "max_tokens": pick.choice([None, 300, 2000]),
        "params": pick.choice(
            [{}, {}, *({"service_tier": tier} for tier in TIERS if protocol != "messages")]
        ),
    }
    each = {"over": "input", "concurrency": pick.choice([1, 3, 8, 30]), "steps": [ask]}
    run = rondel_client.start(flow({"for_each": each, "on_error": "continue"}, budget={unit: limit}), items)
    if cancelled := seed % 6 == 2:
        model.wait_for(2)
        run.cancel()
    ended = run.result()
    rondel_client.close()
    used = {"usd": meter.usd, "tokens": meter.tokens, "calls": len(model.requests)}[unit]
    assert 0 < used <= Decimal(str(limit))
    assert {each.protocol for each in model.requests} == {protocol}
    if not cancelled:
        assert ended.stop_reason == "budget", ended.error
        assert len(run.cost().calls) == len(model.requests)
        assert failures or ended.cost.usd == meter.usd


@pytest.mark.parametrize("params", [{}, {"service_tier": "priority"}], ids=["by the account", "in params"])
def test_a_budget_holds_at_the_priority_tier(client, model, params):
    model.script(meter := Meter(random.Random(0), "priority"))
    ask = {
        "prompt": "{{ item }}" + "x" * 100_000,
        "model": "gpt-6-luna",
        "max_tokens": 1000,
        "params": params,
    }
    run = client.run(
        flow({"for_each": {"over": list(range(30)), "concurrency": 30, "steps": [ask]}}), max_usd=0.2
    )
    assert run.stop_reason == "budget"
    assert Decimal("0.15") < meter.usd <= Decimal("0.2")


@pytest.mark.parametrize(
    ("step", "room"), [({"model": "gpt-4o"}, 1024), ({"model": "o3", "reasoning": "high"}, 8192)]
)
def test_a_call_that_the_budget_cannot_reserve_names_a_budget_that_can(client, model, step, room):
    model.script("fine")
    large = flow({"prompt": "word " * 80_000, **step})
    refused = client.run(large, max_usd=0.5)
    assert model.requests == []
    assert f"room for {room:,} out, the call reserves $" in refused.explanation
    enough = re.search(r"A limit of \$([\d.]+) would", refused.explanation)[1]
    assert client.run(large, max_usd=float(enough)).output == "fine"
    assert model.requests[0].body["max_tokens"] >= room


def test_a_conversation_reserves_from_its_last_token_count(client, model):
    model.script("word " * 4000)  # A token is four bytes here, so 20 KB is 5,000 tokens.
    ask = {"prompt": "More.", "thread": "chat", "max_tokens": 6000}
    run = client.run(flow({"repeat": {"times": 5, "steps": [ask]}}, budget={"tokens": 100_000}))
    assert run.stop_reason == "finished"


@pytest.mark.both_stores
def test_a_budget_ends_the_run_with_the_best_so_far_and_counts_judges_and_sub_flows(client, model):
    model.script(tagline_answer(8, 3, 4, 5))
    run = client.run(TAGLINE, max_calls=5)
    assert (run.status, run.stop_reason, run.output, run.loops[0].stop_reason) == (
        "completed",
        "budget",
        "draft 1",
        "budget",
    )
    model.script("not JSON")
    judged = flow({"repeat": {"until": {"judge": {}}, "steps": [{"prompt": "x"}]}})
    assert client.run(flow({"flow": judged}, budget={"calls": 3})).cost.calls == 3


@pytest.mark.both_stores
def test_a_loops_budget_ends_that_loop_alone_for_each_item(client, model):
    model.script(lambda request: f"{request.prompt}")
    inner = {
        "id": "tries",
        "repeat": {
            "until": "false",
            "budget": {"calls": 2},
            "steps": [{"prompt": "{{ item }}{{ iteration }}"}],
        },
    }
    run = client.run(flow({"for_each": {"over": ["a", "b"], "steps": [inner]}}))
    assert (run.output, run.items.failed, [loop.stop_reason for loop in run.loops]) == (
        ["a2", "b2"],
        2,
        ["finished", "budget", "budget"],
    )


@pytest.mark.long
def test_a_time_budget_closes_the_call_in_flight(client, model):
    model.script("first", Reply("held", hold=threading.Event()))
    run = client.run(flow({"repeat": {"times": 5, "steps": [{"prompt": "x"}]}}, budget={"time": 6}))
    assert (run.stop_reason, run.output, run.cost.unconfirmed_calls) == ("budget", "first", 1)


def test_a_reply_cut_by_the_budget_is_no_draft(client, model):
    model.script("whole", Reply("half", finish_reason="length"))
    run = client.run(flow({"repeat": {"times": 5, "steps": [{"prompt": "x"}]}}), max_usd=0.001)
    assert (run.stop_reason, run.output) == ("budget", "whole")


def test_an_unpriced_model_is_refused_under_a_dollar_budget(client, model):
    with pytest.raises(InputError, match=r'\[prices."home-made"\]'):
        client.run(ONE_PROMPT, model="home-made", max_usd=1)
    assert (
        client.run(flow({"prompt": "x", "model": "{{ input }}"}), "home-made", max_usd=1).error.code
        == "UNPRICED_MODEL"
    )
    assert model.requests == []


@pytest.mark.parametrize("written", ["gpt-4o", "openai/gpt-4o"])
def test_a_price_holds_whether_or_not_it_and_the_flow_name_the_provider(config, model, written):
    model.script(Reply("x", usage={"prompt_tokens": 1000, "completion_tokens": 1000}))
    for priced in ("gpt-4o", "openai/gpt-4o", "openai/*"):
        config(f'[prices."{priced}"]\ninput = 1\noutput = 2\n')
        with Client(worker=True) as own:
            assert own.run(ONE_PROMPT, model=written).cost.usd == Decimal("0.003"), priced


@pytest.mark.both_stores
def test_the_daily_cap_counts_every_run(client, config, model):
    model.script(Reply("x", usage={"prompt_tokens": 10, "completion_tokens": 1000}))
    client.run(ONE_PROMPT)
    config("[budget]\ndaily_usd = 0.00125\n")
    with Client() as capped:
        assert [capped.run(ONE_PROMPT).stop_reason for _ in range(2)] == ["finished", "budget"]


@pytest.mark.both_stores
@pytest.mark.long
def test_background_tasks_spend_their_parents_budget(engine, model):
    tasks = [("background_start_task", {"agent_name": "helper", "input": str(n)}) for n in range(5)]
    model.script(Reply(tool_calls=[*tasks, *[("background_wait", {})] * 5]), "done")
    agent = rondel.create_harness_agent(background_agents=[rondel.Agent(name="helper")], budget={"calls": 3})
    assert (agent.start("Go").stop_reason, len(model.requests)) == ("budget", 3)


@pytest.mark.parametrize(
    ("scores", "more", "iterations", "best"),
    [((5, 8, 8, 7, 9), "", 4, 2), ((5, 6, 7, 9, 9), "\n      min_gain: 2", 3, 3)],
)
def test_a_plateau_stalls_the_loop(client, model, scores, more, iterations, best):
    model.script(tagline_answer(*scores))
    run = client.run(TAGLINE.replace("max_iterations: 4", f"patience: 2{more}"))
    assert (run.stop_reason, run.loops[0].iterations, run.output) == ("stalled", iterations, f"draft {best}")


def test_a_draft_that_repeats_an_earlier_one_is_no_gain(engine):
    draft = lambda ctx: "abab"[ctx.variables["repeat_index"]]  # noqa: E731
    result = rondel.AgentFlow(
        [rondel.repeat(draft, score=lambda ctx: ctx.variables["repeat_index"], patience=1)]
    ).start()
    assert (result.stop_reason, result.loops[0].iterations) == ("stalled", 3)


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.long
def test_many_runs_against_an_endpoint_that_allows_10_at_a_time(config, model, configured):
    config("[providers.openai]\nmax_concurrent = 10\n" * configured)
    ends, refused = [], []

    def answer(request):
        ends[:] = [end for end in ends if end > time.monotonic()]
        if len(ends) >= 10:
            refused.append(request)
            return Reply.error(429)
        ends.append(time.monotonic() + 0.4)
        return Reply("x", delay=0.4)

    model.script(answer)
    with Client(worker=True) as client:
        runs = [client.start(flow({"prompt": "a"}, {"prompt": "b"})) for _ in range(sized(50, 200))]
        assert {run.result().status for run in runs} == {"completed"}
    print(f"{len(refused)} of {len(model.requests)} requests were refused")
    assert len(refused) < 20
    assert not (configured and refused)


@pytest.mark.both_stores
@pytest.mark.long
def test_requests_a_minute_and_a_shared_back_off(config, model):
    config("[providers.openai]\nrequests_per_minute = 3\n")
    model.script(Reply.error(429, retry_after=2), "x")
    with Client(worker=True) as client:
        runs = [client.start(ONE_PROMPT)]
        eventually(lambda: runs[0].status().waiting_for == "retry")
        runs += [client.start(ONE_PROMPT) for _ in range(3)]
        assert model.wait_for(3).at - model.requests[0].at >= 2 <= model.requests[1].at - model.requests[0].at
        time.sleep(2.5)
    assert len(model.requests) == 3


def test_a_fallback_answers_while_the_model_is_down(client, model):
    model.script(lambda request: request.model if request.model == "gpt-4o" else Reply.error(503))
    run = client.run(flow({"prompt": "x", "fallback": ["gpt-4.1", "gpt-4o"], "retries": 0}))
    assert [(call.model, call.state) for call in client.get(run.id).cost().calls] == [
        ("gpt-4o-mini", "refused"),
        ("gpt-4.1", "refused"),
        ("gpt-4o", "answered"),
    ]


def test_by_all_and_window(client, model):
    model.script("OK", "no", "hm", "OK", "OK")
    talk = {"parties": [{"name": "a"}, {"name": "b"}], "until": {"marker": "OK"}, "by": "all", "window": 1}
    run = client.run(flow({"talk": talk}), "Topic")
    assert (run.stop_reason, run.turns, run.output["final"]) == ("passed", 5, "hm")
    assert model.requests[4].messages == [{"role": "user", "content": "Topic\n\nb: OK"}]


@pytest.mark.parametrize("calls", [1, 5])
def test_an_item_that_the_budget_cuts_short_keeps_its_best_draft(client, model, calls):
    model.script(tagline_answer(9, 5, 4, 3))
    refine = yaml.safe_load(TAGLINE)
    rows = flow({"for_each": {"over": [1, 2, 3], "steps": refine["steps"]}}, inputs=refine["inputs"])
    run = client.run(rows, max_calls=calls, limit=2)
    assert (run.stop_reason, run.output, run.items.projected_usd) == ("budget", ["draft 1", None], None)
    assert [item.output for item in client.get(run.id).items()] == ["draft 1", None, None]


def test_a_budget_that_missing_token_counts_have_used_up_says_so(client, model):
    model.script(Reply("x", usage=None))
    run = client.run(flow({"repeat": {"times": 5, "steps": [{"prompt": "x"}]}}), max_usd=0.001)
    assert "no token count came" in run.explanation
