"""What tokens cost: `config.toml` first, then the price list in genai-prices."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import genai_prices
from genai_prices.types import ModelInfo, ModelPrice, PriceCalculation, TieredPrices, TimeOfDateConstraint

from rondel_core.billing.usage import Usage
from rondel_core.config.model_traits import traits_of
from rondel_core.config.providers import ModelRoute
from rondel_core.config.settings import Price, Settings
from rondel_core.units import to_picodollars

_MILLION = Decimal(1_000_000)
_ANY_TIER = (None, "auto")
_INPUT_RATES = ("input_mtok", "cache_read_mtok", "cache_write_mtok")
_OUTPUT_RATES = ("output_mtok", "output_reasoning_mtok")

Terms = Mapping[str, str]
"""What a price may depend on besides tokens, such as `service_tier`."""


@dataclass(frozen=True)
class Charge:
    picodollars: int
    rates: str
    """The dollars for a million tokens that were used, as JSON."""
    saved: int = 0
    """What the same tokens would have cost more with no cache. Below zero for a write."""


@dataclass(frozen=True)
class Ceiling:
    """The most that a request can be billed, in picodollars."""

    fixed: int
    """For all that is sent."""
    per_output_token: int


def terms_of(params: Mapping[str, Any], served_tier: object = None) -> Terms:
    """What was asked for holds, unless the reply says that it was served on another tier."""
    said = {**params, "service_tier": served_tier or params.get("service_tier")}
    return {name: str(value) for name, value in said.items() if isinstance(value, str | dict)}


def charge_for(
    usage: Usage, route: ModelRoute, served_as: str | None = None, terms: Terms | None = None
) -> Charge | None:
    """None if the price is unknown. `served_as` is the name in the reply, which prices an Azure deployment."""
    charge = _charge(usage, route, served_as, terms)
    if charge is None or not (usage.cached_tokens or usage.cache_write_tokens):
        return charge
    uncached = replace(usage, cached_tokens=0, cache_write_tokens=0, hour_write_tokens=0)
    plain = _charge(uncached, route, served_as, terms) or charge
    return replace(charge, saved=plain.picodollars - charge.picodollars)


def _charge(usage: Usage, route: ModelRoute, served_as: str | None, terms: Terms | None) -> Charge | None:
    if (own := route.price) is not None:
        return _at_own_price(usage, own)
    names = [route.model, served_as] if isinstance(served_as, str) and route.price_list else [route.model]
    if route.provider == "azure":  # A deployment can be named anything, even for another model.
        names.reverse()
    if (listed := next(filter(None, (_listed(usage, name, route, terms) for name in names)), None)) is None:
        return None
    rates = {
        name: str(_rate_at(rate, usage.input_tokens))
        for name, key in (
            ("input", "input_mtok"),
            ("cached_input", "cache_read_mtok"),
            ("cache_write", "cache_write_mtok"),
            ("output", "output_mtok"),
        )
        if (rate := getattr(listed.model_price, key)) is not None
    }
    return Charge(to_picodollars(listed.total_price), json.dumps(rates))


def _at_own_price(usage: Usage, price: Price) -> Charge:
    cached_rate = price.input if price.cached_input is None else price.cached_input
    write_rate = price.input if price.cache_write is None else price.cache_write
    total = (
        (usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens) * price.input
        + usage.cache_write_tokens * write_rate
        + usage.cached_tokens * cached_rate
        + usage.output_tokens * price.output
    )
    return Charge(to_picodollars(total / _MILLION), price.model_dump_json(exclude_none=True))


def _listed(usage: Usage, model: str, route: ModelRoute, terms: Terms | None) -> PriceCalculation | None:
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.hour_write_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    if (entry := _entry_for(model, route)) is None:
        return None
    try:
        return entry.model.calc_price(tokens, entry.provider, price_context=terms)
    except ValueError:
        return None


def listed_context(route: ModelRoute) -> int | None:
    """How many tokens the model takes."""
    entry = _entry_for(route.model, route)
    return entry.model.context_window if entry else None


def _entry_for(model: str, route: ModelRoute) -> PriceCalculation | None:
    # An open model run at home does not cost what its maker's API does.
    return None if route.provider == "ollama" else _entry(model, route.price_list, route.base_url)


@lru_cache(maxsize=256)
def _entry(model: str, price_list: str | None, base_url: str | None) -> PriceCalculation | None:
    """Finding a model in the list takes far longer than pricing its tokens."""
    if not price_list:
        at_host = _looked_up(model, provider_api_url=base_url)
        maker = "openai" if model.startswith("text-embedding-") else None  # The list cannot tell by the name.
        return at_host or (
            None if traits_of(model).has_open_weights else _looked_up(model, provider_id=maker)
        )
    entry = _looked_up(model, provider_id=price_list)
    # Azure has OpenAI's service tiers, but the list applies them only at OpenAI.
    makers = _looked_up(model, provider_id="openai") if price_list == "azure" else None
    is_same = entry and makers and entry.model_price.input_mtok == makers.model_price.input_mtok
    return makers if is_same else entry


def _looked_up(model: str, **where: Any) -> PriceCalculation | None:
    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, **where)
    except LookupError:
        return None


def _rate_at(rate: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if isinstance(rate, TieredPrices):
        return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
    return rate


def ceiling_for(most_input: int, route: ModelRoute, terms: Terms) -> Ceiling | None:
    """Each token at the highest rate that it can meet: any tier, any hour, a long context or a cache write."""
    fee = Decimal(0)
    if (own := route.price) is not None:
        input_rate, output_rate = max(own.input, own.cached_input or 0, own.cache_write or 0), own.output
    elif (entry := _entry_for(route.model, route)) is not None:
        possible = list(_possible_prices(entry.model, terms))
        for_an_hour = ["cache_write_1h_mtok"] if "cache_control" in terms else []
        input_rate = _highest(possible, [*_INPUT_RATES, *for_an_hour], most_input)
        output_rate = _highest(possible, _OUTPUT_RATES, most_input)
        fee = _highest(possible, ["requests_kcount"], most_input) / 1000
    else:
        return None
    return Ceiling(_rounded_up(most_input * input_rate / _MILLION + fee), _rounded_up(output_rate / _MILLION))


def _possible_prices(model: ModelInfo, terms: Terms) -> Iterator[ModelPrice]:
    """A call is priced when it ends, so by then the hour or the day may have changed."""
    now = datetime.now(UTC)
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
    return charge_for(Usage(1, 0, 1, 0), route) is not None
