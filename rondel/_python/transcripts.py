"""The variable `discussion_transcript`, as Python code sees it."""

from __future__ import annotations

from typing import Any

TRANSCRIPT = "discussion_transcript"
AS_LINES = rf"({TRANSCRIPT} ?? []).map(turn => turn.name + ': ' + toText(turn.text)).join('\n')"
"""An expression that gives the transcript as the same text as `str(Transcript)` does."""


class Transcript(list[dict[str, Any]]):
    """A discussion's turns: a list of dicts with `party`, `name` and `text`, which also acts like a string.

    In PraisonAI the transcript is a string, with a line `name: text` for each turn. So string operations on
    this list work on those lines.
    """

    def __str__(self) -> str:
        return "\n".join(f"{turn.get('name', turn['party'])}: {turn['text']}" for turn in self)

    def __contains__(self, wanted: object) -> bool:
        return wanted in str(self) if isinstance(wanted, str) else super().__contains__(wanted)

    def __radd__(self, before: Any) -> Any:
        return before + (str(self) if isinstance(before, str) else list(self))

    def count(self, wanted: Any) -> int:
        return str(self).count(wanted) if isinstance(wanted, str) else super().count(wanted)

    def __getattr__(self, name: str) -> Any:
        """Look up string methods, such as `lower` and `splitlines`, on the transcript's text."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(str(self), name)


def with_transcript(variables: dict[str, Any]) -> dict[str, Any]:
    turns = variables.get(TRANSCRIPT)
    if isinstance(turns, list) and all(
        isinstance(each, dict) and {"party", "text"} <= set(each) for each in turns
    ):
        return variables | {TRANSCRIPT: Transcript(turns)}
    return variables
