"""Plans: the open tasks of a Markdown file or a `prd.json`, and ticking one of them."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rondel_core.errors import InputError
from rondel_formats.decoding import decode

_BOX = re.compile(r"\[([ xX]?)\](?![(\[:])\s*")
_TASK_HEADING = re.compile(
    r"(?:\[(?P<box>[ xX])\]\s*)?[*_]*(?:Task|Iteration)\s+#?(?P<id>\d+(?:\.\d+)*[a-z]?|[a-z]\d*)\b[*_]*[\s:.)–—-]*(?P<title>.*)",
    re.I,
)
_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
_NOT_PASSING = re.compile(r'("passes"\s*:\s*)false')
_LINE_ENDS = re.compile(r"(?<=\n)|(?<=\r)(?!\n)")


@dataclass(frozen=True)
class Task:
    id: str
    title: str
    text: str
    is_open: bool
    boxes: list[int] = field(default_factory=list)
    """The lines of its open boxes, from 0. For a user story: its position in the list."""
    heading: int | None = None
    """The line of its heading, if the heading is what gets ticked."""

    def as_item(self) -> dict[str, str]:
        return {"id": self.id, "title": self.title, "text": self.text}


@dataclass(frozen=True)
class PlanFile:
    tasks: list[Task]
    boxes_outside: int = 0
    """In a plan of sections: the open boxes that are in none, and so are no tasks."""

    def warning(self, name: str) -> str | None:
        if self.boxes_outside:
            return f"{name} has open boxes under no `Task` heading ({self.boxes_outside}). They are not worked on."
        if not any(each.is_open for each in self.tasks):
            return f"{name} has no open task, so there is nothing to do. A line with no `[ ]` is no task."
        return None


def read_plan(name: str, data: bytes) -> PlanFile:
    text = decode(data, f"The plan {name}")
    plan = _of_stories(name, text) if name.lower().endswith(".json") else _of_markdown(text)
    if not plan.tasks:
        raise InputError(
            f"The plan {name} has no task. Write each as `- [ ] What to do`, or under a heading such as `## Task 1: Title`.",
            code="BAD_PLAN",
        )
    return plan


def ticked(name: str, data: bytes, item: dict[str, str]) -> bytes:
    """The plan with the task that `item` came from ticked. No other byte changes."""
    fitting = (each for each in read_plan(name, data).tasks if each.is_open and each.as_item() == item)
    if (task := next(fitting, None)) is None:
        raise InputError(
            f"The plan {name} has changed, and has no open task `{item['title']}`. Start a new run.",
            code="BAD_PLAN",
        )
    # Latin-1 gives each byte a character of its own. Only UTF-16 writes ASCII differently.
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "latin-1")
    text = data.decode(encoding)
    if name.lower().endswith(".json"):
        edits = (
            f"{text[: each.start()]}{each[1]}true{text[each.end() :]}".encode(encoding)
            for each in _NOT_PASSING.finditer(text)
        )
        return next(
            edit
            for edit in edits
            if any(each.boxes == task.boxes and not each.is_open for each in read_plan(name, edit).tasks)
        )
    lines = _LINE_ENDS.split(text)
    for number in task.boxes:
        lines[number] = re.sub(r"\[ ?\]", "[x]", lines[number], count=1)
    if task.heading is not None:
        lines[task.heading] = re.sub(
            r"(?i)(\[ \] *)?(?=[*_]*(?:Task|Iteration))", "[x] ", lines[task.heading], count=1
        )
    return "".join(lines).encode(encoding)


@dataclass(frozen=True)
class _Box:
    lines: range
    """Of its list item, with all that is nested in it."""
    line: int
    is_open: bool
    title: str


def _of_markdown(text: str) -> PlanFile:
    from markdown_it import MarkdownIt

    # A comment may begin in mid-line and run on over boxes, which Markdown itself would not hide.
    tokens, lines = MarkdownIt().parse(text), text.split("\n")
    code = {
        line
        for each in tokens
        if each.type in ("fence", "code_block") and each.map
        for line in range(*each.map)
    }
    prose = "\n".join(
        "" if number in code else re.sub("`[^`]*`", "", line) for number, line in enumerate(lines)
    )
    spans = (
        (prose.count("\n", 0, each.start()), prose.count("\n", 0, each.end()))
        for each in _COMMENT.finditer(prose)
    )
    hidden = {line for first, last in spans for line in range(first + 1, last + 1)}
    boxes = [
        _Box(
            range(*item.map),
            inline.map[0],
            not found[1].strip(),
            " ".join(inline.content[found.end() :].split("\n")[0].split()),
        )
        for item, inline in zip(tokens, tokens[2:], strict=False)
        if item.type == "list_item_open" and item.map and inline.map and inline.type == "inline"
        if (found := _BOX.match(inline.content)) and inline.map[0] not in hidden
    ]
    headings = [
        (opening.map[0], int(opening.tag[1]), _TASK_HEADING.match(inline.content))
        for opening, inline in pairwise(tokens)
        if opening.type == "heading_open" and opening.map and opening.map[0] not in hidden
    ]
    if not (sections := list(_sections(headings, boxes, lines))):
        return PlanFile(list(_checklist(boxes, lines)))
    inside = {line for task in sections for line in task.boxes}
    return PlanFile(sections, sum(box.is_open and box.line not in inside for box in boxes))


def _checklist(boxes: list[_Box], lines: list[str]) -> Iterator[Task]:
    """Each box is a task, except that the boxes inside an open one are its parts."""
    around = range(0)
    for number, box in enumerate(boxes, 1):
        if box.line not in around and box.title:
            around = box.lines if box.is_open else range(0)
            parts = [each.line for each in boxes if each.is_open and each.line in around]
            written = "\n".join(lines[box.line : box.lines.stop])
            text = written[found.end() :] if (found := _BOX.search(written)) else written
            yield Task(str(number), box.title, text.strip(), box.is_open, parts)


def _sections(
    headings: list[tuple[int, int, re.Match[str] | None]], boxes: list[_Box], lines: list[str]
) -> Iterator[Task]:
    end = 0
    for position, (line, level, found) in enumerate(headings):
        if not found or line < end:
            continue
        end = next((start for start, other, _ in headings[position + 1 :] if other <= level), len(lines))
        own = [box for box in boxes if line < box.line < end]
        opened = [box.line for box in own if box.is_open]
        is_marked_done = (found["box"] or "").lower() == "x" or "✅" in found["title"]
        is_open = not is_marked_done and bool(opened or not own or found["box"])
        title = found["title"].strip(" *_") or f"Task {found['id']}"
        text = "\n".join([title, *lines[line + 1 : end]]).strip()
        yield Task(found["id"], title, text, is_open, opened, line if found["box"] or not own else None)


def _of_stories(name: str, text: str) -> PlanFile:
    try:
        stories: Any = json.loads(text)["userStories"]
        in_order = sorted(enumerate(stories), key=lambda pair: float(pair[1].get("priority", "inf")))
    except json.JSONDecodeError as error:
        raise InputError(f"The plan {name} is not JSON: {error}.", code="BAD_PLAN") from None
    except (KeyError, TypeError, AttributeError, ValueError):
        message = f"The plan {name} needs `userStories`: a list of objects, with a number for any `priority`."
        raise InputError(message, code="BAD_PLAN") from None
    tasks = []
    for position, story in in_order:
        if not isinstance(story.get("passes"), bool) or not (
            title := str(story.get("title") or story.get("description") or "")
        ):
            raise InputError(
                f"Story {position + 1} of {name} needs a `title`, and `passes`: true or false.",
                code="BAD_PLAN",
            )
        criteria = story.get("acceptanceCriteria") or []
        listed = [f"- {each}" for each in (criteria if isinstance(criteria, list) else [criteria])]
        parts = (
            title,
            story.get("description"),
            *(["It is done when:", *listed] if listed else []),
            story.get("notes"),
        )
        text = "\n".join(dict.fromkeys(map(str, filter(None, parts))))
        tasks.append(Task(str(story.get("id", position + 1)), title, text, not story["passes"], [position]))
    return PlanFile(tasks)
