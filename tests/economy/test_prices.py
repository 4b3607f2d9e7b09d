"""Which way a model takes under `economy`, and what is said of a run's cost before it starts."""

import math
import random
from datetime import datetime
from decimal import Decimal

import pytest
from economy.test_batches import listed
from providers.batch_desk import MODELS, Plan, config_for

import rondel
from kinds import CASES, KINDS, answer
from random_flows import Maker, Model, luck, written
from rondel import Client
from rondel.testing import Reply
from rondel_core.billing.economy import economy_option, seconds_of
from rondel_core.billing.pricing import cheaper_way
from rondel_core.billing.projection import projected_range
from rondel_core.config.providers import route_for
from rondel_formats.settings_files import load_settings
from support import EXAMPLES, eventually, flow


@pytest.mark.parametrize(("written", "hours"), [("07:00", 8.5), ("7:00", 8.5), ("23:00", 0.5), ("22:30", 24)])
def test_a_time_of_day_is_the_next_such_time(written, hours):
    assert seconds_of(written, datetime(2026, 6, 1, 22, 30)) == hours * 3600


@pytest.mark.parametrize("written", ["7", "25:00", "7am", "", True])
def test_an_economy_that_could_mean_two_things_is_refused(written):
    with pytest.raises(rondel.InputError, match="such as 8h, or a time of day"):
        economy_option(written)


@pytest.mark.parametrize(
    ("model", "params", "way"),
    [
        ("gpt-6-luna", {}, "batch"),
        ("anthropic/claude-sonnet-5-5", {}, "batch"),
        ("gpt-6-luna", {"service_tier": "priority"}, None),
        ("text-davinci-003", {}, None),
        ("ollama/llama3", {}, None),
    ],
)
def test_the_makers_own_hosts_have_batches_unasked(model, params, way):
    settings = load_settings()
    assert cheaper_way(route_for(model, settings), params, settings) == way


@pytest.mark.parametrize(("factor", "share"), [("", 1), ("batch_factor = 0.25", Decimal("0.25"))])
def test_a_batch_is_used_only_at_a_known_price(factor, share, desk, config):
    config(config_for(desk.url) + f'[prices."own"]\ninput = 1\noutput = 2\n{factor}\n')
    source = listed(3, 1) | {"model": "chat/own", "economy": "1h"}
    with Client() as client:
        warned = [each.message for each in client.validate(source).warnings]
        first, *_, last = client.get(client.run(source).id).cost().calls
    assert (last.usd / first.usd, any("no batch price is known" in each for each in warned)) == (
        share,
        share == 1,
    )


@pytest.mark.long
def test_without_batches_the_flex_tier_is_tried_and_then_the_usual_one(desk, monkeypatch):
    monkeypatch.setattr("rondel_core.config.providers._OPENAI_URL", desk.url)
    monkeypatch.setenv("OPENAI_BASE_URL", desk.url)
    busy = Reply.error(429, "Resource unavailable.")
    desk.when("item 1", lambda request: busy if request.body.get("service_tier") else "usual")
    with Client() as client:
        run = client.run(listed(2, 1), economy="1h", model="gpt-6-luna")
    tiers = [request.body.get("service_tier") for request in desk.requests]
    assert (tiers, run.output[1], run.cost.saved_usd > 0) == (["flex"] * 4 + [None], "usual", True)


def test_validate_says_when_batches_will_be_small(client):
    source = listed(3) | {"economy": "07:00"}
    source["steps"][0]["for_each"]["steps"].append({"id": "save", "shell": "true"})
    assert [each.code for each in client.validate(source).warnings] == ["SMALL_BATCHES"]


@pytest.mark.long
def test_the_same_economy_again_keeps_its_deadline_and_another_moves_it(cli, desk):
    desk.plan = lambda batch: Plan(math.inf)
    path = cli.file(listed(3, 1))
    process = cli.spawn("run", path, "--id", "job", "--economy", "8h")
    eventually(lambda: desk.batches)
    until = cli.json("status", "job")["economy_until"]
    process.kill()
    process = cli.spawn("run", path, "--id", "job", "--economy", "8h")
    eventually(lambda: "Run job" in process.log.read_text())
    assert cli.json("status", "job")["economy_until"] == until
    assert (cli.json("run", path, "--id", "job", "--economy", "off")["verdict"], len(desk.requests)) == (
        "done",
        3,
    )


@pytest.mark.parametrize("economy", [None, "1h"])
@pytest.mark.long
def test_the_range_of_a_dry_run_is_close_when_replies_have_a_limit(economy, cli, client, desk):
    source, option = listed(12, 2, "messages"), ["--economy", economy] * bool(economy)
    found = cli.json("run", cli.file(source), "--dry-run", *option)["estimate"]
    least, most, usd = (
        Decimal(found["least_usd"]),
        Decimal(found["most_usd"]),
        client.run(source, economy=economy).cost.usd,
    )
    assert usd / 50 < least < usd < most < usd * 100


def is_inside(usd, estimate):
    return usd > 0 and estimate.least_usd <= usd <= (
        math.inf if estimate.most_usd is None else estimate.most_usd
    )


def fitting(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if "properties" in schema:
        return {name: fitting(each) for name, each in schema["properties"].items()}
    return (
        [fitting(schema["items"])]
        if "items" in schema
        else {"string": "Fine.", "boolean": True}.get(schema["type"], 9)
    )


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_costs_what_its_dry_run_allows(path, client, desk, monkeypatch):
    def by_its_schema(request):
        schema = request.body.get("text", {}).get("format", {}).get("schema")
        return fitting(schema) if schema else "A fine text."

    monkeypatch.chdir(EXAMPLES.parent)
    desk.script(by_its_schema)
    options = {"flow": path, "input": "A kettle.", "model": MODELS["responses"]}
    found, run = client.dry_run(**options).estimate, client.run(**options)
    print(path.name, found, run.cost.usd)
    assert (run.status, is_inside(run.cost.usd, found)) == ("completed", True)


@pytest.mark.parametrize("first", [pytest.param(n, marks=pytest.mark.long) for n in (0, 20)])
@pytest.mark.timeout(300)
def test_random_flows_end_as_usual_in_batches_and_cost_what_their_dry_run_allows(first, desk):
    desk.script(lambda request: luck(request.prompt) or Reply.error(400, "No."))
    flows = {seed: Maker(seed).sequence(0) for seed in range(first, first + 20)}
    sources = {
        seed: flow(*written(steps, seed)) | {"model": MODELS["chat"], "economy": "8h"}
        for seed, steps in flows.items()
    }
    with Client(worker=True, env={"RONDEL_ACTIVITIES_PER_HISTORY": "5"} if first else {}) as client:
        ranges = {seed: client.dry_run(source).estimate for seed, source in sources.items()}
        runs = {seed: client.start(source) for seed, source in sources.items()}
        ended = {seed: run.result() for seed, run in runs.items()}
    for seed, run in ended.items():
        assert (run.verdict, run.stop_reason) == Model(seed).run(flows[seed])[:2], seed
        assert run.verdict == "failed" or is_inside(run.cost.usd, ranges[seed]), seed
    assert (sum(run.cost.usd for run in ended.values()), len(desk.batched) > 0.8 * len(desk.requests)) == (
        desk.usd,
        True,
    )


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[] if kind == "repeat" else pytest.mark.long) for kind in [*KINDS, "cases"]],
)
def test_every_kind_of_flow_costs_what_its_dry_run_allows(kind, client, desk):
    desk.script(answer)
    options = {"flow": KINDS.get(kind, CASES), "input": "case-1", "model": MODELS["responses"]}
    found, usd = client.dry_run(**options).estimate, client.run(**options).cost.usd
    assert is_inside(usd, found)


def test_what_cannot_be_known_is_null_and_a_budget_bounds_it(client):
    source = flow({"shell": "true", "metered": True})
    assert [client.dry_run(source, max_usd=usd).estimate.most_usd for usd in (None, 2)] == [None, 2]
    assert client.dry_run(listed(2), model="chat/unheard-of").estimate.least_usd is None


@pytest.mark.parametrize("done", [5, 10, 30])
@pytest.mark.parametrize("unevenness", [0.3, 1])
def test_a_projection_holds_the_real_cost_nine_times_in_ten(done, unevenness):
    chance, inside = random.Random(done), 0
    for _ in range(300):
        costs = [round(1e9 * chance.lognormvariate(0, unevenness)) for _ in range(500)]
        low, high = projected_range(costs[:done], len(costs))
        inside += low <= sum(costs) <= high
    assert inside / 300 >= 0.9


@pytest.mark.long
def test_a_trial_says_its_projection_with_an_interval(cli, desk):
    desk.script(lambda request: "word " * (1 + int(request.prompt[5:-2])))
    done = cli("run", cli.file(listed(9, 1)), "--limit", "5", "--id", "job")
    items = {
        name: Decimal(str(value))
        for name, value in cli.json("status", "job")["items"].items()
        if "usd" in name
    }
    assert (
        items["projected_low_usd"] < items["projected_usd"] < items["projected_high_usd"],
        "if these are typical" in done.stderr,
    ) == (True, True)
