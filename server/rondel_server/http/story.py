"""The routes that tell what happened in a run, and hand out its files."""

from __future__ import annotations

import io
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response

from rondel_client.display.export import item_rows, write_csv, write_workbook
from rondel_client.models import LoopStatus
from rondel_client.queries.approvals import ApprovalDetail
from rondel_client.queries.batches import ItemOrder
from rondel_client.queries.timeline import Kind, TimelineEntry, Window
from rondel_core.text import compact_json
from rondel_server.http.errors import documented
from rondel_server.http.inputs import LoopName, TheService

routes = APIRouter(responses=documented(404, 409))
_Seq = Annotated[int | None, Query(ge=0, le=2**53, description="An entry's `seq`.")]
_Number = Annotated[int, Path(ge=1, le=2**31 - 1)]
_ONE_LINE = r"^[^\x00-\x1f]+$"
_MEDIA_TYPES = {
    "csv": "text/csv",
    "jsonl": "application/jsonl",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}


@routes.get("/runs/{id}/timeline")
def get_timeline(
    service: TheService,
    id: str,
    after: _Seq = None,
    before: _Seq = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    under: Annotated[
        str | None, Query(pattern=_ONE_LINE, description="A path, such as rows[3]/refine[2].")
    ] = None,
    step: Annotated[str | None, Query(pattern=_ONE_LINE, description="A step's id.")] = None,
    kind: Annotated[list[Kind] | None, Query()] = None,
    trouble: Annotated[bool, Query(description="Only failures, waits and warnings.")] = False,
) -> list[TimelineEntry]:
    """In order: the first entries past `after`, or without it the latest."""
    return service.queries.timeline(id, Window(limit, after, before, kind, under, step, trouble))


@routes.get("/runs/{id}/turns/{n}/attachments/{position}", response_class=Response)
def get_attachment(service: TheService, id: str, n: _Number, position: _Number) -> Response:
    media_type, data = service.queries.attachment(id, n, position)
    return Response(data, media_type=media_type, headers={"Content-Disposition": "attachment"})


@routes.get("/runs/{id}/approvals/{request}")
def get_approval(service: TheService, id: str, request: str) -> ApprovalDetail:
    return service.queries.approval(id, request)


@routes.get("/runs/{id}/loops")
def list_loops(
    service: TheService,
    id: str,
    under: Annotated[str, Query(pattern=_ONE_LINE, description="Such as rows[3].")],
) -> list[LoopStatus]:
    """The loops inside one item or iteration."""
    return service.queries.loops_inside(id, under)


@routes.get("/runs/{id}/items/export", response_class=Response)
def export_items(
    service: TheService,
    id: str,
    format: Literal["csv", "jsonl", "xlsx"] = "csv",
    failed: bool = False,
    flatten: bool = False,
    order: ItemOrder = "index",
    loop: LoopName = None,
) -> Response:
    columns, rows = item_rows(
        service.queries.items(id, failed=failed, loop=loop, order=order), flatten=flatten
    )
    file = io.BytesIO()
    text = io.TextIOWrapper(file, "utf-8", newline="")
    if format == "xlsx":
        write_workbook(file, columns, rows)
    elif format == "csv":
        write_csv(text, columns, rows, marked=True)
    else:
        text.writelines(f"{compact_json(row)}\n" for row in rows)
    text.flush()
    headers = {"Content-Disposition": f'attachment; filename="items.{format}"'}
    return Response(file.getvalue(), media_type=_MEDIA_TYPES[format], headers=headers)
