"""Deciding whether a reply gives a stop word, as opposed to mentioning it.

A marker counts when it opens or closes the reply and stands alone: as a line, a sentence, a tag, a label or a
label's value, with nothing that takes it back. A doubtful marker does not count: going on costs only one more
turn, while stopping too early would give a wrong result.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Literal

from rondel_core.replies.parsing import parse_json, split_reasoning

Doubt = Literal["quoted", "middle", "sentence", "negated", "partial", "contradicted"]
DOUBTS: dict[str, str] = {
    "quoted": "it is inside a quote or code",
    "middle": "it neither opens nor closes the reply",
    "sentence": "it is part of a sentence, or a question",
    "negated": "it is denied, or only promised",
    "partial": "it is said of only a part of the work",
    "contradicted": "what follows it says otherwise",
}

_MARK = "\ue000"
_EDGE = 400  # Only the two ends of a reply matter.
_LONGEST_LABEL = 4
_FULL_WIDTH = str.maketrans({"：": ": ", "？": "? ", "！": "! ", "。": ". ", "，": ", ", "；": "; "})

_FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1|\Z)", re.MULTILINE | re.DOTALL)
_WHOLE_JSON = re.compile(r"\s*(?:```(?:json)?\s*)?(\{.*\})\s*(?:```\s*)?", re.DOTALL)
_QUOTED_LINE = re.compile(r"^[ \t]*>.*$", re.MULTILINE)
_TAGGED = re.compile(rf"<([A-Za-z][\w-]*)>\s*{_MARK}\s*</\1>|<{_MARK}\s*/?>")
_UNTICKED = re.compile(r"\[ ?\]|[☐⬜□]")
# Decoration that is stripped from a line: emphasis, headings, brackets and emoji. Quotes, backticks, `~~` and
# crosses are kept, because they change the meaning.
_DECORATION = re.compile(r"[^\w\s.,:;!?'\"`~=/%…“”‘’«»„—–❌✗✘🚫\ue000-]|_")
_SENTENCE_END = re.compile(r"(?<!\.)[.!?](?!\.)\s+")
_NEGATION = re.compile(
    r"\b(?:not|no|never|cannot|neither|nor|without|unable|hardly|almost|nearly|withh[oe]ld\w*)\b|n['’]t\b|[不未没]",
    re.IGNORECASE,
)
_PROMISE = re.compile(
    r"\b(?:if|when|once|until|unless|then|will|would|say|write|reply|respond|holding)\b", re.I
)
_DENIAL = re.compile(
    r"\s*(?:(?:no|nope|false|0|never|not|pending)\s*(?:$|[.,;!—–-])|not yet\b|[❌✗✘🚫否]|未|还没)",
    re.IGNORECASE,
)
_AS_LABEL = re.compile(rf"[-\s]*{_MARK}\s*(?::|\s-\s|[—–])(.*)")
_ALONE = re.compile(rf"(?:(.*?)(?::|\s-\s|[—–]))?[-\s]*{_MARK}\s*[.!]*\s*")
_LABELLED = re.compile(r"[-\s\d.]*([^:.!?]{1,40}):\s+\S")
_OF_THE_WHOLE = re.compile(
    r"verdict|status|result|overall|conclusion|decision|answer|review|outcome|assessment|state|final|结论|状态|结果",
    re.IGNORECASE,
)
_SHARE = re.compile(r"\b(\d{1,9}) ?(?:of|out of|/) ?(\d{1,9})\b(?!/)|\b\d{1,2}(?:\.\d+)? ?%")
_SHORTFALL = re.compile(
    r"\b(?:remain(?:s|ing)?|pending|todo|outstanding|unfinished|incomplete|partial(?:ly)?|blocked|rejected|"
    r"in progress|except|fail(?:s|ed|ing)?|needs? (?:more )?(?:work|revision|changes))\b|[❌✗✘🚫]",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(r"\W*(?:however|but|actually|wait|although|except|on second thought)\b", re.I)
_NUMBERED = re.compile(r"\d{1,3}[.)]? ")
_NONE_OF_IT = re.compile(r"\b(?:no|none|nothing|zero|0|fixed|resolved)\b", re.IGNORECASE)
_BAD_VERDICT = re.compile(
    r":\s*(?:no|not|more|continue|revise|retry|false)\b(?! (?:changes|issues|further))|未|不", re.I
)


def has_marker(reply: str, marker: str) -> bool:
    return _verdict(reply, marker) is True


def doubt_about(reply: str, marker: str) -> Doubt | None:
    """The reason why a marker in the reply does not count. None if the marker counts, or is absent."""
    verdict = _verdict(reply, marker)
    return None if isinstance(verdict, bool) else verdict


def is_bare_marker(reply: str, marker: str) -> bool:
    """Whether the reply holds the marker and nothing that could be a draft."""
    if not has_marker(reply, marker):
        return False
    if (fields := _json_fields(answer := split_reasoning(reply)[0])) is not None:
        return len(fields) == 1
    lines = _lines(_marked(answer, marker))
    return (
        len(lines) == 1
        and len(lines[0]) <= _EDGE
        and not _SENTENCE_END.search(lines[0])
        and _ALONE.fullmatch(lines[0]) is not None
    )


def _verdict(reply: str, marker: str) -> bool | Doubt:
    answer = split_reasoning(reply)[0]
    if marker not in answer or _MARK not in (marked := _marked(answer, marker)):
        return False
    if (fields := _json_fields(answer)) is not None and not marker.startswith(("{", '"')):
        verdicts = [value for key, value in fields.items() if len(fields) == 1 or _OF_THE_WHOLE.search(key)]
        return True if verdicts and all(value == marker for value in verdicts) else "partial"
    lines = _lines(marked)
    if not any(_MARK in line for line in lines):
        return "quoted"
    opening = _SENTENCE_END.split(lines[0][:_EDGE])[0]
    closing = _SENTENCE_END.split(lines[-1][-_EDGE:])[-1]
    doubts: list[Doubt | None] = []
    if _MARK in closing:
        if _NEGATION.search(closing.partition(_MARK)[0]):
            return "negated"
        withheld = len(lines) > 1 and closing == lines[-1] and _runs_on(lines[-2][-_EDGE:])
        if len(lines) > 1 and all(_NUMBERED.match(line) for line in lines[-2:]) and ":" not in lines[-1]:
            return "partial"
        doubts.append("negated" if withheld else _doubt_in(closing, closing, lines[:-1]))
    if _MARK in opening:
        after = [*_SENTENCE_END.split(lines[0][:_EDGE])[1:], *lines[1:2]][:1]
        fails_at_end = len(lines) > 1 and _is_failing_verdict(lines[-1][-_EDGE:])
        taken_back = _MARK not in closing and (fails_at_end or any(map(_SECOND_THOUGHT.match, after)))
        doubts.append("contradicted" if taken_back else _doubt_in(opening, lines[0][:_EDGE], lines[1:]))
    if not doubts:
        return "middle"
    return (None not in doubts and doubts[0]) or True


def _json_fields(answer: str) -> dict[str, object] | None:
    if found := _WHOLE_JSON.fullmatch(answer):
        with suppress(ValueError):
            return dict(parse_json(found[1]))
    return None


def _marked(answer: str, marker: str) -> str:
    """The answer with `_MARK` in place of each occurrence of the marker as a whole word.

    Chinese and Japanese are written without spaces, so their characters may touch the marker. Any other
    adjacent letter or digit makes the marker part of a longer word.
    """
    letter = r"[^\W_\u3040-\u30ff\u4e00-\u9fff]"
    return re.sub(
        rf"(?<!{letter})(?<!{letter}_){re.escape(marker)}(?!{letter})(?!_{letter})",
        _MARK,
        answer.replace(_MARK, " "),
    )


def _lines(marked: str) -> list[str]:
    text = _QUOTED_LINE.sub("quote.", _FENCED.sub("code.", marked))
    text = _UNTICKED.sub("not ", _TAGGED.sub(_MARK, text)).translate(_FULL_WIDTH)
    stripped = (_DECORATION.sub("", line).strip() for line in text.splitlines())
    return [line for line in stripped if line.strip("-= ")]


def _doubt_in(sentence: str, line: str, other_lines: list[str]) -> Doubt | None:
    if labelled := _AS_LABEL.fullmatch(sentence):
        return "negated" if _DENIAL.match(labelled[1]) else "partial" if _falls_short(line) else None
    if not (alone := _ALONE.fullmatch(sentence)) or line.startswith(f"{sentence}?"):
        return "sentence"
    label = alone[1] or ""
    if _NEGATION.search(label) or _PROMISE.search(label):
        return "negated"
    if len(label.split()) > _LONGEST_LABEL:
        return "sentence"
    is_entry_of_list = label and not _OF_THE_WHOLE.search(label) and any(map(_is_open_entry, other_lines))
    return "partial" if is_entry_of_list or _falls_short(_SHARE.sub("", line)) else None


def _falls_short(text: str) -> bool:
    if any(found[1] is None or int(found[1]) < int(found[2]) for found in _SHARE.finditer(text)):
        return True
    return any(_SHORTFALL.search(part) and not _NONE_OF_IT.search(part) for part in re.split(r"[.,;!]", text))


def _is_open_entry(line: str) -> bool:
    return _MARK not in line and _LABELLED.match(line) is not None and _is_failing_verdict(line[:_EDGE])


def _is_failing_verdict(line: str) -> bool:
    is_labelled = _LABELLED.match(line) is not None
    return (is_labelled and _BAD_VERDICT.search(line) is not None) or _falls_short(_SHARE.sub("", line))


def _runs_on(line: str) -> bool:
    """Whether the line before a lone marker leads into it with a denial or a promise ("I cannot say:")."""
    sentence = _SENTENCE_END.split(line)[-1]
    lead_in = sentence if sentence.endswith(":") else sentence.rpartition(" ")[2]
    if lead_in.endswith((".", "!", "?")):
        return False
    return bool(_NEGATION.search(lead_in) or _PROMISE.search(lead_in))
