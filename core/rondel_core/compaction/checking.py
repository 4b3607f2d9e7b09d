"""Checking that a model's reply is a real summary, and not a refusal or a stub.

This matters because the model sees only the summary from then on, in place of the older messages.

A refusal is known by its opening words in the most used languages. In any other language it is known by its
length, since one or two sentences cannot stand for messages that say many different things.
"""

from __future__ import annotations

import re

_LEAST_BYTES, _MOST_BYTES = 6, 200
_WORDS_FOR_A_BYTE = 4
_LONGEST_REFUSAL = 1000
_WORD = re.compile(r"\b[^\W\d_]{3,}\b")
_APOLOGY = (
    r"(?:i'm |i am )?(?:so |very |really )?sorry|i apologi[sz]e|(?:my )?apologies|as an ai|"
    r"lo siento|lo lamento|(?:je suis )?désolée?|(?:es )?tut mir leid|entschuldigung|mi dispiace|"
    r"desculpe|sinto muito|het spijt me|przepraszam|przykro mi|üzgünüm|maaf|xin lỗi|извините|простите|вибачте"
)
_INABILITY = (
    r"i(?: can't| cannot| can not| won't| will not| must decline to|(?:'m| am) (?:unable|not able) to)"
    r"(?: be able to)? (?:help|assist|comply|fulfil+|summari[sz]e|(?:provide|write) (?:a|this|that|the) summary)|"
    r"no puedo (?:ayudar|resumir|cumplir)|je ne peux pas (?:vous |t')?(?:aider|résumer)|non posso aiutar|"
    r"(?:ich kann|kann ich) [\w ]{0,30}nicht (?:helfen|weiterhelfen)|não posso ajudar|не могу помочь|"
    r"我(?:无法|不能|無法)(?:帮|幫|协助|協助|总结)|お手伝いできません|도와드릴 수 없"
)
_REFUSAL = re.compile(
    rf"\W*(?:(?:{_APOLOGY})\b|(?:很|非常)?抱歉|对不起|對不起|申し訳|죄송|[^.\n\"]{{0,40}}?(?:{_INABILITY}))",
    re.IGNORECASE,
)


def is_refusal(reply: str) -> bool:
    """Whether the reply is a refusal to summarise.

    Only the start of a short reply is checked, since a real summary may mention a refusal in the messages.
    """
    return len(reply) <= _LONGEST_REFUSAL and _REFUSAL.match(reply.replace("’", "'")) is not None


def least_summary_bytes(material: str, earlier: str, limit: int) -> int:
    """The fewest bytes that a reply needs to count as a summary of the messages and the earlier summary.

    The minimum grows with the number of different words, so 2,000 log lines that differ only in their numbers
    may become one sentence. It is capped at 200 bytes, which about 6,000 tokens of prose reach. The cap is
    lower for a context of under 4,000 tokens.
    """
    needed = _different_words(material) // _WORDS_FOR_A_BYTE + _different_words(earlier) // 2
    return max(_LEAST_BYTES, min(needed, _MOST_BYTES, limit // 20))


def _different_words(text: str) -> int:
    return len(set(_WORD.findall(text.lower())))
