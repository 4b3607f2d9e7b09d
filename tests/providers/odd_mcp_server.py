"""An MCP server with awkward tools, on stdio or on the port that it is given. It logs to files in its folder.

It writes the protocol itself, because its job includes what the SDK would not let a server do.
"""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
LONG_NAME = "n" * 100


def text(*blocks):
    return {"content": [{"type": "text", "text": words} for words in blocks]}


def slowly(_):
    time.sleep(0.5)
    return text("finished")


def screenshot(_):
    data = base64.b64encode(Path("screenshot.png").read_bytes()).decode()
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    return {"content": [image], "structuredContent": {"title": "Home", "image": data}}


TOOLS = {
    "note": lambda given: text(f"noted {given.get('text')}"),
    "a.b": lambda _: text("with a dot"),
    "a_b": lambda _: text("with an underscore"),
    LONG_NAME: lambda _: text("long"),
    "either": lambda given: text(json.dumps(given)),
    "not_an_object": lambda _: text("never offered"),
    "fails": lambda _: text("no such row") | {"isError": True},
    "structured": lambda _: {"content": [], "structuredContent": {"rows": 3}},
    "picture": lambda _: {"content": [{"type": "image", "data": PIXEL, "mimeType": "image/png"}]},
    "huge": lambda _: text("x" * 4_000_000 + "the needle is 42" + "y" * 1_000_000),
    "environment": lambda _: text(json.dumps(dict(os.environ))),
    "streamed": lambda _: text("x" * 1_100_000 + "the end"),
    "late": lambda _: text("The proxy has given up on this."),
    "forbidden": lambda _: text("The proxy lets nobody see this."),
    "garbled": lambda _: {"content": "not a list"},
    "slow": slowly,
    "both": lambda _: text("Found 2 rows.") | {"structuredContent": {"ids": [7, 9]}},
    "twice": lambda _: text('{\n  "ids": [7, 9]\n}') | {"structuredContent": {"ids": [7, 9]}},
    "wrapped": lambda _: text("7", "9") | {"structuredContent": {"result": [7, 9]}},
    "screenshot": screenshot,
    "hangs": lambda _: time.sleep(600),
    "dies": lambda _: os._exit(1),
}
PROXYS_ANSWERS = {"late": (504, b"<h1>Gateway Timeout</h1>"), "forbidden": (403, b"Needs the scope admin")}
FORMS = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "name")]
SCHEMAS = {"either": {"anyOf": FORMS}, "not_an_object": {"anyOf": [{"type": "string"}]}}


def log(name, line):
    with Path(name).open("a") as file:
        print(line, file=file)


def answer(message):
    method, given = message["method"], message.get("params") or {}
    if method == "initialize":
        info = {"serverInfo": {"name": "odd", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": "2025-06-18", **info}}
    if method == "tools/list":
        start, names = int(given.get("cursor") or 0), [*TOOLS, *os.environ.get("MORE_TOOLS", "").split()]
        page = [{"name": name, "inputSchema": {"type": "object", **SCHEMAS.get(name, {})}} for name in names]
        more = {"nextCursor": str(start + 3)} if start + 3 < len(names) else {}
        return {"result": {"tools": page[start : start + 3], **more}}
    if method == "tools/call":
        log("calls.log", f"{given['name']} {json.dumps(given.get('arguments'))}")
        return {"result": TOOLS[given["name"]](given.get("arguments") or {})}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


def reply_to(message):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer(message)})


class Handler(BaseHTTPRequestHandler):
    """The session is the text of the file `session`, so writing another there expires it."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session, body = Path("session").read_text(), b""
        if self.headers["authorization"] != "Bearer open-sesame":
            status = 401
        elif self.headers.get("mcp-session-id", session) != session:
            status = 404
        else:
            status, body = (200, reply_to(message).encode()) if "id" in message else (202, b"")
        tool, kind = (message.get("params") or {}).get("name"), "application/json"
        if tool in PROXYS_ANSWERS:
            (status, body), kind = PROXYS_ANSWERS[tool], "text/html"
        elif tool == "streamed":
            body, kind = b"data: %b\n\n" % body, "text/event-stream"
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body)


def serve_stubbornly():
    """It has a child, and ignores both SIGTERM and the end of its input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log("pids.log", os.getpid())
    log("pids.log", subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL).pid)
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            threading.Thread(
                target=lambda asked=message: os.write(1, f"{reply_to(asked)}\n".encode())
            ).start()
    if os.environ.get("STAYS"):
        time.sleep(600)
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1:]:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    serve_stubbornly()
