"""The flow that `rondel work` runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rondel_core.home_paths import expand_home
from rondel_core.languages.templates import literal
from rondel_repositories.checkouts import installed_packages

_TOOLS = ["list_files", "read_file", "search_files", "edit_file", "write_file", "run_command"]
# Without this, `pytest | tail` would always pass. A shell that lacks the option is left as it is.
_FAILING_PIPES = "(set -o pipefail) 2>/dev/null && set -o pipefail\n"
_PROMPT = """\
You are working through the plan %(plan)s in this repository, one task at a time. Do this task, and no other:

{{ item.text }}

When you have finished, this command must pass: %(check)s
Do not weaken, skip or delete tests to make it pass. Do not edit the plan or commit: that is done for you.%(protect)s
End with a sentence or two on what you changed, for whoever does the next task.
{%% if notes %%}
The tasks before this one:
{%% for note in notes %%}
- {{ note.title }}: {{ note.summary if note.passed else "This did not pass, and its changes were dropped." }}
{%% endfor %%}
{%% endif %%}
{%% if previous.check %%}
Your earlier changes for this task are still in the files, but the command fails:
{{ previous.check.stdout[-6000:] }}
{{ previous.check.stderr[-2000:] }}
{%% elif iteration > 1 %%}
The last attempt at this task failed or ran out of time before the command gave a result.
{%% endif %%}
"""


def repo_with(path: str, **rules: list[str] | str | None) -> dict[str, Any]:
    """A flow's `repo`. With neither `link` nor `setup`, the packages that the checkout has installed are linked."""
    if not (rules.get("link") or rules.get("setup")):
        rules["link"] = installed_packages(expand_home(path))
    return {"path": literal(path)} | {key: value for key, value in rules.items() if value}


def work_flow(
    plan: str, check: str, attempts: int, repo: dict[str, Any], agent: dict[str, Any] | None
) -> dict[str, Any]:
    protect = (
        f"\nChanges to these paths are undone: {', '.join(repo['protect'])}" if "protect" in repo else ""
    )
    prompt = _PROMPT % {
        "plan": literal(Path(plan).name),
        "check": literal(check),
        "protect": literal(protect),
    }
    change = (
        {"coding_agent": agent | {"prompt": prompt}, "timeout": "2h"}
        if agent
        else {"tools": _TOOLS, "compact": True, "prompt": prompt}
    )
    checking = {
        "id": "check",
        "shell": _FAILING_PIPES + check if "|" in check else check,
        "timeout": "30m",
        "on_error": "continue",
    }
    repeat = {
        "max_iterations": attempts,
        "until": "check.ok",
        "keep": "change",
        "steps": [{"id": "change", **change}, checking],
    }
    steps = [{"id": "attempts", "on_error": "continue", "repeat": repeat}]
    return {
        "name": "work",
        "repo": repo,
        "max_wait": "12h",
        "output": "null",
        "steps": [
            {"id": "tasks", "on_error": "continue", "for_each": {"plan": literal(plan), "steps": steps}}
        ],
    }
