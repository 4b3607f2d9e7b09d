"""Two Python flows of one shape each run their own functions."""

import pytest

import rondel
from rondel import AgentFlow

TWINS = """
from rondel import AgentFlow, repeat

def to(name):
    return lambda ctx: name

a = AgentFlow([repeat(to("a"), max_iterations=1)])
b = AgentFlow([repeat(to("b"), max_iterations=1)])
"""


def to(name):
    return lambda ctx: name


@pytest.mark.long
def test_of_two_flows_of_one_shape_the_named_one_runs_and_is_forked(cli):
    cli.file(TWINS, "twins.py")
    assert cli("run", "twins.py:a", "--id", "r").stdout == "a\n"
    assert cli.json("fork", "r", "--after-iteration", 0)["output"] == "a"


@pytest.mark.long
def test_a_worker_runs_each_of_two_flows_of_one_shape_with_its_own_functions(cli, client):
    cli.file(TWINS, "served_twins.py")
    runs = [client.start(f"served_twins.py:{name}") for name in "ab"]
    cli.worker("--app", "served_twins.py")
    assert [run.result().output for run in runs] == ["a", "b"]


@pytest.mark.filterwarnings("ignore:The original ran")
def test_a_fork_runs_its_originals_functions_and_not_those_of_a_later_flow_of_that_shape(engine):
    runs = [AgentFlow([rondel.repeat(to(name), max_iterations=1)]).submit() for name in "ab"]
    assert [run.result().output for run in runs] == ["a", "b"]
    assert [run.fork(after_iteration=0).result().output for run in runs] == ["a", "b"]
