"""What tokens cost: `config.toml` first, then the price list in genai-prices."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

import genai_prices
from genai_prices.types import PriceCalculation, TieredPrices

from rondel_core.providers import Route
from rondel_core.settings import Price, Settings
from rondel_core.units import to_picodollars
from rondel_store.ledger import Usage

_ROUNDING = 64
_ceilings: dict[object, tuple[Settings, int | None]] = {}
_MILLION = Decimal(1_000_000)


@dataclass(frozen=True)
class Charge:
    picodollars: int
    rates: str
    """The dollars for a million tokens that were used, as JSON."""


def charge_for(
    usage: Usage, route: Route, settings: Settings, served_as: str | None = None, tier: str | None = None
) -> Charge | None:
    """None if the price is unknown. `served_as` is the name in the reply, which prices an Azure deployment."""
    prices = settings.config.prices
    if (
        own := prices.get(route.name) or prices.get(route.model) or prices.get(f"{route.provider}/*")
    ) is not None:
        return _at_own_price(usage, own)
    # An open model run at home does not cost what its maker's API does.
    if route.provider == "ollama":
        return None
    listed = _listed(usage, route.model, route, tier)
    if listed is None and served_as and route.price_list:
        listed = _listed(usage, served_as, route, tier)
    if listed is None:
        return None
    rates = {
        name: str(_tier_rate(rate, usage))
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


def _listed(usage: Usage, model: str, route: Route, tier: str | None) -> PriceCalculation | None:
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    context = {"service_tier": tier} if isinstance(tier, str) else None
    if (entry := _entry(model, route.price_list, route.base_url)) is None:
        return None
    try:
        return entry.model.calc_price(tokens, entry.provider, price_context=context)
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _entry(model: str, price_list: str | None, base_url: str | None) -> PriceCalculation | None:
    """Finding a model in the list takes far longer than pricing its tokens."""
    nothing = genai_prices.Usage()
    if not price_list:
        with suppress(LookupError):
            return genai_prices.calc_price(nothing, model, provider_api_url=base_url)
    with suppress(LookupError):
        return genai_prices.calc_price(nothing, model, provider_id=price_list)
    return None


def _tier_rate(rate: Decimal | TieredPrices, usage: Usage) -> Decimal:
    if isinstance(rate, TieredPrices):
        return next(
            (tier.price for tier in reversed(rate.tiers) if usage.input_tokens > tier.start), rate.base
        )
    return rate


def ceiling_for(most: Usage, route: Route, settings: Settings) -> int | None:
    """The price of a reservation. Its input is rounded up, so that one look-up serves many turns for a minute."""
    rounded = replace(most, input_tokens=-(-most.input_tokens // _ROUNDING) * _ROUNDING)
    key = (rounded, route, id(settings), time.time() // 60)
    if key not in _ceilings:
        if len(_ceilings) > 4096:
            _ceilings.clear()
        ways = (rounded, replace(rounded, cache_write_tokens=rounded.input_tokens))
        charges = [charge.picodollars for way in ways if (charge := charge_for(way, route, settings))]
        _ceilings[key] = (settings, max(charges, default=None))  # Held, so that its `id` is not used again.
    return _ceilings[key][1]


def unpriced_message(route: Route, settings: Settings) -> str:
    return (
        f"The model `{route.name}` has no known price, so its cost is unknown and no dollar budget can hold it. "
        f'Check its name, or add [prices."{route.name}"] with `input` and `output` to {settings.config_path}.'
    )


def is_priced(route: Route, settings: Settings) -> bool:
    return charge_for(Usage(1, 0, 1, 0), route, settings) is not None
