"""The four ways in which a call can end, and what each puts on the bill."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_activities.failures import Fault
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_core.billing.pricing import Terms, charge_for
from rondel_core.billing.usage import total_usage
from rondel_core.config.providers import ModelRoute, with_model
from rondel_core.config.settings import Settings
from rondel_core.logs import log
from rondel_core.units import dollars_to_picodollars
from rondel_store.billing.ledger import Settlement


@dataclass(frozen=True)
class Answered:
    """The reply came to its end. It may still be cut at a limit, filtered or empty."""


@dataclass(frozen=True)
class ProviderFailed:
    """The provider refused the request, could not be reached, or broke off."""

    error: ProviderError


@dataclass(frozen=True)
class Closed:
    """Rondel stopped waiting for the reply."""

    cut_by: str | None
    """What ended the work, such as a cancel or a shutdown. None if the call ran out of time."""


@dataclass(frozen=True)
class Crashed:
    """Rondel's own code raised an error that nobody foresaw."""

    fault: Fault


Outcome = Answered | ProviderFailed | Closed | Crashed


def error_code_of(outcome: Outcome) -> str | None:
    match outcome:
        case Answered():
            return None
        case ProviderFailed(error):
            return error.code
        case Closed(cut_by):
            return "CALL_CLOSED" if cut_by else "TIMEOUT"
        case Crashed(fault):
            return fault.code


def settlement_of(
    outcome: Outcome, completion: Completion, route: ModelRoute, terms: Terms, settings: Settings
) -> Settlement:
    """Work out what an attempt puts on the bill.

    Even a useless reply is billed, if it came whole or the provider gave its token count.

    Any other call is free only if it is known not to have been sent, or to have been refused.
    """
    is_counted = completion.has_final_count
    match outcome:
        case Answered():
            note, is_counted = None, True
        case ProviderFailed(error):
            note = error.message
        case Closed(cut_by):
            # A worker also leaves a run that has just been cancelled, and may do so before it reads why.
            cause = "its worker, on leaving the run" if cut_by == "shutdown" else cut_by or "a timeout"
            note, is_counted = f"Closed by {cause}.", is_counted or completion.ended
        case Crashed(fault):
            note, is_counted = fault.message, is_counted or completion.ended or completion.is_finished
    if is_counted:
        return _priced(completion, route, terms, settings, note)
    return Settlement("unconfirmed" if completion.may_be_billed else "refused", note)


def _priced(
    completion: Completion, route: ModelRoute, terms: Terms, settings: Settings, note: str | None
) -> Settlement:
    """Price a reply from its token counts.

    A reply that cannot be priced is settled with its tokens and no price. The bill then says that it is
    incomplete.
    """
    usage = completion.salvaged_usage()
    # A count of zero output tokens for a reply with text is false. It is treated as missing, so that the call
    # is not billed as free.
    if usage is None or (completion.content and not usage.output_tokens):
        return Settlement("answered", note)
    try:
        parts = completion.billed_parts()
        charges = [
            charge_for(
                part.usage,
                with_model(route, part.model or route.model, settings),
                part.model or completion.model,
                terms,
            )
            for part in parts
        ]
    except Exception as error:
        log.error("a call could not be priced", exc_info=True)
        return Settlement("answered", f"Pricing raised {type(error).__name__}.", usage)
    usage = total_usage(part.usage for part in parts) if parts else usage
    known = [charge for charge in charges if charge]
    saved = sum(charge.saved for charge in known) if known else None
    if route.is_openrouter and completion.charged_usd is not None:
        # OpenRouter picks among hosts with different prices, so the cost that it reports is billed.
        usd = dollars_to_picodollars(completion.charged_usd)
        return Settlement("answered", note, usage, usd=usd, saved_usd=saved)
    if completion.unpriced:
        return Settlement(
            "answered", f"The reply holds {completion.unpriced}, which has no known price.", usage
        )
    if len(known) < len(charges):
        return Settlement("answered", note, usage)
    usd, rates = sum(charge.picodollars for charge in known), known[-1].rates if known else None
    return Settlement("answered", note, usage, usd=usd, rates=rates, saved_usd=saved)
