"""Claude Code: how it is started, and what its events mean."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from uuid import UUID

from rondel_activities.agents.events import AgentTurn, Event, Report, tool_call, tool_result
from rondel_core.messages.as_chat import text_of
from rondel_core.text import compact_json


def arguments(key: str, *, is_metered: bool, is_confined: bool) -> list[str]:
    words = [
        "-p",
        "--output-format",
        "stream-json",
        "--verbose",
        "--no-session-persistence",
        "--session-id",
        str(UUID(key, version=4)),
    ]
    if is_confined:
        return [
            *words,
            "--permission-mode",
            "bypassPermissions",
            "--settings",
            '{"sandbox": {"enabled": false}}',
        ]
    return [*words, "--permission-mode", "acceptEdits"]


def variables(home: Path | None, *, is_confined: bool) -> dict[str, str]:
    env = {"DISABLE_AUTOUPDATER": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    # As root, it skips its questions only if it is told that it is in a sandbox.
    return (
        env
        | ({"IS_SANDBOX": "1"} if is_confined else {})
        | ({"CLAUDE_CONFIG_DIR": str(home)} if home else {})
    )


def state_files() -> list[Path]:
    own = os.environ.get("CLAUDE_CONFIG_DIR")
    return [Path(own)] if own else [Path.home() / ".claude", Path.home() / ".claude.json"]


def read(events: Iterable[Event]) -> Report:
    report, turns, api_error = Report(), dict[str, AgentTurn](), ""
    results: dict[str, Event] = {}
    for event in events:
        if event["type"] == "assistant" and event.get("error"):
            api_error = str(event["error"])
        elif event["type"] == "assistant":
            message, api_error = event["message"], ""
            turn, report.model = turns.setdefault(message["id"], AgentTurn()), message.get("model")
            for block in message["content"]:
                turn.text += block.get("text", "")
                if block["type"] == "tool_use":
                    turn.tool_calls.append(
                        tool_call(block["id"], block["name"], compact_json(block["input"]))
                    )
        elif event["type"] == "user":
            results |= _tool_results(event["message"]["content"])
        elif event["type"] == "rate_limit_event" and event["rate_limit_info"].get("status") == "rejected":
            report.resets_at = event["rate_limit_info"].get("resetsAt")
        elif event["type"] == "result":
            _read_result(event, report, api_error)
    report.turns = list(turns.values())
    for call in (call for turn in report.turns for call in turn.tool_calls):
        call.update(results.get(call["id"], {}))
    return report


def _tool_results(content: str | list[Event]) -> dict[str, Event]:
    return {
        block["tool_use_id"]: tool_result(
            text_of(block.get("content") or ""), failed=bool(block.get("is_error"))
        )
        for block in ([] if isinstance(content, str) else content)
        if block["type"] == "tool_result"
    }


def _read_result(event: Event, report: Report, api_error: str) -> None:
    report.has_ended, report.message, report.usd = (
        True,
        event.get("result") or "",
        event.get("total_cost_usd"),
    )
    usage = event.get("usage") or {}
    report.input_tokens = sum(
        usage.get(f"{kind}input_tokens") or 0 for kind in ("", "cache_read_", "cache_creation_")
    )
    report.output_tokens = usage.get("output_tokens") or 0
    why = event.get("terminal_reason") or "completed"
    if event["is_error"] or event["subtype"] != "success" or why != "completed":
        said = [report.message if event["is_error"] else "", *map(str, event.get("errors") or ())]
        codes = [
            event["subtype"] if event["subtype"] != "success" else why,
            api_error,
            event.get("api_error_status"),
        ]
        report.error = f"{' '.join(said).strip()} ({', '.join(map(str, filter(None, codes)))})".strip()
