"""What tokens cost: `config.toml` first, then the price list in genai-prices."""

from __future__ import annotations

import json
from dataclasses import dataclass
from decimal import Decimal

import genai_prices
from genai_prices.types import PriceCalculation, TieredPrices

from rondel_core.providers import Route
from rondel_core.settings import Price, Settings
from rondel_core.units import to_picodollars
from rondel_store.ledger import Usage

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
            ("output", "output_mtok"),
        )
        if (rate := getattr(listed.model_price, key)) is not None
    }
    return Charge(to_picodollars(listed.total_price), json.dumps(rates))


def _at_own_price(usage: Usage, price: Price) -> Charge:
    cached_rate = price.input if price.cached_input is None else price.cached_input
    total = (
        (usage.input_tokens - usage.cached_tokens) * price.input
        + usage.cached_tokens * cached_rate
        + usage.output_tokens * price.output
    )
    return Charge(to_picodollars(total / _MILLION), price.model_dump_json(exclude_none=True))


def _listed(usage: Usage, model: str, route: Route, tier: str | None) -> PriceCalculation | None:
    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cached_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    context = {"service_tier": tier} if isinstance(tier, str) else None
    try:
        if not route.price_list:
            try:
                return genai_prices.calc_price(
                    tokens, model, provider_api_url=route.base_url, price_context=context
                )
            except LookupError:
                pass
        return genai_prices.calc_price(tokens, model, provider_id=route.price_list, price_context=context)
    except (LookupError, ValueError):
        return None


def _tier_rate(rate: Decimal | TieredPrices, usage: Usage) -> Decimal:
    if isinstance(rate, TieredPrices):
        return next(
            (tier.price for tier in reversed(rate.tiers) if usage.input_tokens > tier.start), rate.base
        )
    return rate
