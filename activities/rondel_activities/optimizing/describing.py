"""What a try changed, in the few words that its record and the proposer get."""

from __future__ import annotations

from os.path import commonprefix

from rondel_core.redaction import redact_content
from rondel_core.text import encodable, excerpt, printable
from rondel_core.word_diff import word_diff

_SUMMARY_LENGTH = 400
CHANGES_LENGTH = 800
_CONTEXT = 20


def summary_of(text: str, before: str = "") -> str:
    """The start of a try's text. If it is too long to show whole, what it shares with the text `before` is skipped."""
    shared = len(commonprefix([text, before])) if len(text) > _SUMMARY_LENGTH else 0  # noqa: RUF071
    skipped = max(0, shared - _CONTEXT)
    return printable(excerpt(f"…{text[skipped:]}" if skipped else text, _SUMMARY_LENGTH))


def changes_in_text(before: str, text: str) -> str:
    """The words that differ, as `[-removed-]` and `{+added+}`, with a little of what is around them."""
    pieces, shown = word_diff(before, text), []
    for position, (kind, words) in enumerate(pieces):
        if kind != "same":
            marks = ("[-", "-]") if kind == "removed" else ("{+", "+}")
            shown.append(excerpt(words, CHANGES_LENGTH // 4).join(marks))
        elif len(words) > 2 * _CONTEXT:
            shown.append(
                f"{words[:_CONTEXT] if position else ''}…{words[-_CONTEXT:] if pieces[position + 1 :] else ''}"
            )
        else:
            shown.append(words)
    return printable(excerpt("".join(shown), CHANGES_LENGTH))


def changes_in_patch(patch: str) -> str:
    lines = redact_content(encodable(patch))[: 4 * CHANGES_LENGTH].splitlines()
    return "\n".join(line for line in lines if not line.startswith(("diff ", "index ", "--- ")))[
        :CHANGES_LENGTH
    ]
