"""A cache is written where a later request will read it, and nowhere else."""

from decimal import Decimal

import pytest
from providers.stand_in import MODELS

import rondel
from rondel.testing import Reply

RULES = "Follow the house style in every line.\n" * 300
caching = pytest.mark.parametrize("protocol", ["responses", "messages"])


@rondel.function
def long_page(page: int) -> str:
    """What is on a page."""
    return f"Page {page}. {RULES}"


@pytest.mark.long
def test_a_talk_of_100_turns_costs_under_a_quarter_of_its_uncached_price(client, provider):
    provider.script(lambda request: f"{request.number:04} " * 400)
    parties = [{"name": "pro", "instructions": "Argue for it."}, {"name": "con", "instructions": "Object."}]
    run = client.run(
        {"model": MODELS["messages"], "steps": [{"talk": {"parties": parties, "max_rounds": 50}}]}, "Tea"
    )
    print(f"${provider.usd} of ${provider.uncached_usd}: {provider.usd / provider.uncached_usd:.3f}")
    assert (run.turns, provider.refused) == (100, [])
    assert run.cost.usd == provider.usd
    assert provider.usd <= provider.uncached_usd * Decimal("0.25")
    assert run.cost.saved_usd == provider.uncached_usd - provider.usd


@caching
def test_nothing_is_written_that_nothing_will_read(client, provider, on_protocol):
    provider.script("fine")
    twice = {"repeat": {"times": 2, "steps": [{"prompt": RULES, "thread": "chat", "cache": False}]}}
    changing = {"for_each": {"over": [1, 2], "steps": [{"prompt": "{{ item }}" + RULES}]}}
    run = client.run(on_protocol({"system": RULES, "prompt": RULES}, twice, changing))
    assert run.cost.usd == provider.usd == provider.uncached_usd


@caching
@pytest.mark.parametrize(
    "step",
    [{"system": RULES, "prompt": "{{ item }}"}, {"prompt": RULES + "{{ item }}"}],
    ids=["system", "prompt"],
)
def test_a_batch_writes_its_common_start_once(client, provider, on_protocol, step):
    provider.script("fine")
    items = [f"Row {number}: {'text ' * 400}" for number in range(6)]
    run = client.run(on_protocol({"for_each": {"over": "input", "concurrency": 6, "steps": [step]}}), items)
    calls = client.get(run.id).cost().calls
    assert [call.cache_write_tokens for call in calls] == [len(RULES) // 4] + [0] * 5
    assert [call.cached_tokens for call in calls] == [0] + [len(RULES) // 4] * 5
    assert run.cost.usd == provider.usd
    assert sorted(request.prompt.removeprefix(RULES).strip() for request in provider.requests) == [
        each.strip() for each in items
    ]


@caching
@pytest.mark.long
def test_each_tool_round_reads_all_that_came_before(client, provider, on_protocol, cli):
    rounds = [
        Reply(tool_calls=[("long_page", {"page": n})], delta={"reasoning_content": "Hm."}) for n in range(3)
    ]
    provider.script(*rounds, "done")
    run = client.run(on_protocol({"system": RULES, "prompt": "Read.", "tools": ["long_page"]}))
    calls = client.get(run.id).cost().calls
    assert [call.cached_tokens for call in calls[1:]] == [call.input_tokens for call in calls[:-1]]
    assert run.cost.usd == provider.usd
    assert "discounts saved $" in cli("cost", run.id).stdout


def test_a_write_that_is_never_read_shows_as_a_loss(client, provider):
    provider.script("fine")
    run = client.run({"model": "chat/gpt-6-luna", "steps": [{"prompt": RULES}]})
    assert run.cost.saved_usd == provider.uncached_usd - provider.usd < 0
    assert (
        client.run({"model": "chat/gpt-6-luna", "steps": [{"prompt": RULES, "cache": False}]}).cost.saved_usd
        == 0
    )
