"""Reading a plan's tasks, and ticking one."""

import codecs
import json

import pytest

from rondel import InputError
from rondel_formats.plans import read_plan, ticked

PLANS = {
    "bullets": ("- [ ] a\n* [ ] b\n+ [ ] c\n\n1. [ ] d\n2) [ ] e\n", "a b c d e"),
    "done": ("- [x] a\n- [X] b\n- [ ] c\n- [] d\n", "c d"),
    "nested": ("- [ ] a\n  - [ ] part\n  - [x] other\n- [x] b\n  - [ ] c\n- Group\n\t- [ ] d\n", "a c d"),
    "code": ("```\n- [ ] no\n```\n\n~~~md\n- [ ] no\n~~~\n\n- [ ] a\n\nText\n\n    - [ ] no\n", "a"),
    "comments": ("<!--\n- [ ] no\n-->\n- [ ] a\n\nText <!-- for later\n- [ ] no\n-->\n\n- [ ] b\n", "a b"),
    "links": ("- [x](https://example.com)\n- [ ] a\n", "a"),
    "twins": ("- [ ] a\n- [ ] a\n- [ ] é\n", "a a é"),
    "quoted": ("> - [ ] a\n", "a"),
    "sections": (
        "# Plan\n\n## Task 1: a\n- [ ] x\n- [ ] y\n\n## Task 2 - b\n- [x] z\n\n### Notes\n\n## Task 3. c\nText\n",
        "a c",
    ),
}
SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def open_tasks(data, name="PLAN.md"):
    return [task for task in read_plan(name, data).tasks if task.is_open]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("plan", PLANS)
def test_each_task_is_found_and_ticked_alone(plan, saved):
    text, titles = PLANS[plan]
    tasks = open_tasks(data := SAVED[saved](text))
    assert [task.title for task in tasks] == titles.split()
    codec = "utf-16" if saved == "utf-16" else "utf-8"
    for done, task in reversed(list(enumerate(tasks))):
        before, data = data, ticked("PLAN.md", data, task.as_item())
        assert [each.as_item() for each in open_tasks(data)] == [each.as_item() for each in tasks[:done]]
        plain = (
            each.decode(codec).replace("[x] Task", "Task").replace("[x]", "[ ]").replace("[]", "[ ]")
            for each in (before, data)
        )
        assert len(set(plain)) == 1


def test_a_task_has_its_nested_lines():
    (task,) = open_tasks(b"- [ ] Add a flag\n  that is off by default\n  - [ ] Document it\n")
    assert task.text == "Add a flag\n  that is off by default\n  - [ ] Document it"


def test_stories_go_by_priority_and_only_one_word_changes():
    stories = [
        {"id": name, "title": name, "priority": rank, "passes": False} for name, rank in (("b", 2), ("a", 1))
    ]
    data = json.dumps({"note": '"passes": false', "passes": False, "userStories": stories}, indent=3).encode()
    first, second = open_tasks(data, "prd.json")
    assert (first.id, second.id) == ("a", "b")
    assert ticked("prd.json", data, first.as_item()) == b"true".join(data.rsplit(b"false", 1))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("PLAN.md", b"- one\n- two\n", "has no task"),
        ("prd.json", b"{", "not JSON"),
        ("prd.json", b"[]", "userStories"),
    ],
)
def test_what_is_no_plan_is_refused(name, data, words):
    with pytest.raises(InputError, match=words):
        read_plan(name, data)
