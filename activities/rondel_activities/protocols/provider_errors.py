"""The one place that decides what a provider's failure means."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from httpx2 import Response

from rondel_core.config.providers import ModelRoute
from rondel_core.redaction import redact
from rondel_core.retries.retry_after import stated_wait
from rondel_core.text import as_text, excerpt

_OVERFLOW = re.compile(
    r"context[_ ](?:length|size|window)|maximum context|prompt is too long|too many (?:input )?tokens|"
    r"input token count|request too large|context limit",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|credit balance|insufficient (?:credits|balance)", re.I
)
_PERIOD_SPENT = re.compile(
    r"per[ _-]?(?:day|week|month)|daily|weekly|monthly|usage[ _]limit|\b[RT]PD\b", re.IGNORECASE
)
_SPENDING_LIMIT = re.compile(r"specified (?:workspace )?API usage limits|key limit exceeded", re.IGNORECASE)
_BAD_ACCOUNT = re.compile(
    r"API_KEY_INVALID|API key (?:not valid|expired)|incorrect API key|organization has been disabled",
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderation|flagged", re.IGNORECASE)
_PASSING = re.compile(
    r"overloaded|rate.?limit|server.?error|api_error|unavailable|timed? ?out|try again", re.IGNORECASE
)
_OVER_THE_WHOLE_LIMIT = re.compile("request too large", re.IGNORECASE)
_NO_CAPACITY = re.compile(r"resource[_ ]unavailable|flex_unavailable|sufficient resources", re.IGNORECASE)
_PROTOCOLS = {"responses": "responses", "chat/completions": "chat", "messages": "messages"}
_PATH = re.compile(r"v1/(responses|chat/completions|messages)")
_CODES_OF_THE_REQUEST = re.compile(r"invalid_prompt|\w+_policy(?:_violation)?|content_filter|\w*image\w*")
"""Error codes that blame what was sent. Their messages often say "try again", though no retry would pass."""
_TEMPORARY_STATUSES = (408, 409, 425, 429)


_STATED_CONTEXT = re.compile(
    r"(?:context (?:length|size|window|limit)|tokens allowed)(?: is| of)?(?: only)?[ (]+(\d[\d,]{2,9})|> (\d{3,8})",
    re.I,
)


@dataclass
class ProviderError(Exception):
    code: str
    message: str
    outlook: Literal["temporary", "doubtful", "final"]
    """Whether a retry may help. A `doubtful` error gets two more tries by default: it may pass, but more
    often the endpoint's address is wrong.
    """
    maybe_charged: bool = False
    retry_after: float | None = None
    response: Response | None = None
    """The provider's own answer, if its status was an error."""


def from_response(status: int, body: Any, headers: Mapping[str, str], route: ModelRoute) -> ProviderError:
    """Classify a provider's error response. `body` is the error's JSON, or else its text."""
    detail = body[0] if isinstance(body, list) and body else body
    detail = detail.get("error", detail) if isinstance(detail, dict) else detail
    whole = detail if isinstance(detail, str) else json.dumps(detail)
    stated = detail if isinstance(detail, dict) else {}
    said, metadata = stated.get("message"), stated.get("metadata")
    reason = excerpt(redact(said if isinstance(said, str) else whole), 500).rstrip(".") or "no reason given"
    if isinstance(metadata, dict) and metadata.get("raw"):  # Where OpenRouter puts what the maker said.
        reason += f": {excerpt(redact(as_text(metadata['raw'])), 500).rstrip('.')}"
    labels = [stated.get("code"), stated.get("param")]
    if extra := [label for label in labels if isinstance(label, str) and label not in reason]:
        reason += f" ({excerpt(redact(', '.join(extra)))})"
    message = f"The provider of `{route.name}` answered {status}: {reason}."
    if status == 200 and isinstance(stated.get("code"), int):
        status = stated["code"]

    stated_code = str(stated.get("code", ""))
    if status in (200, 400, 403) and _CODES_OF_THE_REQUEST.fullmatch(stated_code):
        return ProviderError("REQUEST_REJECTED", message, "final")
    if status == 200 and stated_code == "rate_limit_exceeded":
        status = 429

    wait = stated_wait(headers, whole, time.time())
    if status == 429 and _OVER_THE_WHOLE_LIMIT.search(whole):
        advice = "No wait would help: send less, lower `max_tokens`, or have the limit raised."
        return ProviderError("REQUEST_REJECTED", f"{message} {advice}", "final")
    if status in (200, 429) and _NO_CAPACITY.search(whole):
        return ProviderError("NO_CAPACITY", message, "temporary", retry_after=wait)
    if _is_spent_quota(status, whole):
        return ProviderError(
            "QUOTA_EXHAUSTED", f"{message} Its quota is spent.", "temporary", retry_after=wait
        )
    if status != 429 and (status == 413 or _OVERFLOW.search(whole)):
        return ProviderError(
            "CONTEXT_OVERFLOW", f"{message} Send less, or use a model with a larger context.", "final"
        )
    if status == 403 and _MODERATED.search(whole):
        return ProviderError("REQUEST_REJECTED", message, "final")
    if status in (401, 403) or (status == 400 and _BAD_ACCOUNT.search(whole)):
        key = route.key_variable or "the provider's `api_key_env` in config.toml"
        return ProviderError("AUTHENTICATION_FAILED", f"{message} Check {key}.", "final")
    if status == 404:
        return ProviderError("MODEL_NOT_FOUND", f"{message} {_advice_on_404(whole, route)}", "final")
    passing = status in _TEMPORARY_STATUSES or status >= 500 or (status == 200 and _PASSING.search(whole))
    if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passing):
        code = "RATE_LIMITED" if status == 429 else "PROVIDER_UNAVAILABLE"
        return ProviderError(code, message, "temporary", retry_after=wait)
    if status == 200:
        return ProviderError("BAD_RESPONSE", message, "doubtful")
    return ProviderError("REQUEST_REJECTED", f"{message} {_other_protocol(whole, route)}".rstrip(), "final")


def stated_context(error: ProviderError) -> int | None:
    """The context size, in tokens, that a provider names when it refuses a prompt as too long."""
    found = _STATED_CONTEXT.search(error.message)
    return int((found[1] or found[2]).replace(",", "")) if found else None


def _other_protocol(said: str, route: ModelRoute) -> str:
    found = _PATH.findall(said)
    cure = next((name for path, name in _PROTOCOLS.items() if path in found and name != route.protocol), None)
    return f"Another protocol would take it: {how_to_choose(cure, route)}" if cure else ""


def how_to_choose(protocol: str, route: ModelRoute) -> str:
    return f'set `protocol = "{protocol}"` under [providers.{route.provider}] in config.toml.'


def _advice_on_404(said: str, route: ModelRoute) -> str:
    advice = [route.shutdown_warning(date.today()) or "Check the model's name and the base URL."]
    if route.name.startswith("openai/") and "/" not in route.model and route.price_list is None:
        advice.append(f"If `{route.name}` is its whole name there, write `openai/{route.name}`.")
    if route.protocol != "chat" and "model" not in said.lower():
        advice.append(f"If the server has only Chat Completions, {how_to_choose('chat', route)}")
    elif "model" not in said.lower():
        advice.append("If the server has no Chat Completions, give its provider a `protocol` in config.toml.")
    return _other_protocol(said, route) or " ".join(advice)


def unfinished(reason: str, route: ModelRoute, *, may_pass: bool) -> ProviderError:
    message = (
        f"The reply of `{route.name}` ended with `{excerpt(str(reason), 60)}`, so it is not a whole one."
    )
    return ProviderError(
        "REPLY_INCOMPLETE", message, "temporary" if may_pass else "doubtful", maybe_charged=True
    )


def not_a_completion(text: str, route: ModelRoute) -> ProviderError:
    """Anything but a web page may be a damaged reply, for which the provider has charged."""
    is_a_page = text.lstrip().startswith("<")
    what = "an HTML page" if is_a_page else f"`{excerpt(redact(text), 80)}`"
    message = f"The endpoint of `{route.name}` answered with {what}, not a completion. Check its base URL."
    return ProviderError("BAD_RESPONSE", message, "doubtful", maybe_charged=not is_a_page)


def interrupted(what: str, route: ModelRoute, *, sent: bool) -> ProviderError:
    message = f"The call to `{route.name}` {redact(what)}."
    return ProviderError("CONNECTION_LOST" if sent else "PROVIDER_UNREACHABLE", message, "temporary", sent)


def _is_spent_quota(status: int, said: str) -> bool:
    if status == 402 or _NO_CREDIT.search(said) or _SPENDING_LIMIT.search(said):
        return True
    return status == 429 and _PERIOD_SPENT.search(said) is not None
