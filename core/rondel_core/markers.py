"""Deciding whether a reply gives a stop word, as opposed to mentioning it.

A marker counts when it opens or closes the reply and stands alone: as a line, a sentence, a label or
a label's value, with no negation before it in that sentence. In doubt the loop goes on, which costs
a turn; a false pass would cost the result.
"""

from __future__ import annotations

import re

from rondel_core.replies import split_reasoning

_MARK = "\ue000"
_EDGE = 400  # Only the two ends of a reply matter.

_FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1|\Z)", re.MULTILINE | re.DOTALL)
_QUOTED_LINE = re.compile(r"^[ \t]*>.*$", re.MULTILINE)
# Emphasis, headings, brackets and emoji. Quotes, backticks, `~~` and crosses change the meaning.
_DECORATION = re.compile(r"[^\w\s.,:;!?'\"`~=/…“”‘’«»„—–❌✗✘🚫\ue000-]|_")
_SENTENCE_END = re.compile(r"(?<!\.)[.!?。](?!\.)\s+")
_NEGATION = re.compile(
    r"\b(?:not|no|never|cannot|neither|nor|without|unable|hardly|almost|nearly|withh[oe]ld\w*)\b|n['’]t\b",
    re.IGNORECASE,
)
_PROMISE = re.compile(
    r"\b(?:if|when|once|until|unless|then|will|would|say|write|reply|respond|holding)\b", re.IGNORECASE
)
_DENIAL = re.compile(
    r"\s*(?:(?:no|nope|false|0|never|not|pending)\s*(?:$|[.,;!—–-])|not yet\b|[❌✗✘🚫])", re.I
)
_AS_LABEL = re.compile(rf"[-\s]*{_MARK}\s*(?::|\s-\s|[—–])(.*)")
_ALONE = re.compile(rf"(?:(.*?)(?::|\s-\s|[—–]))?[-\s]*{_MARK}\s*[.!。]*\s*")
_LONGEST_LABEL = 4


def has_marker(reply: str, marker: str) -> bool:
    lines = _lines(reply, marker)
    if not lines:
        return False
    opening = _SENTENCE_END.split(lines[0][:_EDGE])[0]
    closing = _SENTENCE_END.split(lines[-1][-_EDGE:])[-1]
    if _MARK in closing and _NEGATION.search(closing.partition(_MARK)[0]):
        return False
    wrapped = len(lines) > 1 and closing == lines[-1] and _runs_on(lines[-2][-_EDGE:])
    return _stands_alone(opening) or (_stands_alone(closing) and not wrapped)


def is_bare_marker(reply: str, marker: str) -> bool:
    """Whether the reply holds the marker and nothing that could be a draft."""
    lines = _lines(reply, marker)
    return (
        len(lines) == 1
        and len(lines[0]) <= _EDGE
        and not _SENTENCE_END.search(lines[0])
        and _ALONE.fullmatch(lines[0]) is not None
        and _stands_alone(lines[0])
    )


def _lines(reply: str, marker: str) -> list[str]:
    text = split_reasoning(reply)[0].replace(_MARK, " ")
    if marker not in text:
        return []
    text = re.sub(rf"(?<![^\W_])(?<!\w_){re.escape(marker)}(?![^\W_])(?!_[^\W_])", _MARK, text)
    text = _QUOTED_LINE.sub("quote.", _FENCED.sub("code.", text))
    stripped = (_DECORATION.sub("", line).strip() for line in text.splitlines())
    return [line for line in stripped if line.strip("-= ")]


def _stands_alone(sentence: str) -> bool:
    if labelled := _AS_LABEL.fullmatch(sentence):
        return not _DENIAL.match(labelled[1])
    if not (alone := _ALONE.fullmatch(sentence)):
        return False
    label = alone[1] or ""
    return len(label.split()) <= _LONGEST_LABEL and not (_NEGATION.search(label) or _PROMISE.search(label))


def _runs_on(line: str) -> bool:
    """Whether the line before a lone marker is the start of a sentence that withholds it."""
    sentence = _SENTENCE_END.split(line)[-1]
    lead_in = sentence if sentence.endswith(":") else sentence.rpartition(" ")[2]
    if lead_in.endswith((".", "!", "?")):
        return False
    return bool(_NEGATION.search(lead_in) or _PROMISE.search(lead_in))
