"""The routes of the web page: its files, and a few endpoints that only the page calls.

None of these routes is part of the API.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Request, Response
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from rondel_formats import samples
from rondel_formats.decoding import decode

routes = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_markdown = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


@routes.get("/")
async def index() -> Response:
    page = await file("index.html")
    # Have the browser preload every script. Otherwise it would discover each script only after fetching the
    # script that imports it.
    page.headers["Link"] = ", ".join(
        f"<page/{name}>; rel=modulepreload" for name in _FILES if name.endswith(".js")
    )
    return page


@routes.get("/page/{name}")
async def file(name: str) -> Response:
    """It is async because a trip to a thread takes longer than reading one of these small files."""
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name].read_bytes(), media_type=_TYPES.get(_FILES[name].suffix))


@routes.get("/help/example")
def example() -> str:
    return samples.DEMO.read_text(encoding="utf-8")


@routes.post("/help/text")
async def text_of_file(request: Request) -> str:
    return decode(await request.body(), "The file")


@routes.post("/help/markdown")
def markdown(text: Annotated[str, Body(embed=True, max_length=200_000)]) -> list[Any]:
    """A tree of `[tag, attributes, ...children]`. No HTML is ever made of a model's text, so none needs cleaning."""
    return _nodes(SyntaxTreeNode(_markdown.parse(text)))


def _nodes(node: SyntaxTreeNode) -> list[Any]:
    inside = [part for child in node.children for part in _nodes(child)]
    match node.type:
        case "root" | "inline":
            return inside
        case "paragraph" if node.hidden:
            return inside
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {}, node.content]]
        case "image":
            return [f"[image: {node.content or node.attrs.get('src')}]"]
        case "link":
            href = str(node.attrs.get("href"))
            if not href.lower().startswith(("https://", "http://")):
                return inside
            return [["a", {"href": href, "title": href, "rel": "noreferrer", "target": "_blank"}, *inside]]
    return [[node.tag, {"start": node.attrs["start"]} if "start" in node.attrs else {}, *inside]]
