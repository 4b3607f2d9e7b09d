"""What tokens cost, and the most that a request can cost. The expected figures are worked out from the makers' rates."""

from dataclasses import replace
from decimal import Decimal

import pytest

from rondel_core.billing.pricing import ceiling_for, charge_for
from rondel_core.billing.usage import Usage
from rondel_core.config.providers import ModelRoute
from rondel_core.config.settings import Price
from rondel_core.units import from_picodollars

OPUS = ModelRoute(
    "o",
    "anthropic",
    "claude-opus-5-5",
    "https://api.anthropic.com",
    None,
    None,
    "anthropic",
    None,
    "messages",
)
GPT = ModelRoute(
    "g", "openai", "gpt-5.4", "https://api.openai.com/v1", None, None, "openai", None, "responses"
)
GPT_IN_EUROPE = replace(GPT, base_url="https://eu.api.openai.com/v1", price_list=None)
CACHING_GPT = replace(GPT, model="gpt-6-luna")
AUDIO = replace(GPT, model="gpt-audio")

PLAIN = Usage(input_tokens=100_000, output_tokens=1000)
WRITE = Usage(input_tokens=100_000, cache_write_tokens=100_000)
HOUR, HALF_DAY = replace(WRITE, hour_write_tokens=100_000), replace(WRITE, half_day_write_tokens=100_000)
SPOKEN = Usage(input_tokens=1000, audio_input_tokens=1000, output_tokens=2000, audio_output_tokens=2000)
US = {"inference_geo": "us"}


def own(route, **rates):
    return replace(route, price=Price(**{"input": 4, "output": 20, "cache_write": 5} | rates))


CHARGES = {
    "plain": (OPUS, PLAIN, {}, "0.42"),
    "read from the cache": (OPUS, replace(PLAIN, cached_tokens=100_000), {}, "0.04"),
    "written to it": (OPUS, WRITE, {}, "0.5"),
    "for an hour": (OPUS, HOUR, {}, "0.8"),
    "for 12 hours": (CACHING_GPT, HALF_DAY, {}, "0.025"),
    "fast": (OPUS, PLAIN, {"speed": "fast"}, "0.84"),
    "flex": (GPT, PLAIN, {"service_tier": "flex"}, "0.1325"),
    "in the US": (OPUS, PLAIN, US, "0.462"),
    "in the US, on an older model": (replace(OPUS, model="claude-haiku-4-5"), PLAIN, US, "0.105"),
    "at a regional host": (GPT_IN_EUROPE, PLAIN, {}, "0.2915"),
    "at a regional host, on an older model": (replace(GPT_IN_EUROPE, model="gpt-4o"), PLAIN, {}, "0.26"),
    "audio": (AUDIO, SPOKEN, {}, "0.16"),
    "audio that the list has no price for": (CACHING_GPT, SPOKEN, {}, None),
    "fast, where the list has no price for that": (
        replace(OPUS, model="claude-opus-4-6"),
        PLAIN,
        {"speed": "fast"},
        None,
    ),
    "a search model, whose fee is not stated": (replace(GPT, model="gpt-4o-search-preview"), PLAIN, {}, None),
    "searches": (OPUS, replace(PLAIN, web_searches=3), {}, "0.45"),
    "searches that the list has no price for": (AUDIO, replace(PLAIN, web_searches=3), {}, None),
    "own: for an hour": (own(OPUS), HOUR, {}, "0.8"),
    "own: for 12 hours": (own(GPT), HALF_DAY, {}, "1"),
    "own: a stated long write": (own(OPUS, long_cache_write=7), HOUR, {}, "0.7"),
    "own: in the US": (own(OPUS), PLAIN, US, "0.462"),
    "own: a stated regional factor": (own(OPUS, regional=2), PLAIN, US, "0.84"),
    "own: stated audio": (own(AUDIO, audio_input=30, audio_output=60), SPOKEN, {}, "0.15"),
    "own: audio with no rate": (own(AUDIO), SPOKEN, {}, None),
    "own: stated searches": (own(OPUS, web_searches=5), replace(PLAIN, web_searches=2), {}, "0.43"),
    "own: free": (own(AUDIO, input=0, output=0), SPOKEN, {}, "0"),
    "an unknown model": (replace(GPT, model="nobodys-model"), PLAIN, {}, None),
}


@pytest.mark.parametrize("case", CHARGES)
def test_what_is_charged(case):
    route, usage, terms, usd = CHARGES[case]
    charge = charge_for(usage, route, terms=terms)
    assert (charge and from_picodollars(charge.picodollars)) == (usd and Decimal(usd))


@pytest.mark.parametrize(
    ("route", "usage", "asked", "served"),
    [
        (OPUS, WRITE, {}, US),
        (OPUS, HOUR, {"cache_control": "1h"}, US),
        (OPUS, WRITE, {"inference_geo": "global"}, {}),
        (OPUS, WRITE, {"speed": "fast"}, US),
        (own(OPUS), HOUR, {"cache_control": "1h"}, US),
        (GPT_IN_EUROPE, PLAIN, {}, {"service_tier": "priority"}),
        (CACHING_GPT, HALF_DAY, {"prompt_cache_options": "12h", "service_tier": "default"}, {}),
        (own(GPT), HALF_DAY, {"prompt_cache_options": "12h"}, {}),
    ],
)
def test_the_dearest_reply_to_a_request_costs_exactly_its_ceiling(route, usage, asked, served):
    ceiling = ceiling_for(usage.input_tokens, route, asked)
    most = ceiling.fixed + ceiling.per_output_token * usage.output_tokens
    assert charge_for(usage, route, terms=asked | served).picodollars == most
