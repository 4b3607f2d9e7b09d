"""What a deleted run takes with it."""

from pathlib import Path

import pytest

import rondel
from rondel import Agent
from rondel.testing import Reply


@pytest.mark.sqlite
def test_delete_takes_a_runs_todos_and_background_tasks_along(engine, client, model):
    calls = [
        ("todos_add", {"titles": ["PRIVATE todo"]}),
        ("background_start_task", {"agent_name": "researcher", "input": "PRIVATE task"}),
    ]
    model.script(Reply(tool_calls=calls), Reply(tool_calls=[("background_wait", {})]), "Finished")
    model.when("You research", "PRIVATE result")
    agent = rondel.create_harness_agent(
        background_agents=[Agent(name="researcher", instructions="You research.")]
    )
    session = agent.create_session()
    client.get(agent.start("Delegate", session=session).run_id).delete()
    assert session.todos == []
    assert [run.deleted for run in client.list()] == [True, True]
    assert not any(b"PRIVATE" in file.read_bytes() for file in Path().glob("rondel.db*"))
