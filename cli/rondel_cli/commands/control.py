"""Commands that change a run. Each change is written to the store, so it is kept even if no worker is up."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from rondel_cli.editing import edited_draft
from rondel_cli.options import Json, RunId, input_from, note_from, open_service
from rondel_cli.output import print_json
from rondel_client.display import wording
from rondel_client.display.terminal import say, show
from rondel_client.models import RunStatus
from rondel_client.service import Service
from rondel_core.errors import InputError
from rondel_core.text import counted

if TYPE_CHECKING:
    from rondel_client.control.operations import Control

Result = TypeVar("Result")
commands = typer.Typer()

ApprovalId = Annotated[str | None, typer.Option(metavar="ID", help="Which approval, if several are pending.")]
Comment = Annotated[
    str | None, typer.Option(help="A note that the flow, or the model, will read. @PATH reads a file.")
]


@commands.command()
def cancel(run: RunId, json: Json = False) -> None:
    """End a run now. Its transcript, its bill and its best output so far are kept.

    Example: rondel cancel 3f2a
    """
    ended = _with_batches_billed(_change(run, lambda control, run_id: control.cancel(run_id)))
    if json:
        print_json(ended)
    elif ended.status == "cancelled":
        show(f"Run {ended.id} cancelled · {wording.spend(ended.cost)}")
    else:
        show(f"Run {ended.id} had already ended: {wording.state(ended)}.")
    for line in wording.open_batch_lines(ended):
        say(line)


@commands.command()
def approve(
    run: RunId,
    request: ApprovalId = None,
    comment: Comment = None,
    text: Annotated[
        str | None, typer.Option(help="The corrected draft, which goes on. @PATH reads a file.")
    ] = None,
    edit: Annotated[
        bool, typer.Option("--edit", help="Correct the draft in $VISUAL or $EDITOR first.")
    ] = False,
    json: Json = False,
) -> None:
    """Say yes to a run's pending approval.

    Example: rondel approve 3f2a --edit
    """
    if edit and text is not None:
        raise InputError("Use one of --text and --edit.")
    if text == "":  # Probably a shell variable that is not set, as in --text "$DRAFT".
        raise InputError("--text is empty, so nothing was approved. Give the corrected draft, or reject it.")
    if not edit:
        _answer(run, True, request, comment, json, input_from(text))
        return
    queries = open_service().queries
    with edited_draft(queries.status(queries.id_from_prefix(run, to_change=True)), request) as (
        request,
        text,
    ):
        _answer(run, True, request, comment, json, text)


@commands.command()
def reject(run: RunId, request: ApprovalId = None, comment: Comment = None, json: Json = False) -> None:
    """Say no to a run's pending approval.

    Example: rondel reject 3f2a --comment "Too costly"
    """
    _answer(run, False, request, comment, json)


def _answer(
    run: str, approved: bool, request: str | None, comment: str | None, json: bool, text: str | None = None
) -> None:
    status = _change(
        run,
        lambda control, run_id: control.answer(
            run_id, approved, request, comment and note_from(comment), text=text
        ),
    )
    print_json(status) if json else show("Approved." if approved else "Rejected.")
    if status.waiting_reason:
        say(status.waiting_reason)


@commands.command()
def pause(run: RunId, json: Json = False) -> None:
    """Let the calls in flight finish, and send no more until `unpause`.

    Example: rondel pause 3f2a
    """
    _report(_change(run, lambda control, run_id: control.pause(run_id)), json, "Paused.")


@commands.command()
def unpause(run: RunId, json: Json = False) -> None:
    """Let a paused run go on.

    Example: rondel unpause 3f2a
    """
    _report(_change(run, lambda control, run_id: control.unpause(run_id)), json, "Unpaused.")


@commands.command()
def hurry(run: RunId, json: Json = False) -> None:
    """Stop waiting for providers' batches. Finished answers are kept, and the rest go as usual.

    Example: rondel hurry 3f2a
    """
    status = _change(run, lambda control, run_id: control.hurry(run_id))
    _report(
        status,
        json,
        "What has not finished will go as usual."
        if status.economy_until
        else "It has no `economy`, so nothing has changed.",
    )


@commands.command()
def steer(
    run: RunId,
    text: Annotated[str, typer.Argument(help="What to tell the model. @PATH reads a file.")],
    json: Json = False,
) -> None:
    """Add a note to the next turn's prompt, once.

    Example: rondel steer 3f2a "Keep it under ten words"
    """
    _report(
        _change(run, lambda control, run_id: control.steer(run_id, note_from(text))),
        json,
        "The next turn will be told.",
    )


@commands.command()
def delete(run: RunId, json: Json = False) -> None:
    """Remove an ended run's text for good. Its costs and scores stay, and so do its forks.

    Example: rondel delete 3f2a
    """
    _report(
        _with_batches_billed(_change(run, lambda control, run_id: control.delete(run_id))),
        json,
        "Its text is deleted. A fork of it keeps its own copy.",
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
    pruned = _with_service(lambda service: service.control.prune(older_than, dry_run=dry_run))
    summary = f"The text of {counted(len(pruned), 'run')} {'would be' if dry_run else 'was'} deleted."
    print_json({"runs": pruned, "dry_run": dry_run}) if json else show("\n".join([*pruned, summary]))


def _with_batches_billed(status: RunStatus) -> RunStatus:
    async def settle(service: Service) -> RunStatus:
        if having := service.queries.with_open_batches(status.id):
            from rondel_worker.runner import Runner

            say(
                "Waiting for the provider to end its batch, so that what finished is billed. That can take ten minutes."
            )
            try:
                await (runner := Runner(service.settings)).settle_batches(status.id)
            finally:
                await runner.close()
        return service.queries.status(status.id) if having else status

    return _with_service(settle)


def _change(run: str, change: Callable[[Control, str], Awaitable[RunStatus]]) -> RunStatus:
    return _with_service(
        lambda service: change(service.control, service.queries.id_from_prefix(run, to_change=True))
    )


def _with_service(use: Callable[[Service], Awaitable[Result]]) -> Result:
    import asyncio

    async def main() -> Result:
        try:
            return await use(service)
        finally:
            await service.close()

    service = open_service()
    return asyncio.run(main())


def _report(status: RunStatus, json: bool, done: str) -> None:
    print_json(status) if json else show(done)
    if status.waiting_for == "worker":
        say(status.waiting_reason or "")
