"""A run that is started again stays in its own session."""

import pytest

from rondel import Agent, InputError


def test_a_script_that_is_run_again_with_a_fresh_session_goes_on_with_its_conversation(engine, model):
    model.script(lambda request: f"reply {request.number}")
    for turns in (2, 3):
        agent = Agent("gpt-4o-mini")
        session = agent.create_session()
        for number in range(turns):
            agent.start(f"ask {number}", session=session, run_id=f"job-{number}")
    sent = [message["content"] for message in model.requests[-1].messages]
    assert sent == ["ask 0", "reply 1", "ask 1", "reply 2", "ask 2"]


def test_a_run_is_not_replayed_into_another_named_session(engine, model):
    model.script("x")
    agent = Agent("gpt-4o-mini")
    agent.start("Hi", session=agent.create_session("first"), run_id="job")
    with pytest.raises(InputError, match="the session `first`"):
        agent.start("Hi", session=agent.create_session("second"), run_id="job")
