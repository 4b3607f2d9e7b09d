"""One flow of each kind, and a model whose answer depends on the request alone.

Every request holds the run's input, which is its id, and no two of a run's requests are the same.
"""

import hashlib
import json
import re

import rondel
from git_repositories import working
from rondel.testing import Reply
from support import flow

RUN_ID = re.compile(r"case-[a-z_0-9]+")


@rondel.function
def look_up(case: str, number: int) -> str:
    """What is on a page."""
    with open(f"{case}.calls", "a") as calls:  # noqa: PTH123
        print(number, file=calls)
    return f"page {number}"


def _draft(about=""):
    return {
        "id": "draft",
        "prompt": "{{ input }} draft #{{ iteration }} of " + about + " after {{ previous.draft }}",
    }


def _refine(about="", cap=4):
    review = {"id": "review", "prompt": "{{ input }} score {{ draft }}", "schema": {"score": "integer"}}
    loop = {"max_iterations": cap, "until": "review.score >= 9", "score": "review.score", "keep": "draft"}
    return {"id": "refine", "repeat": loop | {"steps": [_draft(about), review]}}


def _ask(name, **more):
    return {"id": name, "prompt": "{{ input }} " + name + " after {{ previous_result }}", **more}


_ITEM = {"id": "one", "prompt": "{{ input }} item {{ item }}"}
_PARTIES = [{"name": "ann", "instructions": "Propose."}, {"name": "bob", "instructions": "Object."}]
KINDS = {
    "repeat": flow(_refine(), budget={"usd": 5}),
    "judge": flow(
        {"id": "refine", "repeat": {"until": {"judge": {"criteria": ["Final."]}}, "steps": [_draft()]}}
    ),
    "talk": flow({"id": "debate", "talk": {"parties": _PARTIES, "max_rounds": 3}}),
    "for_each": flow(
        {"id": "rows", "for_each": {"over": list(range(6)), "concurrency": 3, "steps": [_ITEM]}}
    ),
    "nested": flow(
        {"id": "rows", "for_each": {"over": [1, 2], "concurrency": 2, "steps": [_refine("{{ item }}", 2)]}}
    ),
    "parallel": flow(
        _ask("first"), {"id": "both", "parallel": [_ask("left"), _ask("right"), _ask("middle")]}, _ask("last")
    ),
    "tools": flow(_ask("research", tools=["look_up"]), _ask("check", tools=["look_up"])),
    "branches": flow(
        _ask("unreadable", schema={"score": "integer"}),
        {"id": "twice", "set": "unreadable.score * 2"},
        {"id": "choice", "if": "twice > 0", "then": [_ask("yes")], "else": [_ask("no")]},
        {"id": "page", "call": "look_up", "with": {"case": "{{ input }}", "number": 1}},
        {
            "id": "inner",
            "flow": flow({"prompt": "{{ case }} inner"}, inputs={"case": None}),
            "with": {"case": "{{ input }}"},
        },
        _ask("last"),
    ),
}

OPTIMIZE = flow(
    {
        "id": "faster",
        "optimize": {
            "repo": "{{ input }}",
            "propose": [
                {
                    "id": "note",
                    "shell": 'echo "$N" >> src/notes',
                    "env": {"N": "{{ iteration }}.{{ candidate }}"},
                },
                {
                    "id": "change",
                    "prompt": "{{ input }} lower {{ best.bench }} by {{ candidate }}",
                    "tools": ["edit_file"],
                },
            ],
            "measure": [{"id": "bench", "shell": "cat src/cost", "json": True}],
            "minimize": "bench",
            "candidates": 3,
            "max_iterations": 2,
        },
    }
)
"""Its repository is the folder that is named as the run. Neither of its edits can be made twice unnoticed."""
CASES = flow(
    {
        "id": "tuned",
        "optimize": {
            "start": "'knows 3'",
            "cases": list(range(10)),
            "held_out": list(range(10, 16)),
            "concurrency": 2,
            "propose": [
                {"prompt": "{{ input }} teach {{ [1, 99][iteration - 1] }}, as it fails {{ failures }}"}
            ],
            "measure": [{"id": "reply", "prompt": "{{ input }} {{ draft }} asked {{ case }}", "json": True}],
            "maximize": "reply",
            "max_iterations": 2,
        },
    }
)
"""Its first try is dropped and its second kept. A new best is measured afresh, so some requests are made twice."""
IN_BATCHES = {
    name: flow(
        {
            "for_each": {
                "over": [1, 2, 3, 4],
                "steps": [{"prompt": f"{{{{ input }}}} {name} {step} {{{{ item }}}}"} for step in "ab"],
            }
        }
    )
    | {"name": name}
    for name in ("batched", "hurried", "unanswered")
}
"""A `hurried` one's batch ends only when it is cancelled. The creation of an `unanswered` one's gets no reply."""
TASKS = ("one", "two", "hard", "idle", "five", "six")
PLAN = working(
    {"prompt": "{{ input }} task {{ item.text }} #{{ iteration }}", "tools": ["run_command"]},
    path="{{ input }}",
)
"""Of its `TASKS`, one never passes and one changes nothing. Each of the others appends a line to a file."""
WIDE = {"for_each", "nested", "parallel", "optimize", "cases", "campaign"}
"""These have several calls in flight at once."""


def run_of(request):
    return RUN_ID.search(json.dumps(request.messages))[0]


def answer(request):
    digest = hashlib.sha256(RUN_ID.sub("", json.dumps(request.messages)).encode()).hexdigest()[:8]
    number = int((re.findall(r"#(\d)", request.prompt) or [1])[0])
    rounds = sum(message["role"] == "tool" for message in request.messages)
    if lowering := re.search(r" lower (\d+) by (\d)", request.messages[0]["content"] or ""):
        edit = {"path": "src/cost", "old": lowering[1], "new": str(int(lowering[1]) - int(lowering[2]))}
        return f"reply {digest}" if rounds else Reply(tool_calls=[("edit_file", edit)])
    if taught := re.search(r" teach (\d+)", request.prompt):
        return f"knows {taught[1]}"
    if asked := re.search(r" knows (\d+) asked (\d+)", request.prompt):
        return json.dumps(int(asked[2]) < int(asked[1]))
    if task := re.search(r" task (\w+)", request.messages[0]["content"] or ""):
        return _doing_a_task(task[1], rounds)
    if request.body.get("tools") and rounds < 2:
        return Reply("Let me look.", tool_calls=[("look_up", {"case": run_of(request), "number": rounds})])
    if '"answered"' in request.system:
        return {"answered": "reply #3" in request.prompt, "reasoning": digest}
    if '"score"' in request.system and " unreadable " not in request.prompt:
        return {"score": number * 3}
    return f"reply #{number} {digest}"


def _doing_a_task(task, rounds):
    if rounds or task == "idle":
        return f"Did {task}."
    line = "BROKEN" if task == "hard" else task
    return Reply(tool_calls=[("run_command", {"command": f"echo {line} >> src/log"})])
