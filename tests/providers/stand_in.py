"""A provider on loopback that refuses, caches and bills by its docs, and keeps its own bill."""

import base64
import io
import json
import math
from dataclasses import replace
from decimal import Decimal

from PIL import Image
from providers import refusals
from pypdf import PdfReader

from rondel.testing import Reply, ScriptedModel

MODELS = {
    "chat": "chat/deepseek-chat",
    "responses": "responses/gpt-6-luna",
    "messages": "messages/claude-sonnet-5-5",
}
# Dollars for a million tokens: fresh, read from the cache, written to it, and out.
PRICES = {
    "deepseek-chat": ("0.28", "0.028", "0.28", "0.42"),
    "gpt-6-luna": ("0.1", "0.01", "0.125", "0.5"),
    "claude-sonnet-5-5": ("2", "0.1", "2.5", "10"),
    "claude-haiku-4-5": ("1", "0.1", "1.25", "5"),
}
LEAST_CACHED = 1024
LOOKS_BACK = {"messages": 20, "responses": 0}
TOOL_PROMPT = 500


def config_for(url):
    """A provider named for each protocol."""
    tables = (f'[providers.{name}]\nbase_url = "{url}"\nprotocol = "{name}"\n' for name in MODELS)
    return "".join(tables) + '[prices."deepseek-chat"]\ninput = 0.28\ncached_input = 0.028\noutput = 0.42\n'


class StandIn(ScriptedModel):
    def __init__(self):
        super().__init__()
        self.refused, self.usd, self.uncached_usd, self._cached = [], 0, 0, set()
        self.context, self.too_long = None, []

    def _reply_to(self, request):
        if reason := next(refusals.of_request(request), None):
            self.refused.append(reason)
            error = {"type": "invalid_request_error", "message": reason}
            return Reply(status=400, body={"type": "error", "error": error})
        if self.context and (tokens := _prompt_tokens(request)) > self.context:
            self.too_long.append(request)
            return Reply(status=400, body=refusals.too_long(request.protocol, tokens, self.context))
        reply = super()._reply_to(request)
        if "reasoning_content" in reply.delta and request.protocol != "chat":
            reply = replace(reply, delta={**reply.delta, "signature": refusals.signature(request.body)})
        if reply.status != 200 or reply.body or reply.usage != "counted":
            return reply
        total, read, written = self._through_the_cache(request)
        thought = len(reply.delta.get("reasoning_content", "")) // 4
        out = math.ceil(len(reply.text) / 4) + thought + 10 * len(reply.tool_calls) or 1
        rates = [Decimal(rate) / 10**6 for rate in PRICES.get(request.model, "0000")]
        counts = (total - read - written, read, written, out)
        self.usd += sum(rate * count for rate, count in zip(rates, counts, strict=True))
        self.uncached_usd += rates[0] * total + rates[3] * out
        usage = {
            "prompt_tokens": total,
            "completion_tokens": out,
            "total_tokens": total + out,
            "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }
        return replace(reply, usage=usage)

    def _through_the_cache(self, request):
        """All the tokens, those read from the cache, and those written to it."""
        body, prefixes, marks = request.body, [], []
        key = refusals.digest(
            request.model, body.get("tools"), body.get("thinking"), body.get("output_config")
        )
        total = _tool_tokens(body)
        for role, block in _blocks(body):
            if "cache_control" in block or "prompt_cache_breakpoint" in block:
                marks.append(len(prefixes))
            key, total = refusals.digest(key, role, block), total + _tokens(block, request.protocol)
            prefixes.append((total, key))
        if request.model.startswith("gpt-6") and "prompt_cache_options" not in body:
            marks.append(len(prefixes) - 1)  # OpenAI writes a cache unasked.
        back = LOOKS_BACK.get(request.protocol, 0)
        near = [prefix for mark in marks for prefix in prefixes[max(0, mark - back) : mark + 1]]
        read = max((size for size, key in near if key in self._cached), default=0)
        new = [prefixes[mark] for mark in marks if prefixes[mark][0] >= LEAST_CACHED]
        self._cached |= {key for _, key in new}
        return total, read, max((size - read for size, _ in new if size > read), default=0)


def _tool_tokens(body):
    return TOOL_PROMPT + len(json.dumps(body["tools"])) // 4 if body.get("tools") else 0


def _prompt_tokens(request):
    blocks = (_tokens(block, request.protocol) for _, block in _blocks(request.body))
    return _tool_tokens(request.body) + sum(blocks)


def _blocks(body):
    given = body.get("messages") or body["input"]
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for message in [{"role": "system", "content": body.get("system", [])}, *messages]:
        content = message.get("content", message.get("output"))
        blocks = content if isinstance(content, list) else [{"text": content} if content else message]
        blocks = [*blocks, *message.get("tool_calls", ())] if content else blocks
        yield from ((message.get("role"), block) for block in blocks)


def _tokens(block, protocol):
    """Four characters make a token. An image is billed by its pixels, and a PDF by its pages."""
    held = block.get("source") or block.get("file") or block.get("image_url") or block
    encoded = held if isinstance(held, str) else held.get("data") or held.get("file_data") or held.get("url")
    if not encoded:
        return math.ceil(len(block.get("text") or json.dumps(refusals.unmarked(block))) / 4)
    data = base64.b64decode(encoded.rpartition(",")[2], validate=True)
    if data.startswith(b"%PDF"):
        return 2300 * len(PdfReader(io.BytesIO(data)).pages)
    width, height = Image.open(io.BytesIO(data)).size
    if protocol == "messages":
        return min(math.ceil(width / 28) * math.ceil(height / 28), 4784)
    return math.ceil(math.ceil(width / 32) * math.ceil(height / 32) * 1.2)
