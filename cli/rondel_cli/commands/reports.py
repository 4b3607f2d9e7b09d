"""Commands that report on many calls, items or runs at once."""

from __future__ import annotations

from typing import Annotated

import typer

from rondel_cli.options import Csv, FlowName, Json, LoopId, RunId, Since, Status, Tags, Until, open_service
from rondel_cli.output import print_csv, print_json, print_json_with_list, table
from rondel_client.display import wording
from rondel_client.display.terminal import say, show
from rondel_client.models import Call, Cost, CostGroup, Try
from rondel_client.queries.billing import Listing
from rondel_client.queries.filters import RunFilter
from rondel_core.text import counted, excerpt, told_apart
from rondel_formats.pairs import pairs

commands = typer.Typer()


@commands.command()
def cost(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="One run; by default all of them.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="Add up by model, flow, day, run or tag:KEY.")] = None,
    flow: FlowName = None,
    status: Status = None,
    tag: Tags = None,
    since: Since = None,
    until: Until = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Show the bill: a row for each request that was sent, or totals.

    Example: rondel cost --by tag:customer --since 2026-01-01
    """
    queries = open_service().queries
    only = RunFilter(flow=flow, status=status, tags=pairs(tag, "--tag"), since=since, until=until)
    prints_calls = json or (not by and (csv or run is not None))
    listed = Listing() if prints_calls else Listing(limit=1, sort="unpriced")
    with queries.reading_cost(run and queries.id_from_prefix(run), by, listed, only) as (bill, calls):
        if json:
            print_json_with_list(bill, "calls", calls)
        elif csv:
            kind, rows = (CostGroup, bill.groups or []) if by else (Call, calls)
            columns = sorted(kind.model_fields, key=lambda name: name != "key")
            print_csv(columns, (row.model_dump(mode="json") for row in rows))
            if bill.usd is None or bill.unconfirmed_calls or bill.may_be_incomplete:
                say(f"The column `usd` may not add up to the whole bill: {wording.spend(bill)}")
        else:
            _show_bill(bill.model_copy(update={"calls": list(calls)}), by, one_run=run is not None)


def _show_bill(bill: Cost, by: str | None, one_run: bool) -> None:
    if by:
        groups = (
            (
                "(none)" if each.key is None else each.key,
                each.calls,
                each.input_tokens,
                each.output_tokens,
                each.unconfirmed_calls,
                wording.dollars(each.usd),
            )
            for each in bill.groups or ()
        )
        show(table((by.upper(), "CALLS", "IN", "OUT", "UNCONFIRMED", "COST"), groups) + "\n")
    elif one_run and bill.calls:
        rows = (
            (
                *(call.id, call.path, call.attempt, call.model, call.state),
                *(call.input_tokens, call.cached_tokens, call.cache_write_tokens, call.output_tokens),
                *(wording.dollars(call.usd), excerpt(call.note or "", 60)),
            )
            for call in bill.calls
        )
        header = ("ID", "PATH", "TRY", "MODEL", "STATE", "IN", "CACHED", "TO CACHE", "OUT", "COST", "NOTE")
        show(table(header, rows) + "\n")
    show(wording.spend(bill) + ("" if one_run else f" · {counted(bill.total_runs, 'run')}"))
    if any(call.usd is None and call.input_tokens is not None for call in bill.calls):
        say('To price a model from now on, add [prices."NAME"] with `input` and `output` to config.toml.')


@commands.command()
def tries(run: RunId, loop: LoopId = None, csv: Csv = False, json: Json = False) -> None:
    """List the tries of an `optimize`, and why each was kept or not.

    Example: rondel tries 3f2a
    """
    queries = open_service().queries
    found = queries.tries(queries.id_from_prefix(run), loop)
    if json:
        print_json(found)
    elif csv:
        print_csv(list(Try.model_fields), [made.model_dump(mode="json") for made in found])
    else:
        scores = iter(told_apart(*(made.score for made in found if made.score is not None)))
        rows = (
            (
                f"{made.iteration}.{made.candidate}",
                "" if made.score is None else next(scores) + (f" on {made.cases:,}" if made.cases else ""),
                (made.commit or "")[:8],
                wording.dollars(made.usd),
                excerpt(made.summary if made.commit else made.changes or made.summary, 60),
                f"kept, but suspect. {made.suspect}"
                if made.suspect
                else "kept"
                if made.kept
                else excerpt(made.reason or "", 100),
            )
            for made in found
        )
        show(table(("TRY", "SCORE", "COMMIT", "COST", "CHANGE", "VERDICT"), rows))


@commands.command()
def stats(
    flow: FlowName = None, tag: Tags = None, since: Since = None, until: Until = None, json: Json = False
) -> None:
    """Show what each further iteration gained and cost, across runs.

    Example: rondel stats --flow tagline
    """
    found = open_service().queries.stats(flow=flow, tags=pairs(tag, "--tag"), since=since, until=until)
    if json:
        print_json(found)
        return
    if not found:
        say("No run that fits has a finished loop. `rondel list` shows the runs and their flows.")
    for loop in found:
        rows = (
            (
                row.iteration,
                row.reached,
                f"{row.passed} ({row.pass_rate:.0%})",
                "" if row.mean_gain is None else f"{row.mean_gain:+.2f}",
                wording.dollars(row.usd),
            )
            for row in loop.iterations
        )
        header = ("ITERATION", "REACHED", "PASSED", "MEAN GAIN", "COST")
        show(
            f"{loop.flow} · {loop.loop} · {counted(loop.loops, 'loop')}\n{table(header, rows)}\n{loop.summary}\n"
        )
