"""Noticing that a server cut a prompt to fit its context, and answered as if it had read all of it.

The only sign is the server's count of input tokens, which is of what it kept. That count is held against the
fewest tokens that the text can make. Files, tools and tool calls are left out, so they cause no false alarm.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rondel_activities.paid_calls.prompt_size import last_reply_at
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import asks_for_cutting
from rondel_activities.protocols.request import ModelRequest
from rondel_core.messages.conversation import Message

_HAN, _KANA, _PUNCTUATION = "\u4e00-\u9fff", "\u3040-\u30ff", r"!-/:-@\[-`{-~"
# A tokenizer splits text into about these parts before it looks any up, so each part makes a token or more.
# A long run of spaces, dashes or one letter is one part at most.
_PART = re.compile(
    rf"[{_HAN}]{{1,2}}|[{_KANA}]{{1,3}}|\d{{1,3}}|[^\s\d{_HAN}{_KANA}{_PUNCTUATION}]+|"
    rf"[{_PUNCTUATION}]{{2,}}|[{_PUNCTUATION}](?=\s)"
)
_MARGIN = 0.8
_CHARACTERS_A_TOKEN = 5
_SMALLEST_CONTEXT = 500
_SHORTEST_CUT_PROMPT = 1000
_AROUND_NEW_MESSAGES = 64


@dataclass(frozen=True)
class CutPrompt:
    message: str
    context: int | None
    """A number of tokens that the server is known to hold."""


def cut_prompt(request: ModelRequest, completion: Completion) -> CutPrompt | None:
    usage = completion.usage
    if usage is None or not usage.input_tokens or asks_for_cutting(request):
        return None
    counted = usage.input_tokens
    if completion.is_from_ollama:
        is_cut = _ollama_cut(request, counted, completion.counted_before)
    else:
        # Some servers report cached tokens beside the count and not within it. `Usage` then caps them at the
        # count, so the true number may be any larger one.
        cached = usage.cached_tokens
        is_cut = cached < counted and _other_server_cut(request, counted + cached)
    if not is_cut:
        return None
    held = max(counted, completion.counted_before or 0)
    message = (
        f"The server of `{request.route.name}` cut the prompt to fit its context, and answered without the rest: "
        f"it counted only {counted:,} input tokens for {_characters(request.messages):,} characters. "
        "Send less, or give the model a larger context (on Ollama, set OLLAMA_CONTEXT_LENGTH)."
    )
    return CutPrompt(message, held if held >= _SMALLEST_CONTEXT else None)


def tokens_sent(request: ModelRequest, counted: int) -> int:
    """Estimate the request's input tokens: the provider's count, raised if the text clearly has more.

    A count that is too low would delay a summary.
    """
    most_needed = _characters(request.messages) // _CHARACTERS_A_TOKEN
    return counted if counted >= most_needed else max(counted, min(most_needed, _parts(request.messages)))


def _ollama_cut(request: ModelRequest, counted: int, counted_before: int | None) -> bool:
    """Whether Ollama has cut the prompt.

    Ollama's count includes cached tokens. It drops the oldest messages, and then halves a message that is
    still too long.

    After it has dropped messages, the count stays close to the context's size. So the first sign is a count
    that has not grown with the conversation.
    """
    messages, new = request.messages, _since_last_request(request.messages)
    parts = _parts(messages)
    if parts >= _SHORTEST_CUT_PROMPT and counted < _MARGIN * parts:
        return True
    if counted_before is None or counted_before < _SHORTEST_CUT_PROMPT:
        return False
    # Some chat templates show the tools only after a user's message, or reasoning only until the next one.
    asked, asks = messages[-len(new) - 1].role, messages[-1].role
    unshown = len(str(request.tools)) if (asked, asks) == ("user", "tool") else 0
    if asks == "user":
        unshown += sum(message.opaque["tokens"] for message in messages if message.opaque)
    return counted < counted_before - unshown + _MARGIN * _parts(new)


def _other_server_cut(request: ModelRequest, counted: int) -> bool:
    """Whether a server other than Ollama has cut the prompt.

    A server may leave cached tokens out of its count without saying so. A low count is therefore accepted if
    it fits the messages that are new since the previous request.
    """
    messages, new = request.messages, _since_last_request(request.messages)
    least = tokens_sent(request, counted)
    if least < _SHORTEST_CUT_PROMPT or not _SMALLEST_CONTEXT <= counted < _MARGIN * least:
        return False
    if len(new) == len(messages):
        return True
    new_bytes = sum(len(f"{each.text}{each.tool_calls or ''}".encode(errors="replace")) for each in new)
    return not _MARGIN * _parts(new[1:]) <= counted <= new_bytes // 2 + _AROUND_NEW_MESSAGES


def _since_last_request(messages: Sequence[Message]) -> Sequence[Message]:
    """The last reply and what follows it, or all of a conversation that has no reply yet."""
    return messages[last_reply_at(messages) :]


def _parts(messages: Sequence[Message]) -> int:
    return sum(_PART.subn("", message.text)[1] for message in messages)


def _characters(messages: Sequence[Message]) -> int:
    return sum(len(piece.text) for message in messages for piece in message.pieces)
