"""Codex: how it is started, and what its events mean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from rondel_activities.agents.events import AgentTurn, Event, Report, tool_call, tool_result
from rondel_core.text import compact_json

_SETTINGS = ('approval_policy="never"', "check_for_update_on_startup=false")
# Web search runs at the provider for a fee that a budget cannot bound.
_WHEN_METERED = (
    'model_provider="rondel"',
    "analytics.enabled=false",
    'web_search="disabled"',
    "features.plugins=false",
)
_TOOLS = {
    "command_execution": "command",
    "file_change": "changes",
    "mcp_tool_call": "arguments",
    "web_search": "query",
}
_RESET = re.compile(r"try again at (?:(\w+) (\d+)\w*, (\d{4}) )?(\d+:\d+ [AP]M)", re.IGNORECASE)
GATEWAY = "<gateway>"
"""In an argument: where the shell puts the gateway's address, which is known only when the command starts."""


def arguments(key: str, *, is_metered: bool, is_confined: bool) -> list[str]:
    provider = f'model_providers.rondel={{name="Rondel",base_url="{GATEWAY}",env_key="OPENAI_API_KEY"}}'
    settings = (*_SETTINGS, *((*_WHEN_METERED, provider) if is_metered else ()))
    sandbox = "danger-full-access" if is_confined else "workspace-write"
    return [
        "exec",
        "--json",
        "--ephemeral",
        "--sandbox",
        sandbox,
        *(word for each in settings for word in ("-c", each)),
    ]


def variables(home: Path | None, *, is_confined: bool) -> dict[str, str]:
    return {"CODEX_HOME": str(home)} if home else {}


def state_files() -> list[Path]:
    return [Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")]


def read(events: Iterable[Event]) -> Report:
    report = Report()
    for event in events:
        item: Event = event["item"] if event["type"] == "item.completed" else {"type": ""}
        if item["type"] == "agent_message":
            report.message = item["text"]
            report.turns.append(AgentTurn(item["text"]))
        elif key := _TOOLS.get(item["type"]):
            call = tool_call(item["id"], item["type"], compact_json({key: item.get(key)}))
            said = item.get("aggregated_output") or item.get("status") or "completed"
            report.turns.append(
                AgentTurn("", [call | tool_result(said, failed=item.get("status") == "failed")])
            )
        elif event["type"] == "turn.completed":
            report.has_ended = True
            report.input_tokens += event["usage"]["input_tokens"]
            report.output_tokens += event["usage"]["output_tokens"]
        elif event["type"] == "turn.failed":
            report.has_ended, report.error = True, event["error"]["message"] or "It gave no reason."
            report.resets_at = _reset_time(report.error, datetime.now().astimezone())
    return report


def _reset_time(message: str, now: datetime) -> float | None:
    """Codex gives the time of a reset only in words, to the minute and in the local zone."""
    with suppress(ValueError):
        if found := _RESET.search(message):
            day = " ".join(found.groups()[:3]) if found[1] else f"{now:%b %d %Y}"
            moment = datetime.strptime(f"{day} {found[4]}", "%b %d %Y %I:%M %p").astimezone()
            return (moment + timedelta(minutes=1)).timestamp()
    return None
