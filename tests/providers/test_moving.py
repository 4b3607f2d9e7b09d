"""A conversation with signed reasoning moves between processes and between providers."""

import threading

import pytest
from providers.stand_in import MODELS

from rondel.testing import Reply
from support import eventually


@pytest.mark.long
def test_a_tool_loop_is_killed_and_resumed_falls_back_and_is_forked_to_a_third_provider(
    provider, cli, reader
):
    def answer(request):
        rounds = sum(message["role"] == "tool" for message in request.messages)
        thought = {"reasoning_content": f"Thought {rounds} on {request.protocol}."}
        if request.number == 2:
            return Reply("Still looking.", delta=thought, hold=threading.Event())
        if rounds == 2 and request.protocol == "messages":
            return Reply.error(529, "Overloaded")
        if rounds == 3 and request.protocol != "chat":
            return Reply.error(401, "The key was revoked.")
        if rounds == 4:
            return Reply("Found it.", delta=thought)
        return Reply(tool_calls=[("list_files", {})], delta=thought)

    provider.script(answer)
    step = {
        "prompt": "Find it.",
        "tools": ["list_files"],
        "reasoning": "high",
        "fallback": [MODELS["responses"]],
    }
    running = cli.spawn("run", cli.file({"model": MODELS["messages"], "steps": [step]}), "--id", "loop")
    provider.wait_for(2)
    running.kill()
    eventually(lambda: running.poll() is not None)

    assert cli.json("resume", "loop", status=1)["error"]["code"] == "AUTHENTICATION_FAILED"
    fork = cli.json("fork", "loop", "--model", MODELS["chat"])

    assert provider.refused == []
    assert fork["output"] == "Found it."
    assert [request.protocol for request in provider.requests] == [
        *["messages"] * 4,
        "responses",
        "messages",
        "chat",
        "chat",
    ]
    assert "Thought 0 on messages" in str(provider.requests[2].body)
    assert "on messages" not in str(
        [request.body for request in provider.requests if request.protocol != "messages"]
    )
    bill = reader.cost(None)
    assert bill.unconfirmed_calls == 1
    assert bill.usd < provider.usd < bill.usd + bill.unconfirmed_usd
