"""`rondel doctor --live`."""

import asyncio

import pytest
from providers.stand_in import MODELS

from rondel.testing import Reply
from rondel_cli.doctor import examine


def capable(request):
    if "code of the red door" in request.prompt:
        return Reply(tool_calls=[("door_code", {"door": "red"})], delta={"reasoning_content": "Hm."})
    return {"product": 42} if "6 times 7" in request.prompt else f"It is {request.prompt}."


@pytest.mark.long
def test_a_sound_provider_passes_each_live_check_and_the_calls_are_on_the_bill(provider, cli, reader):
    provider.script(capable)
    checks = cli.but(RONDEL_MODEL=MODELS["messages"]).json("doctor", "--live")["checks"]
    assert [(check["name"], check["state"]) for check in checks[-4:]] == [
        (name, "ok") for name in ("stream", "tools", "schema", "usage")
    ]
    assert (provider.refused, len(provider.requests)) == ([], 4)
    assert reader.cost(None).usd == provider.usd


@pytest.mark.parametrize(
    ("model", "answer", "found"),
    [
        ("chat/gpt-6-luna", capable, {"tools": "error"}),
        ("chat/home-made", Reply('{"product": 42}', usage=None), {"tools": "warning", "usage": "warning"}),
        ("chat/home-made", Reply.error(401), {"stream": "error"}),
    ],
)
def test_what_a_provider_lacks_is_named(provider, monkeypatch, model, answer, found):
    provider.script(answer)
    monkeypatch.setenv("RONDEL_MODEL", model)
    checks = asyncio.run(examine(live=True))[6:]
    assert {check.name: check.state for check in checks if check.state != "ok"} == found


@pytest.mark.long
def test_doctor_warns_of_a_default_model_that_is_retiring(cli, config):
    config("")
    assert (
        "2027-01-14"
        in cli.but(RONDEL_MODEL="gpt-4o-mini", OPENAI_BASE_URL="", OPENAI_API_KEY="")("doctor").stdout
    )
