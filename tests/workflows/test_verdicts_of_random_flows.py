"""Random nested flows end as the reference model says."""

import pytest
from typer.testing import CliRunner

from random_flows import Maker, Model, luck, written
from rondel import Client
from rondel.testing import Reply
from rondel_cli.main import app
from support import flow, sized

SEEDS = range(sized(40, 600))
PART = 20


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in SEEDS[PART::PART])])
def test_the_verdict_the_counts_and_the_exit_status_are_the_models(first, rondel_env, model):
    model.script(lambda request: luck(request.prompt) or Reply.error(400, "No."))
    flows = {seed: Maker(seed).sequence(0) for seed in range(first, first + PART)}
    # Every other part hands its position to a new history every few steps.
    env = {"RONDEL_ACTIVITIES_PER_HISTORY": "5"} if first // PART % 2 else {}
    with Client(worker=True, env=env) as client:
        runs = {
            seed: client.start(flow(*written(steps, seed)), id=f"seed-{seed}")
            for seed, steps in flows.items()
        }
        ended = {seed: run.result() for seed, run in runs.items()}

    for seed, run in ended.items():
        expected = Model(seed)
        exit_status = CliRunner().invoke(app, ["wait", run.id]).exit_code
        assert (run.verdict, run.stop_reason, exit_status) == expected.run(flows[seed]), seed
        counts = {loop.path: loop.items for loop in run.loops}
        for path, items in counts.items():
            if (wanted := expected.batches.get(path.rpartition("/")[2])) and run.verdict != "failed":
                assert items.model_dump(include=set(wanted)) == wanted, seed


def test_the_flows_end_in_every_way():
    endings = {Model(seed).run(Maker(seed).sequence(0))[:2] for seed in range(40)}
    assert endings >= {
        *(("passed", "passed"), ("passed", "finished"), ("done", "finished"), ("failed", "failed")),
        *(("not_passed", "max_iterations"), ("not_passed", "finished")),
    }
