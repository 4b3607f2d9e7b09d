"""Finding a model in the price list of genai-prices."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import genai_prices
from genai_prices.types import PriceCalculation

from rondel_core.config.model_traits import traits_of
from rondel_core.config.providers import ModelRoute

# For each protocol, the dearest model that Azure serves on it.
_DEAREST_ON_AZURE = {"chat": "o1", "responses": "o1-pro"}


def dearest_behind(route: ModelRoute) -> str | None:
    """The dearest model that an Azure deployment may serve, since its name proves nothing. None for other routes."""
    return (
        _DEAREST_ON_AZURE.get(route.protocol) if route.provider == "azure" and route.price is None else None
    )


def listing_of(model: str, route: ModelRoute) -> PriceCalculation | None:
    # An open model run at home does not cost what its maker's API does.
    return None if route.provider == "ollama" else _listing(model, route.price_list, route.base_url)


def listed_context(route: ModelRoute) -> int | None:
    """The size of the model's context in tokens, if the price list has it."""
    listing = listing_of(route.model, route)
    return listing.model.context_window if listing else None


@lru_cache(maxsize=256)
def _listing(model: str, price_list: str | None, base_url: str | None) -> PriceCalculation | None:
    """Find a model in the price list. Cached, because that takes far longer than pricing its tokens."""
    if not price_list:
        at_host = _looked_up(model, provider_api_url=base_url)
        maker = "openai" if model.startswith("text-embedding-") else None  # The list cannot tell by the name.
        return at_host or (
            None if traits_of(model).has_open_weights else _looked_up(model, provider_id=maker)
        )
    listing = _looked_up(model, provider_id=price_list)
    # Azure has OpenAI's service tiers, but the list applies them only at OpenAI.
    makers = _looked_up(model, provider_id="openai") if price_list == "azure" else None
    is_same = listing and makers and listing.model_price.input_mtok == makers.model_price.input_mtok
    return makers if is_same else listing


def _looked_up(model: str, **where: Any) -> PriceCalculation | None:
    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, **where)
    except LookupError:
        return None
