"""What a call costs, and the most that it can cost. A price in `config.toml` comes before the price list."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import genai_prices
from genai_prices.types import ModelInfo, ModelPrice, PriceCalculation, TieredPrices, TimeOfDateConstraint

from rondel_core.billing.economy import Way
from rondel_core.billing.price_list import listing_of
from rondel_core.billing.usage import Usage
from rondel_core.config.providers import ModelRoute, has_batches
from rondel_core.config.settings import Price, Settings
from rondel_core.units import to_picodollars

_MILLION = Decimal(1_000_000)
_ANY_TIER = (None, "auto")
_INPUT_RATES = ("input_mtok", "cache_read_mtok", "cache_write_mtok")
_OUTPUT_RATES = ("output_mtok", "output_reasoning_mtok")
_SHOWN_RATES = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "output": "output_mtok",
}
# What the makers charge where the price list is silent. The first two are multiples of the input rate.
_HOUR_WRITE, _HALF_DAY_WRITE, _REGIONAL = Decimal(2), Decimal("2.5"), Decimal("1.1")
_OPENAI_REGION = re.compile(r"https://[a-z]{2}\.api\.openai\.com\b")

Terms = Mapping[str, str]
"""What a price may depend on besides tokens, such as `service_tier`, `speed` or `inference_geo`."""


ECONOMY = "economy"
"""The term that holds the `Way` that Rondel chose for a call, if it chose a cheaper one."""
TERMS_OF: dict[str, dict[str, str]] = {"batch": {"processing": "batch"}, "flex": {"service_tier": "flex"}}


@dataclass(frozen=True)
class Charge:
    picodollars: int
    rates: str
    """The dollars for a million tokens that were used, as JSON."""
    saved: int = 0
    """How much more the same tokens would have cost with no cache and no economy. It is negative after a cache write."""


@dataclass(frozen=True)
class Ceiling:
    """The most that a request can be billed, in picodollars."""

    fixed: int
    """The most that the input can cost, with any fee for the request itself."""
    per_output_token: int


def terms_of(params: Mapping[str, Any], served: Mapping[str, Any] | None = None) -> Terms:
    """The terms that the request's `params` ask for, except where the reply says that it was `served` on others."""
    said = {**params, **{name: value for name, value in (served or {}).items() if value}}
    return {name: str(value) for name, value in said.items() if isinstance(value, str | dict)}


def with_way(terms: Terms, way: Way | None) -> Terms:
    """Add the cheaper way that a call took. A batch has one price, whatever tier its replies name."""
    if way == "batch":
        terms = {name: value for name, value in terms.items() if name != "service_tier"} | TERMS_OF[way]
    return {**terms, ECONOMY: way} if way else terms


def charge_for(
    usage: Usage, route: ModelRoute, served_as: str | None = None, terms: Terms | None = None
) -> Charge | None:
    """Price a call's tokens. None if the price is unknown.

    `served_as` is the model's name in the reply, by which an Azure deployment is priced.
    """
    terms = terms or {}
    charge, cheaper = _charge(usage, route, served_as, terms), TERMS_OF.get(terms.get(ECONOMY, ""), {})
    if charge is None or not (usage.cached_tokens or usage.cache_write_tokens or cheaper):
        return charge
    uncached = replace(
        usage, cached_tokens=0, cache_write_tokens=0, hour_write_tokens=0, half_day_write_tokens=0
    )
    usual = {name: value for name, value in terms.items() if cheaper.get(name) != value}
    plain = _charge(uncached, route, served_as, usual) or charge
    return replace(charge, saved=plain.picodollars - charge.picodollars)


def _charge(usage: Usage, route: ModelRoute, served_as: str | None, terms: Terms) -> Charge | None:
    factor = _regional_factor(route, terms.get("inference_geo") == "us")
    if (own := route.price) is not None:
        usd = _at_own_price(usage, own)
        share = own.batch_factor if _is_batch(terms) else 1
        rates = own.model_dump_json(
            exclude_none=True, exclude=set() if _is_batch(terms) else {"batch_factor"}
        )
        return None if usd is None or share is None else Charge(to_picodollars(usd * factor * share), rates)
    names = [route.model, served_as] if isinstance(served_as, str) and route.price_list else [route.model]
    if route.provider == "azure":  # A deployment can be named anything, even for another model.
        names.reverse()
    if (listed := next(filter(None, (_listed(usage, name, route, terms) for name in names)), None)) is None:
        return None
    price = listed.model_price
    extras = {
        "web_searches_kcount": usage.web_searches,
        "input_audio_mtok": usage.audio_input_tokens,
        "output_audio_mtok": usage.audio_output_tokens,
    }
    lacks_a_rate = any(count and vars(price).get(rate) is None for rate, count in extras.items())
    # A search model has a fee for each request, which neither its usage nor the list states.
    if lacks_a_rate or _lacks_price_for(listed.model, terms) or "-search-" in route.model:
        return None
    used = {
        name: _rate_at(rate, usage.input_tokens)
        for name, key in _SHOWN_RATES.items()
        if (rate := getattr(price, key)) is not None
    }
    # The list has priced a 12-hour write as an ordinary one, so the difference is added.
    input_rate = used.get("input", Decimal(0))
    surcharge = input_rate * _HALF_DAY_WRITE - used.get("cache_write", input_rate)
    usd = listed.total_price + usage.half_day_write_tokens * surcharge / _MILLION
    return Charge(
        to_picodollars(usd * factor), json.dumps({name: str(rate * factor) for name, rate in used.items()})
    )


def _lacks_price_for(model: ModelInfo, terms: Terms) -> bool:
    """Whether the list would give the usual price in silence, for terms that have a price of their own."""
    special = (term for term in (("speed", "fast"), ("processing", "batch")) if term in terms.items())
    return not all(_variants(model, *term) for term in special)


def _variants(model: ModelInfo, name: str, value: str) -> list[ModelPrice]:
    return [each.prices for each in model.price_variants or () if each.when.get(name) == value]


def _is_batch(terms: Terms) -> bool:
    return terms.get("processing") == "batch"


def cheaper_way(route: ModelRoute, params: Mapping[str, Any], settings: Settings) -> Way | None:
    """The cheapest way that is known to cost less. A request that names its own tier or speed is left alone."""
    if params.keys() & {"service_tier", "speed"} or route.gateway:
        return None
    listing = None if route.price else listing_of(route.model, route)
    has_price = (
        route.price.batch_factor
        if route.price
        else listing is None or _variants(listing.model, "processing", "batch")
    )
    if has_price and has_batches(route, settings):
        return "batch"
    has_flex = (
        listing
        and route.price_list
        and route.protocol != "messages"
        and _variants(listing.model, "service_tier", "flex")
    )
    return "flex" if has_flex else None


def _regional_factor(route: ModelRoute, in_us: bool) -> Decimal:
    """The factor by which rates rise when inference is kept within one region.

    Anthropic and OpenAI both add a tenth for their newer models.
    """
    is_regional = in_us or _OPENAI_REGION.match(route.base_url or "") is not None
    if is_regional and route.price and route.price.regional is not None:
        return route.price.regional
    return _REGIONAL if is_regional and route.traits.has_regional_price else Decimal(1)


def _at_own_price(usage: Usage, price: Price) -> Decimal | None:
    """The cost in dollars at a configured price. None if the usage holds something for which that price has
    no rate.
    """
    if not (price.input or price.output):
        return Decimal(0)
    long_writes = usage.hour_write_tokens + usage.half_day_write_tokens
    fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens - usage.audio_input_tokens
    counts_and_rates = [
        (max(fresh, 0), price.input),
        (usage.cached_tokens, _stated(price.cached_input, price.input)),
        (usage.cache_write_tokens - long_writes, _stated(price.cache_write, price.input)),
        (usage.hour_write_tokens, _stated(price.long_cache_write, price.input * _HOUR_WRITE)),
        (usage.half_day_write_tokens, _stated(price.long_cache_write, price.input * _HALF_DAY_WRITE)),
        (usage.audio_input_tokens, price.audio_input),
        (usage.output_tokens - usage.audio_output_tokens, price.output),
        (usage.audio_output_tokens, price.audio_output),
        (usage.web_searches * 1000, price.web_searches),
    ]
    if any(count and rate is None for count, rate in counts_and_rates):
        return None
    return sum((count * (rate or 0) for count, rate in counts_and_rates), Decimal(0)) / _MILLION


def _stated(rate: Decimal | None, otherwise: Decimal) -> Decimal:
    return otherwise if rate is None else rate


def _listed(usage: Usage, model: str, route: ModelRoute, terms: Terms) -> PriceCalculation | None:
    if (listing := listing_of(model, route)) is None:
        return None
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.hour_write_tokens,
        input_audio_tokens=usage.audio_input_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
        output_audio_tokens=usage.audio_output_tokens,
        web_searches=usage.web_searches,
    )
    try:
        return listing.model.calc_price(tokens, listing.provider, price_context=terms)
    except ValueError:
        return None


def _rate_at(rate: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if isinstance(rate, TieredPrices):
        return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
    return rate


def ceiling_for(most_input: int, route: ModelRoute, terms: Terms) -> Ceiling | None:
    """The most that a request can be billed. None if the model has no known price.

    Each token is taken at the highest rate that could apply: any tier, hour or region, a long context or a
    cache write.
    """
    fee = Decimal(0)
    for_an_hour = "cache_control" in terms
    for_half_a_day = "12h" in terms.get("prompt_cache_options", "")
    if (own := route.price) is not None:
        input_rates = [own.input, own.cached_input or 0, own.cache_write or 0]
        if for_an_hour or for_half_a_day:
            multiple = _HALF_DAY_WRITE if for_half_a_day else _HOUR_WRITE
            input_rates.append(_stated(own.long_cache_write, own.input * multiple))
        share = (own.batch_factor or 1) if _is_batch(terms) else 1
        input_rates, output_rate = [rate * share for rate in input_rates], own.output * share
    elif (listing := listing_of(route.model, route)) and not _lacks_price_for(listing.model, terms):
        possible = list(_possible_prices(listing.model, terms))
        input_rates = [_highest(possible, _INPUT_RATES, most_input)]
        if for_an_hour:
            input_rates.append(_highest(possible, ["cache_write_1h_mtok"], most_input))
        if for_half_a_day:
            input_rates.append(_highest(possible, ["input_mtok"], most_input) * _HALF_DAY_WRITE)
        output_rate = _highest(possible, _OUTPUT_RATES, most_input)
        fee = _highest(possible, ["requests_kcount"], most_input) / 1000
    else:
        return None
    # A workspace at Anthropic can keep every request in the US. So the regional price is assumed, unless the
    # request asks for `global`.
    may_be_in_us = route.protocol == "messages" and terms.get("inference_geo") != "global"
    factor = max(_regional_factor(route, may_be_in_us), _regional_factor(route, in_us=False))
    return Ceiling(
        fixed=_rounded_up((most_input * max(input_rates) / _MILLION + fee) * factor),
        per_output_token=_rounded_up(output_rate * factor / _MILLION),
    )


def _possible_prices(model: ModelInfo, terms: Terms) -> Iterator[ModelPrice]:
    """Yield every set of prices that could apply to a call that is sent now.

    A call is priced when it ends, and by then the hour or the day may have changed.
    """
    now = datetime.now(UTC)
    if _is_batch(terms):
        yield from (model.get_prices(now + timedelta(days=days), terms) for days in (0, 2))
        return
    yield from (model.get_prices(now), model.get_prices(now + timedelta(hours=1)))
    for each in model.prices if isinstance(model.prices, list) else ():
        if isinstance(each.constraint, TimeOfDateConstraint):
            yield each.prices
    # An account's own settings choose the tier of a request that names none.
    any_tier = terms.get("service_tier") in _ANY_TIER
    for variant in model.price_variants or ():
        if all(
            terms.get(name) == value or (name == "service_tier" and any_tier)
            for name, value in variant.when.items()
        ):
            yield variant.prices


def _highest(prices: list[ModelPrice], keys: Sequence[str], most_input: int) -> Decimal:
    rates = [rate for each in prices for key in keys if (rate := vars(each).get(key)) is not None]
    return max((_rate_at(rate, tokens) for rate in rates for tokens in (0, most_input)), default=Decimal(0))


def _rounded_up(usd: Decimal) -> int:
    return math.ceil(usd * 10**12)


def unpriced_message(route: ModelRoute, settings: Settings) -> str:
    return (
        f"The model `{route.name}` has no known price, so its cost is unknown and no dollar budget can hold it. "
        f'Check its name, or add [prices."{route.name}"] with `input` and `output` to {settings.config_path}.'
    )


def is_priced(route: ModelRoute) -> bool:
    return charge_for(Usage(input_tokens=1, output_tokens=1), route) is not None
