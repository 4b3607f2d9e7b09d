"""Commands that change a run. They go to the store, so they hold with no worker up."""

from __future__ import annotations

from typing import Annotated

import typer

from rondel._cli.options import Json, RunId
from rondel._cli.output import print_json
from rondel._display import wording
from rondel._display.terminal import say, show
from rondel._settings import load_settings

commands = typer.Typer()

Request = Annotated[str | None, typer.Option(metavar="ID", help="Which approval, if several are pending.")]
Comment = Annotated[str | None, typer.Option(help="A note that the flow, or the model, will read.")]


@commands.command()
def cancel(run: RunId, json: Json = False) -> None:
    """End a run now. Its transcript, its bill and its best output so far are kept.

    Example: rondel cancel 3f2a
    """
    from rondel._cli.lifecycle import run_with
    from rondel._session import Session

    session = Session(load_settings())
    run_id = session.reader.id_from_prefix(run)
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
    from rondel._cli.lifecycle import run_with
    from rondel._session import Session

    session = Session(load_settings())
    run_id = session.reader.id_from_prefix(run)
    run_with(session, lambda: session.answer(run_id, approved, request, comment))
    status = session.reader.status(run_id)
    print_json(status) if json else show("Approved." if approved else "Rejected.")
    if status.waiting_reason:
        say(status.waiting_reason)
