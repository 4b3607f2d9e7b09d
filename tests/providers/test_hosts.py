"""Which protocol, path, headers and price each provider gets. Every host's requests are led to the stand-in."""

import json
from decimal import Decimal

import httpx2
import pytest
from providers.stand_in import StandIn

import rondel
from rondel import Client
from rondel.testing import Reply
from rondel_activities.protocols.native_transport import NativeTransport
from rondel_core.billing.pricing import is_priced
from rondel_core.config.providers import route_for
from rondel_formats.settings_files import load_settings

COUNT = {"prompt_tokens": 1000, "completion_tokens": 1000}
KEYS = {f"{name}_API_KEY": f"key-of-{name}" for name in ("OPENAI", "ANTHROPIC", "OPENROUTER", "AZURE_OPENAI")}


@rondel.function
def todays_date() -> str:
    """What day it is."""
    return "Tuesday"


@pytest.fixture
def provider(config, monkeypatch):
    """With no URL set. `urls` has where each request was meant to go."""
    config("")
    monkeypatch.delenv("OPENAI_BASE_URL")
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    send = NativeTransport.handle_async_request

    async def to_the_stand_in(transport, request):
        provider.urls.append(str(request.url))
        request.url = httpx2.URL(provider.url).copy_with(path=request.url.path)
        return await send(transport, request)

    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setattr(NativeTransport, "handle_async_request", to_the_stand_in)
    with StandIn() as provider:
        provider.urls = []
        provider.script("fine")
        yield provider


def prompts(*steps):
    return {"steps": [{"prompt": "Hello", **step} for step in steps]}


def test_the_makers_hosts_get_their_own_protocols_unless_a_step_was_written_for_chat(client, provider):
    claude = "claude-sonnet-5-5"
    steps = (
        {},
        {"params": {"service_tier": "flex"}},
        {"params": {"seed": 1}},
        {"model": claude},
        {"model": claude, "params": {"seed": 1}},
    )
    assert client.run(prompts(*steps)).output == "fine"
    assert provider.urls == [
        "https://api.openai.com/v1/responses",
        "https://api.openai.com/v1/responses",
        "https://api.openai.com/v1/chat/completions",
        "https://api.anthropic.com/v1/messages",
        "https://api.anthropic.com/v1/chat/completions",
    ]


def test_tools_work_on_the_default_model(client, provider):
    provider.script(Reply(tool_calls=[("todays_date", {})], delta={"reasoning_content": "Hm."}), "Tuesday")
    assert client.run(prompts({"tools": ["todays_date"]})).output == "Tuesday"
    assert provider.refused == []


def test_openais_own_headers_go_only_to_openai(client, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer gateway\nX-Team: ours")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-ours")
    client.run(prompts({}, {"model": "openrouter/openai/gpt-6-luna"}))
    own, other = (request.headers for request in provider.requests)
    assert (own["x-team"], own["openai-organization"]) == ("ours", "org-ours")
    assert other["authorization"] == "Bearer key-of-OPENROUTER"
    assert "ours" not in json.dumps(other)


def test_openrouter_is_told_not_to_cut_a_prompt_unless_the_flow_asks_for_that(client, provider):
    model, own = "openrouter/openai/gpt-4o-mini", [{"id": "context-compression"}]
    client.run(prompts({"model": model}, {"model": model, "params": {"plugins": own}}))
    sent = [request.body.get("plugins") for request in provider.requests]
    assert (sent, provider.refused) == ([[{"id": "context-compression", "enabled": False}], own], [])


def test_openrouters_own_charge_is_the_bill_and_its_402_with_a_time_is_retried(client, provider):
    provider.script(
        Reply.error(402, "In-flight budget is full", retry_after=0.01),
        Reply("fine", usage=COUNT | {"cost": 0.000425}),
    )
    run = client.run(prompts({"model": "openrouter/openai/gpt-4o-mini"}))
    assert (run.output, run.cost.usd) == ("fine", Decimal("0.000425"))


@pytest.mark.parametrize(
    ("status", "error", "shown"),
    [
        (
            400,
            {"message": "Provider returned error", "metadata": {"raw": "top_k is wrong"}},
            "top_k is wrong",
        ),
        (403, {"message": "This model requires moderation. Your input was flagged."}, "flagged"),
    ],
)
def test_openrouters_refusals_are_named_rightly(client, provider, status, error, shown):
    provider.script(Reply(status=status, body={"error": error}))
    run = client.run(prompts({"model": "openrouter/openai/gpt-6-luna"}))
    assert run.error.code == "REQUEST_REJECTED"
    assert shown in run.error.message


@pytest.mark.parametrize(
    ("deployment", "served", "usd"),
    [
        ("gpt-4o-mini", {"model": "gpt-4o"}, "0.0125"),
        ("ours", {"model": "gpt-6-luna", "service_tier": "priority"}, "0.0012"),
    ],
)
def test_azure_is_billed_for_what_it_served(provider, deployment, served, usd):
    choice = {"message": {"content": "fine"}, "finish_reason": "stop"}
    provider.script(Reply(body={"choices": [choice], "usage": COUNT, **served}))
    with Client(env={"AZURE_OPENAI_ENDPOINT": "https://openai-prod.example"}) as client:
        assert client.run(prompts({"model": f"azure/{deployment}"})).cost.usd == Decimal(usd)
    assert provider.urls == ["https://openai-prod.example/openai/v1/chat/completions"]


def test_an_azure_deployment_that_is_named_after_a_cheaper_model_cannot_pass_a_budget(provider):
    choice = {"message": {"content": "fine"}, "finish_reason": "stop"}
    provider.script(Reply(body={"choices": [choice], "usage": COUNT, "model": "gpt-4o"}))
    asking = prompts({"model": "azure/gpt-4o-mini", "max_tokens": 1000})
    with Client(env={"AZURE_OPENAI_ENDPOINT": "https://openai-prod.example"}) as client:
        stopped = client.run(asking | {"budget": {"usd": 0.005}})
        assert (stopped.stop_reason, provider.urls) == ("budget", [])
        assert "has not yet said which model it serves" in stopped.model_dump_json()
        assert client.run(asking | {"budget": {"usd": 1}}).cost.usd == Decimal("0.0125")
        assert client.run(asking | {"budget": {"usd": 0.02}}).cost.usd == Decimal("0.0125")


@pytest.mark.parametrize(("status", "state"), [(503, "refused"), (504, "unconfirmed"), (524, "unconfirmed")])
def test_a_request_that_a_gateway_gave_up_waiting_for_may_have_been_charged(client, provider, status, state):
    provider.script(Reply.error(status), "fine")
    run = client.run(prompts({"model": "gpt-4o"}))
    assert [call.state for call in client.get(run.id).cost().calls] == [state, "answered"]


@pytest.mark.parametrize(
    ("written", "sent", "priced"),
    [
        ("gpt-oss-120b", "gpt-oss-120b", False),
        ("openai/openai/gpt-oss-120b", "openai/gpt-oss-120b", False),
        ("gpt-6-luna", "gpt-6-luna", True),
    ],
)
def test_on_loopback_only_a_makers_own_model_has_a_price(written, sent, priced):
    route = route_for(written, load_settings({"OPENAI_BASE_URL": "http://localhost:8000/v1"}))
    assert (route.protocol, route.model, is_priced(route)) == ("chat", sent, priced)


def test_validate_warns_of_a_model_that_is_retiring(client):
    (warning,) = client.validate(prompts({"model": "gpt-4o-mini"}, {})).warnings
    assert "2027-01-14" in warning.message


def test_a_temperature_takes_effect_on_a_claude_that_has_one(client, provider):
    run = client.run({"model": "claude-haiku-4-5", "steps": [{"prompt": "Hello", "temperature": 0}]})
    assert (run.error, provider.refused, [each.body["temperature"] for each in provider.requests]) == (
        None,
        [],
        [0],
    )


def test_reasoning_that_params_would_silence_is_told_before_the_run(client):
    step = {"prompt": "Hello", "reasoning": "high", "params": {"top_p": 0.5}}
    warnings = client.validate({"model": "claude-sonnet-5-5", "steps": [step]}).warnings
    assert any("Anthropic ignores `reasoning`" in each.message for each in warnings)


def test_a_refusal_that_anthropic_does_not_charge_for_is_free_and_names_its_category(client, provider):
    details = {"type": "refusal", "category": "cyber", "explanation": "It may do harm."}
    refusal = {"type": "message", "content": [], "stop_reason": "refusal", "stop_details": details}
    provider.script(Reply(body=refusal | {"usage": {"input_tokens": 100_000, "output_tokens": 0}}))
    run = client.run({"model": "claude-opus-5-5", "steps": [{"prompt": "Hello"}]})
    assert (run.cost.usd, run.cost.input_tokens, run.error.code) == (0, 100_000, "REPLY_REFUSED")
    assert "`cyber`. It may do harm." in run.error.message


def test_under_a_budget_openrouter_may_pick_no_host_dearer_than_was_reserved(config, provider):
    config('[prices."openrouter/*"]\ninput = 2\noutput = 8\n')
    asking = {"model": "openrouter/lab/big", "steps": [{"prompt": "Hello"}]}
    with Client() as client:
        client.run(asking, max_usd=1)
        client.run(asking)
    assert [each.body.get("provider") for each in provider.requests] == [
        {"max_price": {"prompt": 2, "completion": 8}},
        None,
    ]
