"""Commands that read the store. They need no worker and no server."""

from __future__ import annotations

import re
from typing import Annotated, Any

import typer

from rondel_cli.options import FlowName, Json, LoopId, RunId, Since, Status, Tags, Until, open_service
from rondel_cli.output import print_json, table
from rondel_client.display import wording
from rondel_client.display.gains import gain_lines
from rondel_client.display.repository import repository_lines
from rondel_client.display.terminal import say, show
from rondel_client.models import RunStatus, Turn
from rondel_core.address import Address
from rondel_core.text import as_text, excerpt
from rondel_formats.pairs import pairs

commands = typer.Typer()

_LOOPS_SHOWN = 8
_RUNS_SHOWN = 50


_RESULT_SHOWN = 2000


@commands.command()
def status(run: RunId, json: Json = False) -> None:
    """Show where a run is, why it stopped and what it cost.

    Example: rondel status 3f2a
    """
    queries = open_service().queries
    found = queries.status(queries.id_from_prefix(run))
    print_json(found) if json else show(describe(found))


@commands.command("list")
def list_runs(
    status: Status = None,
    since: Since = None,
    until: Until = None,
    flow: FlowName = None,
    tag: Tags = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"The most runs to show; {_RUNS_SHOWN} in a table.")
    ] = None,
    json: Json = False,
) -> None:
    """List runs, newest first.

    Example: rondel list --status waiting
    """
    most = limit or (None if json else _RUNS_SHOWN)
    found = open_service().queries.runs(
        status=status, flow=flow, tags=pairs(tag, "--tag"), since=since, until=until, limit=most
    )
    if json:
        print_json(found)
    elif not found:
        say(
            "No runs fit."
            if status or flow or tag or since or until
            else "There are no runs yet. Try `rondel demo`."
        )
    else:
        rows = (
            (
                run.id,
                run.flow,
                wording.state(run),
                run.turns,
                wording.dollars(run.cost.usd),
                f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
            )
            for run in found
        )
        show(table(("ID", "FLOW", "STATUS", "TURNS", "COST", "STARTED"), rows))
        if limit is None and len(found) == most:
            say(f"These are the newest {most}. --limit shows more.")


@commands.command()
def transcript(
    run: RunId,
    after: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Only the turns after this number.")] = 0,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as Markdown.")] = False,
    prompts: Annotated[
        bool, typer.Option("--prompts", help="Include what each turn was sent, and its reasoning.")
    ] = False,
    json: Json = False,
) -> None:
    """Print every model turn of a run, in order.

    Example: rondel transcript 3f2a --after 4
    """
    queries = open_service().queries
    turns = queries.transcript(queries.id_from_prefix(run), after, prompts=prompts)
    if json:
        print_json(turns)
    elif turns:
        show("\n\n".join(_turn(turn, markdown) for turn in turns))
    else:
        say(
            "Its text was deleted."
            if queries.status(queries.id_from_prefix(run)).deleted
            else "No turns yet."
        )


@commands.command()
def diff(
    run: RunId,
    first: Annotated[
        str | None, typer.Argument(metavar="[A]", help="An iteration's number, or a try such as 2.1.")
    ] = None,
    second: Annotated[str | None, typer.Argument(metavar="[B]", help="Another.")] = None,
    item: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="What this item changed in the repository, passed or not."),
    ] = None,
    loop: LoopId = None,
    json: Json = False,
) -> None:
    """Show how one draft became another: [-removed-] and {+added+}, or a patch for a repository.

    Example: rondel diff 3f2a 1 3
    """
    queries = open_service().queries
    found = queries.diff(queries.id_from_prefix(run), first, second, loop, item)
    marks = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
    words = "".join(marks[change.kind].format(change.text) for change in found.changes)
    print_json(found) if json else show(
        words or "".join(file.patch for file in found.files).removesuffix("\n")
    )


def describe(run: RunStatus) -> str:
    loops = sorted(run.loops, key=lambda loop: (not Address(loop.path).is_in_loop, loop.stop_reason is None))[
        -_LOOPS_SHOWN:
    ]
    running = [step.path for step in run.steps if step.status == "running"]
    lines = [
        ("run", f"{run.id} ({run.flow})"),
        ("parent", run.parent),
        ("status", wording.state(run)),
        ("why", run.waiting_reason or (run.explanation if run.status == "completed" else None)),
        ("error", wording.error_line(run)),
        *(("asks", f"[{each.id}] " + "\n".join(wording.approval_lines(each))) for each in run.approvals),
        ("at", running[-1] if running else None),
        *(("loop", wording.loop_line(loop)) for loop in run.loops if loop in loops),
        *(
            ("" if number else "best", line)
            for gain in run.gains
            for number, line in enumerate(gain_lines(gain))
        ),
        *(("repo", line) for line in repository_lines(run)),
        ("items", wording.items_line(run)),
        *(("steer", line) for line in wording.unsent_steers(run)),
        *(("program", line) for line in wording.program_lines(run)),
        *(("warning", message) for message in run.warnings),
        ("log", run.log),
        ("turns", f"{run.turns:,}"),
        ("cost", wording.spend(run.cost)),
        ("tags", ", ".join(f"{name}={value}" for name, value in run.tags.items())),
        ("output" if run.status == "completed" else "so far", excerpt(as_text(run.output), 300)),
    ]
    return "\n".join(f"{label:<7} {text}" for label, text in lines if text)


def _turn(turn: Turn, markdown: bool) -> str:
    price = "reused" if turn.reused else turn.usd is not None and wording.dollars(turn.usd)
    heading = " · ".join(fact for fact in (f"#{turn.n} {turn.path}", turn.model, price, turn.note) if fact)
    sent = [(f"{message['role']}:", _sent_text(message)) for message in turn.prompt or ()]
    if sent and turn.reasoning:
        sent.append(("reasoning:", turn.reasoning))
    parts = [*sent, ("reply:" if sent else "", wording.turn_text(turn))]
    for call, result in zip(turn.tool_calls, turn.tool_results, strict=True):
        if result is not None:
            rest = f"\n[--json has all {len(result):,} characters.]" if len(result) > _RESULT_SHOWN else ""
            parts.append((f"← {excerpt(call['name'], 64)}:", result[:_RESULT_SHOWN] + rest))
    if not markdown:
        return "\n".join([f"── {heading}", *(f"{label}\n{text}" if label else text for label, text in parts)])
    blocks = (f"{label}\n\n{_fenced(text)}".lstrip() for label, text in parts)
    return "\n\n".join([f"## `{heading.replace('`', ' ')}`", *blocks])


def _fenced(text: str) -> str:
    """Put `text` in a Markdown code block, so that a model's reply is never rendered as Markdown.

    The fence is longer than any run of backticks in the text, so the text cannot close the block.
    """
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _sent_text(message: dict[str, Any]) -> str:
    files = [f"[attached: {name}]" for name in message.get("attached", ())]
    return "\n".join([*files, message["content"] or as_text(message.get("tool_calls"))])
