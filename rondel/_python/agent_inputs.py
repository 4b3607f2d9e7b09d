"""Sorting out what an agent is given: text, messages with roles, files, and answers to approvals."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rondel._python.responses import ApprovalRequest, ApprovalResponse, Message
from rondel_core.errors import InputError
from rondel_core.messages.conversation import Entry, entry_from


@dataclass(frozen=True)
class Inputs:
    entries: list[Entry]
    paths: list[Path]
    answers: list[ApprovalResponse]

    def earlier_and_request(self) -> tuple[list[Entry], str]:
        """Split the entries into the earlier conversation and the request.

        The request is the text of the user messages at the end, joined together.
        """
        earlier, texts = list(self.entries), list[str]()
        while earlier and earlier[-1].role == "user":
            texts.insert(0, earlier.pop().text)
        if not (request := "\n\n".join(texts)).strip():
            lack = "files, but no text about them" if self.paths else "no message of the user's at the end"
            raise InputError(f"The agent was given {lack if self.paths or earlier else 'no message'}.")
        return earlier, request


def inputs_of(given: Sequence[Any]) -> Inputs:
    inputs = Inputs([], [], [])
    for part in _parts(given):
        if isinstance(part, os.PathLike):
            inputs.paths.append(Path(part))
        elif isinstance(part, ApprovalResponse):
            inputs.answers.append(part)
        elif not isinstance(part, ApprovalRequest):
            inputs.entries.append(_entry(part))
    return inputs


def _parts(given: Sequence[Any]) -> Iterator[Any]:
    for part in given:
        if not isinstance(part, Message):
            yield part
            continue
        if part.text and part.role != "tool":  # A tool's answer cannot be sent without its call.
            yield {"role": part.role, "content": part.text}
        yield from (each for each in part.contents if not isinstance(each, str))


def _entry(part: Any) -> Entry:
    try:
        return entry_from(part) if isinstance(part, Mapping) and "role" in part else Entry("user", str(part))
    except ValueError as error:
        raise InputError(f"The agent cannot take this: {error}.") from None


def text_of(given: Any) -> str:
    """Join text, a `Message`, or a list of either into the text of one user message."""
    parts = given if isinstance(given, list | tuple) else [given]
    return "\n\n".join(part.text if isinstance(part, Message) else str(part) for part in parts)
