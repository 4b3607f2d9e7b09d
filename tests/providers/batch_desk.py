"""A provider on loopback with OpenAI's and Anthropic's batch APIs. It refuses what their docs say is refused."""

import email.parser
import email.policy
import itertools
import json
import random
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from providers.stand_in import StandIn

from rondel.testing import Reply, Request
from rondel.testing._server import _send_whole
from rondel.testing._writing import WRITERS

MODELS = {
    "chat": "chat/gpt-6-luna",
    "responses": "responses/gpt-6-luna",
    "messages": "messages/claude-sonnet-5-5",
}
ENDPOINTS = {"/v1/chat/completions": "chat", "/v1/responses": "responses"}
ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


def config_for(url):
    return "".join(
        f'[providers.{name}]\nbase_url = "{url}"\nprotocol = "{name}"\nbatches = true\n' for name in MODELS
    )


@dataclass
class Plan:
    """How a batch goes."""

    seconds: float = 0
    """When it ends by itself. With infinity it ends only when it is cancelled."""
    share: float = 1
    """How much of it is run, before it expires or is cancelled."""


@dataclass
class Batch:
    id: str
    protocol: str
    lines: list
    headers: dict
    plan: Plan
    about: dict = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    status: str = "in_progress"
    results: list = field(default_factory=list)
    """The id, the status and the body of each. A status of None is a request that was not run."""


class RefusedError(Exception):
    pass


class BatchDesk(StandIn):
    def __init__(self):
        super().__init__()
        self.batches, self.files, self.deleted, self.batched = {}, {}, set(), []
        self.plan: Callable[[Batch], Plan] = lambda batch: Plan()
        self.before: Callable[[str], Reply | None] = lambda what: None
        """Given `upload`, `create`, `look` and so on, may give the reply in their place."""
        self.loses_reply: Callable[[str], bool] = lambda what: False
        self.most_queued = None
        self._numbers = itertools.count(1)

    @property
    def left_behind(self):
        kept = [
            batch.id
            for batch in self.batches.values()
            if batch.protocol == "messages" and batch.id not in self.deleted
        ]
        return [*self.files, *kept]

    async def _respond(self, line, headers, body, reader, writer):
        method, target, _ = line.split()
        path = target.partition("?")[0].removeprefix("/v1").removeprefix("/v1")
        routes = {
            "POST /files": self._upload,
            "GET /files": self._list_files,
            "GET /files/(.+)/content": self._content,
            "DELETE /files/(.+)": self._delete_file,
            "POST (/messages)?/batches": self._create,
            "GET (/messages)?/batches": self._list,
            "POST (?:/messages)?/batches/(.+)/cancel": self._cancel,
            "GET /messages/batches/(.+)/results": self._results,
            "GET (?:/messages)?/batches/(.+)": self._look,
            "DELETE /messages/batches/(.+)": self._delete,
        }
        for pattern, serve in routes.items():
            if found := re.fullmatch(pattern, f"{method} {path}"):
                what = serve.__name__.lstrip("_")
                try:
                    reply = self.before(what) or Reply(
                        body=serve(*found.groups(), headers=headers, body=body)
                    )
                except RefusedError as refused:
                    reply = Reply.error(*refused.args)
                if self.loses_reply(what):
                    raise ConnectionResetError
                return _send_whole(writer, reply)
        return await super()._respond(line, headers, body, reader, writer)

    def _upload(self, headers, body):
        form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
            f"content-type: {headers['content-type']}\r\n\r\n".encode() + body
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.iter_parts()}
        if parts["purpose"].get_payload() != "batch" or not parts["file"].get_filename().endswith(".jsonl"):
            raise RefusedError(400, "Invalid file format for Batch API. Must be .jsonl")
        return self._store(
            parts["file"].get_filename(), "batch", parts["file"].get_payload(decode=True).decode()
        )

    def _store(self, name, purpose, text):
        about = {
            "id": f"file-{next(self._numbers)}",
            "object": "file",
            "filename": name,
            "purpose": purpose,
            "created_at": int(time.time()),
        }
        self.files[about["id"]] = about, text
        return about

    def _list_files(self, **_):
        return {
            "data": [about for about, _ in reversed(self.files.values()) if about["purpose"] == "batch"],
            "has_more": False,
        }

    def _content(self, file_id, **_):
        if file_id not in self.files:
            raise RefusedError(404, f"No such File object: {file_id}")
        return self.files[file_id][1]

    def _delete_file(self, file_id, **_):
        self._content(file_id)
        del self.files[file_id]
        return {"id": file_id, "deleted": True}

    def _create(self, is_anthropic, headers, body):
        asked, name = json.loads(body), f"batch_{secrets.token_hex(6)}"
        if is_anthropic:
            lines = [(each["custom_id"], each["params"]) for each in asked["requests"]]
            ids = {each for each, _ in lines if re.fullmatch("[a-zA-Z0-9_-]{1,64}", each)}
            if not 0 < len(ids) == len(lines) <= 100_000 or "anthropic-version" not in headers:
                raise RefusedError(400, "requests: each needs a valid custom_id of its own")
            batch = Batch(name, "messages", lines, headers, Plan())
        else:
            if (
                asked["endpoint"] not in ENDPOINTS
                or asked["completion_window"] != "24h"
                or asked["input_file_id"] not in self.files
            ):
                raise RefusedError(400, "Invalid endpoint, completion_window or input_file_id.")
            rows = [json.loads(each) for each in self._content(asked["input_file_id"]).split("\n") if each]
            batch = Batch(
                name,
                ENDPOINTS[asked["endpoint"]],
                [(row["custom_id"], row["body"]) for row in rows],
                headers,
                Plan(),
                asked,
            )
            if code := self._fault_of(rows, asked):
                batch.status, batch.about["errors"] = (
                    "failed",
                    {"data": [{"code": code, "message": f"It has: {code}."}]},
                )
        batch.plan, self.batches[name] = self.plan(batch), batch
        return self._shown(batch)

    def _fault_of(self, rows, asked):
        queued = len(rows) + sum(
            len(each.lines) for each in self.batches.values() if each.status == "in_progress"
        )
        faults = {
            "empty_file": not rows,
            "too_many_requests": len(rows) > 50_000,
            "duplicate_custom_id": len({row["custom_id"] for row in rows}) < len(rows),
            "mismatched_model": len({row["body"]["model"] for row in rows}) > 1,
            "invalid_url": any((row["method"], row["url"]) != ("POST", asked["endpoint"]) for row in rows),
            "token_limit_exceeded": self.most_queued and queued > self.most_queued,
        }
        return next((code for code, holds in faults.items() if holds), None)

    def _list(self, is_anthropic, **_):
        ours = (
            each
            for each in reversed(self.batches.values())
            if (each.protocol == "messages") == bool(is_anthropic)
        )
        return {
            "data": [self._look(each.id) for each in ours if each.id not in self.deleted],
            "has_more": False,
        }

    def _look(self, name, **_):
        if name not in self.batches or name in self.deleted:
            raise RefusedError(404, f"No batch found with id {name}.")
        batch = self.batches[name]
        if batch.status == "cancelling":
            self._end(batch, "cancelled")
        elif batch.status == "in_progress" and time.time() >= batch.created_at + batch.plan.seconds:
            self._end(batch, "completed" if batch.plan.share == 1 else "expired")
        return self._shown(batch)

    def _cancel(self, name, **_):
        if (batch := self.batches[name]).status not in ("in_progress", "cancelling"):
            raise RefusedError(400 if batch.protocol == "messages" else 409, "It has already ended.")
        batch.status = "cancelling"
        return self._shown(batch)

    def _delete(self, name, **_):
        if self._look(name)["processing_status"] != "ended":
            raise RefusedError(400, "A batch that is in progress cannot be deleted.")
        self.deleted.add(name)
        return {"id": name, "type": "message_batch_deleted"}

    def _end(self, batch, status):
        batch.status, run = status, round(len(batch.lines) * batch.plan.share)
        batch.results = [
            (name, *(self._run(batch, body) if place < run else (None, None)))
            for place, (name, body) in enumerate(batch.lines)
        ]
        random.Random(len(batch.lines)).shuffle(batch.results)
        if batch.protocol == "messages":
            return
        for key, wanted in (("output_file_id", True), ("error_file_id", False)):
            rows = [
                {
                    "custom_id": name,
                    "response": code and {"status_code": code, "body": body},
                    "error": None if code else {"code": f"batch_{status}"},
                }
                for name, code, body in batch.results
                if (code == 200) == wanted
            ]
            batch.about[key] = (
                self._store("results.jsonl", "batch_output", _as_lines(rows))["id"] if rows else None
            )

    def _run(self, batch, body):
        if body.keys() & {"stream", "stream_options"}:
            return 400, {"error": {"message": "Streaming is not supported in a batch."}}
        request, before = (
            Request(number=len(self.requests) + 1, body=body, headers=batch.headers, protocol=batch.protocol),
            self.usd,
        )
        self.requests.append(request)
        self.batched.append(request)
        reply = self._reply_to(request)
        self.usd -= (self.usd - before) / 2
        if reply.status != 200:
            return reply.status, reply.body
        whole = WRITERS[batch.protocol](request, reply).whole()
        if batch.protocol == "messages":
            whole["usage"]["service_tier"] = "batch"
        return 200, whole

    def _results(self, name, **_):
        if self._look(name)["processing_status"] != "ended":
            raise RefusedError(400, "It has not ended.")
        return _as_lines(
            {"custom_id": each[0], "result": _anthropic_result(self.batches[name], *each[1:])}
            for each in self.batches[name].results
        )

    def _shown(self, batch):
        if batch.protocol != "messages":
            done = sum(code == 200 for _, code, _ in batch.results)
            counts = {"total": len(batch.lines), "completed": done, "failed": len(batch.results) - done}
            return {
                "id": batch.id,
                "status": batch.status,
                "created_at": int(batch.created_at),
                "request_counts": counts,
                **batch.about,
            }
        kinds = [_anthropic_result(batch, *each[1:])["type"] for each in batch.results]
        counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": batch.id,
            "processing_status": {"in_progress": "in_progress", "cancelling": "canceling"}.get(
                batch.status, "ended"
            ),
            "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
            "request_counts": counts | {"processing": len(batch.lines) - len(kinds)},
        }


def _anthropic_result(batch, code, body):
    if code is None:
        return {"type": "canceled" if batch.status == "cancelled" else "expired"}
    if code == 200:
        return {"type": "succeeded", "message": body}
    error = {"type": ERROR_TYPES.get(code, "api_error"), "message": body["error"]["message"]}
    return {"type": "errored", "error": {"type": "error", "error": error}}


def _as_lines(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
