"""A program's request: what makes it the same as another, and what is sent on for it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rondel_activities.gateway.server import Incoming
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.embeddings import Embeddings
from rondel_activities.protocols.fields import LIMIT_NAMES, Body, limit_name
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.request import stated_limit
from rondel_core.config.providers import ModelRoute
from rondel_core.config.settings import ProtocolName
from rondel_core.messages.as_chat import as_chat
from rondel_core.messages.conversation import Entry, append_entry
from rondel_core.messages.refs import NewValues
from rondel_core.text import as_text

BILLED: dict[str, ProtocolName] = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "/embeddings": "chat",
}
FREE: dict[str, ProtocolName] = {"/messages/count_tokens": "messages", "/responses/input_tokens": "responses"}
_WITHOUT_MEANING = {"prompt_cache_key", "metadata", "client_metadata", "user", "safety_identifier"}
_CONVERSATION = {"messages", "input", "system", "instructions"}


@dataclass
class ProgramRequest:
    incoming: Incoming
    body: Body

    @property
    def protocol(self) -> ProtocolName:
        return BILLED[self.incoming.path]

    @property
    def is_embedding(self) -> bool:
        return self.incoming.path == "/embeddings"

    @cached_property
    def items(self) -> list[Any]:
        """The request's messages, without the ids that some clients make up for them."""
        given = self.body.get("messages", self.body.get("input"))
        return [
            {key: part for key, part in item.items() if key != "id" or "type" not in item or len(item) == 2}
            if isinstance(item, dict)
            else item
            for item in (given if isinstance(given, list) else [given])
        ]

    @cached_property
    def settings(self) -> Body:
        return {key: part for key, part in self.body.items() if key not in _WITHOUT_MEANING | _CONVERSATION}

    @property
    def preamble(self) -> Any:
        return self.body.get("system", self.body.get("instructions"))

    @cached_property
    def digest(self) -> str:
        canonical = json.dumps([self.incoming.path, self.settings, self.preamble, self.items], sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:24]

    @property
    def is_sdk_retry(self) -> bool:
        return self.incoming.headers.get("x-stainless-retry-count", "0") != "0"

    @property
    def lacks_usage(self) -> bool:
        """Whether the request asks for a Chat Completions stream without asking for its token count."""
        options = self.body.get("stream_options") or {}
        return self.protocol == "chat" and bool(self.body.get("stream")) and not options.get("include_usage")

    @cached_property
    def entries(self) -> list[Entry]:
        """The request's messages as conversation entries, for the transcript and for comparing it with a
        record.
        """
        try:
            messages = [] if self.is_embedding else as_chat(self.protocol, self.body)
            found = [
                Entry(
                    str(each["role"]),
                    each.get("content") or "",
                    tool_calls=each.get("tool_calls") or (),
                    tool_call_id=each.get("tool_call_id"),
                )
                for each in messages
            ]
        except (KeyError, TypeError, AttributeError):
            found = []
        return found or [Entry("user", as_text(self.items))]

    def store(self, values: NewValues) -> str:
        """Add the request to `values`, and give its key.

        It is stored like a turn's request, so that the requests of one conversation share their earlier
        messages.
        """
        head = None
        for entry in self.entries:
            head = append_entry(values, head, entry)
        return values.add(
            {"system": None, "thread": head, "party": None, "settings": values.add(self.settings)}
        )

    @property
    def completion(self) -> type[Completion]:
        return Embeddings if self.is_embedding else PROTOCOLS[self.protocol].completion

    def body_to_send(self, route: ModelRoute, quirks: Set[str], limit: int | None) -> Body:
        body: dict[str, Any] = self.body | {"model": route.model}
        if self.lacks_usage and "stream_options" not in quirks:
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
        if limit and not self.is_embedding:
            usual = {"responses": "max_output_tokens", "messages": "max_tokens"}.get(self.protocol)
            names = [name for name in LIMIT_NAMES if body.get(name)] or [usual or limit_name(route, quirks)]
            body |= {name: min(limit, stated_limit({name: body.get(name)}) or limit) for name in names}
        return body
