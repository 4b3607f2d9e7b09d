"""Commands that read a batch's results, and compare two."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rondel_cli.options import Csv, Json, LoopId, RunId, open_service
from rondel_cli.output import print_csv, print_json, table
from rondel_client.display import wording
from rondel_client.display.export import LONGEST_CELL, Row, item_rows, write_workbook
from rondel_client.display.terminal import say, show
from rondel_client.models import Comparison, Difference, Item
from rondel_core.errors import InputError
from rondel_core.text import as_text, counted, excerpt, told_apart

commands = typer.Typer()
_LOSSES_SHOWN = 20


@commands.command()
def items(
    run: RunId,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed or did not pass.")] = False,
    loop: LoopId = None,
    after: Annotated[int, typer.Option(min=0, help="Only those after this index.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="At most so many.")] = None,
    flatten: Annotated[
        bool, typer.Option("--flatten", help="A column for each field of an object output.")
    ] = False,
    xlsx: Annotated[Path | None, typer.Option(metavar="PATH", help="Write a workbook.")] = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Show a batch's results beside its input rows.

    Example: rondel items 3f2a --flatten --xlsx results.xlsx
    """
    queries = open_service().queries
    run_id = queries.id_from_prefix(run)
    found = queries.items(run_id, failed=failed, loop=loop, after=after, limit=limit)
    columns, rows = item_rows(found, flatten=flatten)
    if not found:  # An empty table still has the input's columns.
        columns = item_rows(queries.items(run_id, loop=loop, limit=1))[0]
    if xlsx:
        _save_workbook(xlsx, columns, rows)
    if json:
        print_json(rows)
    elif csv:
        print_csv(columns, rows)
    elif not xlsx:
        show(table(columns, ([excerpt(as_text(row.get(key)), 40) for key in columns] for row in rows)))


def _save_workbook(path: Path, columns: list[str], rows: list[Row]) -> None:
    try:
        with path.open("xb") as file:
            cut = write_workbook(file, columns, rows)
    except FileExistsError:
        raise InputError(f"{path} exists, and is left as it is. Remove it, or give another name.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    say(f"Wrote {counted(len(rows), 'item')} to {path}.")
    if cut:
        say(
            f"warning: {counted(cut, 'cell')} had to be cut at {LONGEST_CELL:,} characters. --csv keeps all the text."
        )


@commands.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="The earlier run.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The run to judge against it.")],
    key: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Match items by this field, not by content.")
    ] = None,
    loop: LoopId = None,
    json: Json = False,
) -> None:
    """Compare two batches item by item, and say whether the difference is more than chance.

    Example: rondel compare 3f2a 9c1e
    """
    queries = open_service().queries
    found = queries.compare(queries.id_from_prefix(first), queries.id_from_prefix(second), key=key, loop=loop)
    print_json(found) if json else _show_comparison(found)


def _show_comparison(found: Comparison) -> None:
    rows = [_measure("pass rate", found.pass_rate, _as_percentages)]
    if found.score:
        rows.append(
            _measure(
                "mean score" + " (lower is better)" * found.lower_is_better,
                found.score,
                partial(told_apart, digits=3),
            )
        )
    rows.append(("cost", *(wording.dollars(cost.usd) for cost in found.costs), "", ""))
    if any(cost.reused_usd for cost in found.costs):
        rows.append(("not paid again", *(wording.dollars(cost.reused_usd) for cost in found.costs), "", ""))
    show(table(("", *found.runs, "CHANGE", "97.5% INTERVAL"), rows))
    left_out = [
        f"{count:,} of `{run}`" for count, run in zip(found.unmatched, found.runs, strict=True) if count
    ]
    unmatched = f" Left out, with no finished match: {' and '.join(left_out)}." if left_out else ""
    counts = f"{found.wins:,} better, {found.losses:,} worse, {found.ties:,} the same"
    show(f"\n{counted(found.matched, 'item')} matched: {counts}.{unmatched}\n{found.explanation}")
    if found.worse:
        losses = (
            (
                pair.second.index,
                excerpt(as_text(pair.second.input), 60),
                _outcome(pair.first),
                _outcome(pair.second),
            )
            for pair in found.worse[:_LOSSES_SHOWN]
        )
        more = f" (the first {_LOSSES_SHOWN}; --json has all)" if found.losses > _LOSSES_SHOWN else ""
        show(f"\nGot worse{more}:\n{table(('INDEX', 'ITEM', *found.runs), losses)}")


def _as_percentages(*shares: float) -> list[str]:
    return [f"{share:.1%}" for share in shares]


def _measure(name: str, found: Difference, written: Callable[..., list[str]]) -> tuple[str, ...]:
    changes = written(found.second - found.first, *found.interval or ())
    change, *ends = (each if each.startswith("-") else f"+{each}" for each in changes)
    return name, *written(found.first, found.second), change, " to ".join(ends)


def _outcome(item: Item) -> str:
    parts = (
        item.score is not None and told_apart(item.score)[0],
        item.failed and item.stop_reason,
        excerpt(as_text(item.output), 30),
    )
    return " · ".join(part for part in parts if part)
