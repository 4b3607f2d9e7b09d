"""`optimize` on timings: noise, a machine that slows down, `timed`, and the last comparison."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rondel
from benchmarks.noise import START, Timings, on_timings, optimize_timings
from rondel.testing import Reply
from support import flow

WORLDS = {}


@rondel.function
def simulated_time(world: str, name: str) -> float:
    return WORLDS[world].sample(name)


def timing(world, **options):
    WORLDS[key := str(id(world))] = world
    loop = {
        "start": f"'{START}'",
        "propose": [{"set": "best.value + '.' + iteration"}],
        "measure": [{"id": "time", "call": "simulated_time", "with": {"world": key, "name": "{{ draft }}"}}],
        "minimize": "time",
    }
    return flow({"id": "faster", "optimize": loop | options})


class Scripted:
    """A world whose samples are a function of what is measured, and of how many have been taken."""

    def __init__(self, score):
        self.score, self.names = score, []

    def sample(self, name):
        self.names.append(name)
        return self.score(name, len(self.names))


@pytest.mark.parametrize("slows", [False, True])
def test_in_simulation_noise_is_rarely_claimed_and_real_gains_are_kept(slows):
    figures = on_timings(100, slows=slows)
    assert figures["runs that claim a gain when no try matters"] <= 0.05
    assert figures["tries with a true gain of 10% kept"] >= 0.8


@pytest.mark.parametrize("world", [(1, 0), (2, 0.1, 12), pytest.param((3, 0.04, 30), marks=pytest.mark.long)])
@pytest.mark.long
def test_the_engine_decides_as_the_simulation_does(world, client):
    expected = optimize_timings(simulated := Timings(*world), tries=5)
    run = client.run(timing(real := Timings(*world), max_iterations=5))
    gain, claim = run.gains[0], expected.claim
    assert (run.output["value"], gain.improved, real.taken) == (
        expected.best,
        expected.claims,
        simulated.taken,
    )
    assert (gain.low, gain.high) == ((claim.low, claim.high) if claim else (None, None))


@pytest.mark.long
def test_a_try_that_was_kept_by_luck_is_no_gain_in_any_report(cli, client):
    def lucky_at_first(name, number):
        return (80 if name != START and number < 14 else 100) + random.Random(number).gauss(0, 2)

    run = client.run(timing(Scripted(lucky_at_first), max_iterations=1), id="job")
    assert [made.kept for made in client.get("job").tries()] == [True]
    assert (run.output["improved"], run.gains[0].low < 0 < run.gains[0].high) == (False, True)
    assert cli.json("status", "job")["gains"][0] == run.gains[0].model_dump(mode="json")
    said = cli("status", "job").stdout
    assert all(words in said for words in ("no gain could be shown", "95% interval", "new samples each"))


@pytest.mark.parametrize(("samples", "kept"), [(None, True), (3, True), (1, False)])
@pytest.mark.long
def test_a_faster_try_is_kept_though_the_machine_has_slowed_down(samples, kept, client):
    world = Scripted(
        lambda name, _: 100 * 0.8 ** name.count(".") * (1.5 if set(world.names) != {START} else 1)
    )
    run = client.run(timing(world, max_iterations=1, samples=samples))
    assert run.output["improved"] is kept
    assert (run.output["start_score"], run.output["score"]) == ((150, 120) if kept else (100, 100))


def test_a_measure_with_no_noise_takes_few_extra_samples(client):
    world = Scripted(lambda name, _: {START: 10, "0.1": 9, "0.1.2": 11, "0.1.3": 9}[name])
    run = client.run(timing(world, max_iterations=3))
    assert world.names == [*[START] * 3, *("0.1", START, "0.1"), *("0.1.2", "0.1"), *("0.1.3", "0.1"), "0.1"]
    assert (run.gains[0].improved, "same score" in run.gains[0].evidence) == (True, True)


def test_a_coarse_clock_that_repeats_itself_by_luck_is_found_out(client):
    world = Scripted(lambda _, number: 11 if number in (4, 6) else 12)
    assert client.run(timing(world, max_iterations=1)).output["improved"] is False


@pytest.mark.long
def test_a_search_goes_on_across_new_histories(rondel_env):
    expected = optimize_timings(simulated := Timings(2, 0.1, 12), tries=2)
    with rondel.Client(env=rondel_env | {"RONDEL_ACTIVITIES_PER_HISTORY": "1"}) as client:
        run = client.run(timing(real := Timings(2, 0.1, 12), max_iterations=2))
    assert (run.output["value"], run.gains[0].low, real.taken) == (
        expected.best,
        expected.claim.low,
        simulated.taken,
    )


def judged(**options):
    measure = [{"id": "mark", "prompt": "Mark {{ draft }}", "json": True}]
    return timing(None, **{"measure": measure, "minimize": "mark"} | options)


@pytest.mark.long
def test_a_budget_leaves_enough_for_the_last_comparison(client, model):
    model.script(lambda request: str(100 - 10 * request.prompt.count(".") + request.number % 3))
    run = client.run(judged(max_iterations=50), max_calls=40)
    assert (run.stop_reason, run.output["improved"], len(model.requests) <= 40) == ("budget", True, True)
    assert "6 new samples" in run.gains[0].evidence


def test_a_run_that_is_cancelled_claims_nothing(client, model):
    held = Reply("1", hold=threading.Event())
    model.script(
        lambda request: held if ".2" in request.prompt else str(100 - 10 * request.prompt.count("."))
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.run, judged(), id="job")
        model.wait_for(14)
        client.get("job").cancel()
        status = running.result()
    assert (status.output["value"], status.output["improved"], status.gains[0].improved) == (
        "0.1",
        False,
        False,
    )


def test_a_measure_with_its_own_items_is_sampled_twice_and_pointed_to_cases(client, model):
    model.script(lambda request: str(10 - request.prompt.count(".")))
    items = {
        "id": "marks",
        "for_each": {"over": [1, 2], "steps": [{"prompt": "{{ item }} {{ draft }}", "json": True}]},
    }
    source = judged(measure=[items], minimize="mean(marks)", max_iterations=1)
    found = client.validate(source)
    run = client.run(source)
    assert ([each.code for each in found.warnings], found.max_calls, len(model.requests)) == (
        ["USE_CASES"],
        20,
        20,
    )
    assert "very cases that guided" in run.output["suspect"]


def test_timed_is_by_rondels_clock_and_a_command_that_fails_has_no_time(client):
    burn = "python3 -c 'import time\nwhile time.process_time() < 0.1: pass'; sleep 0.2"
    value = client.run(flow({"shell": burn, "timed": True})).output
    assert value["seconds"] - 0.2 >= value["cpu_seconds"] * 0.9 >= 0.09
    assert client.run(flow({"shell": "exit 1", "timed": True})).error.code == "COMMAND_FAILED"
    read = client.run(
        flow({"id": "bench", "shell": "exit 1", "timed": True}, {"set": "[bench.ok, bench.seconds]"})
    )
    assert read.output == [False, None]
    assert (
        "remove `json`"
        in client.validate(flow({"shell": "true", "timed": True, "json": True})).errors[0].message
    )


@pytest.mark.long
def test_loops_and_runs_that_go_at_once_take_one_timing_at_a_time(client):
    alone = "mkdir busy && sleep 0.05 && rmdir busy && echo $RANDOM"
    loop = timing(None, measure=[{"id": "time", "shell": alone, "json": True}], max_iterations=1, samples=2)
    batch = flow({"for_each": {"over": [1, 2, 3], "concurrency": 3, "steps": loop["steps"]}})
    timed = flow({"repeat": {"times": 6, "steps": [{"shell": alone, "timed": True}]}})
    with ThreadPoolExecutor() as pool:
        statuses = list(pool.map(client.run, (batch, timed)))
    assert [(each.error, [step for step in each.steps if step.status == "failed"]) for each in statuses] == [
        (None, [])
    ] * 2
    assert not Path("busy").exists()


def test_the_steps_of_one_sample_share_their_turn(client):
    both = [
        {"shell": f"touch {mine}; until test -e {other}; do sleep 0.01; done", "timeout": 20}
        for mine, other in ("ab", "ba")
    ]
    run = client.run(timing(None, measure=[{"parallel": both}], minimize="1", max_iterations=1, samples=1))
    assert run.stop_reason == "finished"


@pytest.mark.long
def test_tries_with_a_long_shared_start_show_what_changed(cli, model):
    opening = "Follow the house rules at all times. " * 15
    model.script(opening + "Be brief.", opening + "Be warm.")
    propose = [{"prompt": "{{ tries }}"}]
    source = timing(
        None, start="input", propose=propose, measure=[{"set": "1"}], minimize="1", max_iterations=3
    )
    cli("run", cli.file(source), opening + "Be kind.", "--id", "job")
    assert all(words in cli("tries", "job").stdout for words in ("[-kind.-]{+brief.+}", "[-kind.-]{+warm.+}"))
    assert all(words in model.requests[2].prompt for words in ("Be brief.", "Be warm."))


@pytest.mark.parametrize(("failures", "improved"), [({1}, False), ({2}, False), ({1, 2}, True)])
def test_one_flaky_test_on_the_start_does_not_make_a_worse_try_a_gain(failures, improved, client):
    world = Scripted(lambda name, count: 500 if name != START else 99 if count in failures else 100)
    run = client.run(timing(world, require="time >= 100", max_iterations=1))
    assert (run.output["improved"], run.output["value"] != START) == (improved, improved)
