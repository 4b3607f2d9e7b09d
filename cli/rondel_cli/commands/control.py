"""Commands that change a run. They go to the store, so they hold with no worker up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

from rondel_cli.options import Json, RunId, note_from
from rondel_cli.output import print_json
from rondel_client.control import operations
from rondel_client.display import wording
from rondel_client.display.terminal import say, show
from rondel_client.queries.operations import Reader
from rondel_core.text import counted
from rondel_formats.settings_files import load_settings
from rondel_store import Store

commands = typer.Typer()

Request = Annotated[str | None, typer.Option(metavar="ID", help="Which approval, if several are pending.")]
Comment = Annotated[
    str | None, typer.Option(help="A note that the flow, or the model, will read. @PATH reads a file.")
]


@commands.command()
def cancel(run: RunId, json: Json = False) -> None:
    """End a run now. Its transcript, its bill and its best output so far are kept.

    Example: rondel cancel 3f2a
    """
    from rondel_cli.signals import run_with
    from rondel_worker.runner import Session

    session = Session(load_settings())
    run_id = session.reader.id_from_prefix(run, to_change=True)
    run_with(session, lambda: session.cancel(run_id))
    ended = session.reader.status(run_id)
    if json:
        print_json(ended)
    elif ended.status == "cancelled":
        show(f"Run {run_id} cancelled · {wording.spend(ended.cost)}")
    else:
        show(f"Run {run_id} had already ended: {wording.state(ended)}.")


@commands.command()
def approve(run: RunId, request: Request = None, comment: Comment = None, json: Json = False) -> None:
    """Say yes to a run's pending approval.

    Example: rondel approve 3f2a
    """
    _answer(run, True, request, comment, json)


@commands.command()
def reject(run: RunId, request: Request = None, comment: Comment = None, json: Json = False) -> None:
    """Say no to a run's pending approval.

    Example: rondel reject 3f2a --comment "Too costly"
    """
    _answer(run, False, request, comment, json)


def _answer(run: str, approved: bool, request: str | None, comment: str | None, json: bool) -> None:
    from rondel_cli.signals import run_with
    from rondel_worker.runner import Session

    session = Session(load_settings())
    run_id = session.reader.id_from_prefix(run, to_change=True)
    run_with(session, lambda: session.answer(run_id, approved, request, comment and note_from(comment)))
    status = session.reader.status(run_id)
    print_json(status) if json else show("Approved." if approved else "Rejected.")
    if status.waiting_reason:
        say(status.waiting_reason)


@commands.command()
def pause(run: RunId, json: Json = False) -> None:
    """Let the calls in flight finish, and send no more until `unpause`.

    Example: rondel pause 3f2a
    """
    _change(run, json, "Paused.", lambda store, run_id: operations.set_paused(store, run_id, True))


@commands.command()
def unpause(run: RunId, json: Json = False) -> None:
    """Let a paused run go on.

    Example: rondel unpause 3f2a
    """
    _change(run, json, "Unpaused.", lambda store, run_id: operations.set_paused(store, run_id, False))


@commands.command()
def steer(
    run: RunId,
    text: Annotated[str, typer.Argument(help="What to tell the model. @PATH reads a file.")],
    json: Json = False,
) -> None:
    """Add a note to the next turn's prompt, once.

    Example: rondel steer 3f2a "Keep it under ten words"
    """
    _change(
        run,
        json,
        "The next turn will be told.",
        lambda store, run_id: operations.steer(store, run_id, note_from(text)),
    )


@commands.command()
def delete(run: RunId, json: Json = False) -> None:
    """Remove an ended run's text for good. Its costs and scores stay, and so do its forks.

    Example: rondel delete 3f2a
    """
    _change(
        run,
        json,
        "Its text is deleted. A fork of it keeps its own copy.",
        lambda store, run_id: operations.delete(store, [run_id]),
    )


@commands.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Such as 12h or 30d.")] = "30d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    json: Json = False,
) -> None:
    """Delete the text of every run that ended longer ago than this.

    Example: rondel prune --older-than 7d
    """
    pruned = operations.prune(Store(load_settings().database_url), older_than, dry_run=dry_run)
    summary = f"The text of {counted(len(pruned), 'run')} {'would be' if dry_run else 'was'} deleted."
    print_json({"runs": pruned, "dry_run": dry_run}) if json else show("\n".join([*pruned, summary]))


def _change(run: str, json: bool, done: str, change: Callable[[Store, str], None]) -> None:
    store = Store(load_settings().database_url)
    reader = Reader(store)
    change(store, run_id := reader.id_from_prefix(run, to_change=True))
    status = reader.status(run_id)
    print_json(status) if json else show(done)
    if status.waiting_for == "worker":
        say(status.waiting_reason or "")
