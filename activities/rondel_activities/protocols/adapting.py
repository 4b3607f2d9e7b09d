"""What to change when an endpoint refuses something that Rondel added. The user's `params` are never touched."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass, replace

from rondel_activities.protocols.fields import LIMIT_NAMES, Body
from rondel_activities.protocols.origins import without_opaque_parts
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.request import ModelRequest

_REFUSAL = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|unexpected|not allowed|not permitted|"
    r"unavailable|not available|deprecated|extra|only the default|invalid schema|input should be|must be one of|"
    r"cannot be combined|must be verified|grammar is too large",
    re.IGNORECASE,
)
# A quirk, the words by which an error names it, and the fields of a body that it is about.
_SETTINGS = (
    ("max_completion_tokens", "max_completion_tokens", ("max_completion_tokens",)),
    ("max_tokens", "max_tokens", ("max_tokens",)),
    ("temperature", "temperature", ("temperature",)),
    ("stream_options", "stream_options|include_usage", ("stream_options",)),
    (
        "json_schema",
        r"response_format|json_schema|json mode|response mime type|(?:text|output_config)\.format|output format|grammar",
        ("response_format", "text", "output_config"),
    ),
    ("cache", "prompt_cache|cache_control", ("prompt_cache_options", "messages")),
    ("include", r"encrypted.content|'include'", ("include",)),
    ("summary", "reasoning.summar", ("reasoning",)),
    ("reasoning", "reasoning|thinking|effort", ("reasoning_effort", "reasoning", "thinking")),
)
_STALE_REASONING = re.compile(
    r"signature|encrypted.content|reasoning_(?:content|details)|thinking.{0,2} block", re.I
)
_NUMBER = re.compile(r"(?<![\w.-])\d{3,7}(?![\w-])")
_CONTEXT = re.compile(r"context (?:length|size|window)\D{1,12}(\d{3,8})", re.IGNORECASE)
_NO_ROOM = re.compile(
    r"max_(?:\w+_)?tokens|(?:completion|output|new) tokens|the completion|too large|you requested", re.I
)
_LEAST_ROOM = 256
_MOST = "most:"


@dataclass(frozen=True)
class Refused:
    """A setting that the user must change."""

    setting: str


def own_limit(wanted: int | None, room: int | None, quirks: Set[str]) -> int | None:
    """The limit that Rondel `wanted` to put on a reply, lowered to what the endpoint has shown that it takes."""
    stated = (int(quirk.removeprefix(_MOST)) for quirk in quirks if quirk.startswith(_MOST))
    return wanted and min(wanted, room or wanted, *stated)


def adaptation(
    error: ProviderError, request: ModelRequest, body: Body, quirks: Set[str], limit: int | None
) -> str | ModelRequest | Refused | None:
    """Decide how to adapt a request that the endpoint has refused.

    Gives a quirk to remember, a changed request, or `Refused` if the user must change a setting. None if the
    error is about something else.
    """
    said = error.message
    if error.code not in ("REQUEST_REJECTED", "CONTEXT_OVERFLOW") or "Another protocol" in said:
        return None
    if limit and not request.max_tokens and (lower := _lower_limit(error, limit)):
        return lower if isinstance(lower, str) else replace(request, room=lower)
    if error.code == "CONTEXT_OVERFLOW":
        return None
    if _STALE_REASONING.search(said) and any(
        each.opaque and each.opaque["parts"] for each in request.messages
    ):
        return replace(request, messages=without_opaque_parts(request.messages))
    return _without_setting(said, request, body, quirks) if _REFUSAL.search(said) else None


def left_out(request: ModelRequest, quirks: Set[str]) -> list[str]:
    """A warning for each of the step's own settings that is not sent, because the endpoint refuses it."""
    return [
        f"The endpoint of `{request.route.name}` refuses `{name}`, so its requests are sent without that setting."
        for name in ("temperature", "reasoning")
        if name in quirks and getattr(request.options, name) is not None
    ]


def refused_addition(
    error: ProviderError, body: Body, as_written: Body, quirks: Set[str], limit: int | None
) -> str | None:
    """For a program's request: the quirk to remember, if the endpoint refused a field that Rondel added to it."""
    if error.code not in ("REQUEST_REJECTED", "CONTEXT_OVERFLOW"):
        return None
    has_own_limit = any(as_written.get(name) for name in LIMIT_NAMES)
    if limit and not has_own_limit and isinstance(lower := _lower_limit(error, limit), str):
        return lower
    if not (_REFUSAL.search(error.message) and (mention := _first_mention(error.message, body))):
        return None
    quirk, name = mention
    return quirk if name not in as_written and _is_worth_trying(quirk, quirks) else None


def _lower_limit(error: ProviderError, limit: int) -> str | int | None:
    """A quirk if the error states the endpoint's highest limit, or else a lower limit to try for this request."""
    said = error.message.partition(": ")[2]
    if not _NO_ROOM.search(said):
        return None
    if error.code == "REQUEST_REJECTED" and "too large for" not in said.lower():
        stated = [number for number in map(int, _NUMBER.findall(said)) if _LEAST_ROOM <= number < limit]
        return f"{_MOST}{max(stated)}" if stated else None
    if (context := _CONTEXT.search(said)) and _LEAST_ROOM <= int(context[1]) // 2 < limit:
        return f"{_MOST}{int(context[1]) // 2}"
    return limit // 2 if limit // 2 >= _LEAST_ROOM else None


def _first_mention(said: str, body: Body) -> tuple[str, str] | None:
    """The quirk and the body's field for the setting that the error names first."""
    mentions = [
        (found.start(), position, quirk, name)
        for position, (quirk, words, names) in enumerate(_SETTINGS)
        for name in names
        if name in body and (found := re.search(words, said.partition(" answered ")[2], re.IGNORECASE))
    ]
    return min(mentions)[2:] if mentions else None


def _without_setting(said: str, request: ModelRequest, body: Body, quirks: Set[str]) -> str | Refused | None:
    if (mention := _first_mention(said, body)) is None:
        return None
    quirk, name = mention
    if quirk == "json_schema" and request.tools and re.search("tool|function", said, re.IGNORECASE):
        quirk = "json_schema_with_tools"
    if quirk == "reasoning" and request.effort in ("none", "minimal") and "reasoning_none" not in quirks:
        quirk = "reasoning_none"
    return quirk if name not in request.options.params and _is_worth_trying(quirk, quirks) else Refused(name)


def _is_worth_trying(quirk: str, quirks: Set[str]) -> bool:
    """Whether to send the request again with this quirk.

    Not if the quirk is known already. Nor if the endpoint has refused both names of the reply's limit, since
    the limit must be sent under one of them.
    """
    return quirk not in quirks and (quirk not in LIMIT_NAMES or quirks.isdisjoint(LIMIT_NAMES))
