"""What each provider's docs say that it refuses. Each function yields the reasons for a 400."""

import base64
import hashlib
import io
import json
import re

from PIL import Image
from providers.sdk_types import BODIES, misfit


def unmarked(value):
    if isinstance(value, dict):
        marks = ("cache_control", "prompt_cache_breakpoint")
        return {key: unmarked(each) for key, each in value.items() if key not in marks}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


def digest(*parts):
    return hashlib.sha256(json.dumps(unmarked(list(parts)), sort_keys=True).encode()).hexdigest()


def signature(body, before=None):
    """Claude binds its thinking to all that came before it. OpenAI binds its own to the model."""
    earlier = body.get("messages", [])[:before]
    return digest(body["model"], body.get("system"), body.get("tools") if earlier else None, earlier)


def of_request(request):
    body, model = request.body, request.model
    known = {**body, "stream": True}
    if request.headers.get("anthropic-version") == "2023-06-01":
        known.pop("temperature", None)  # Only this version of the API takes it, and only on older models.
    if "/" in model:  # Only OpenRouter names models so, and only it has these fields.
        known.pop("plugins", None)
        known.pop("provider", None)
    if model.startswith("deepseek"):
        known["messages"] = [
            {key: each for key, each in message.items() if key != "reasoning_content"}
            for message in body["messages"]
        ]
    if place := misfit(known, BODIES[request.protocol]):
        yield f"Invalid value or unknown parameter: '{place}'."
        return
    yield from _unpaired_calls(request.messages)
    yield from _of_tools([tool.get("function", tool) for tool in body.get("tools", ())])
    yield from {"chat": _of_chat, "responses": _of_responses, "messages": _of_messages}[request.protocol](
        body
    )
    if request.protocol == "messages" and "anthropic-version" not in request.headers:
        yield "anthropic-version: header is required"


def too_long(protocol, tokens, context):
    """Responses does not say what the limit is."""
    message = {
        "chat": f"This model's maximum context length is {context} tokens. Your messages resulted in {tokens} tokens.",
        "responses": "Your input exceeds the context window of this model. Please adjust your input and try again.",
        "messages": f"prompt is too long: {tokens} tokens > {context} maximum",
    }[protocol]
    code = {} if protocol == "messages" else {"code": "context_length_exceeded"}
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message, **code}}


def _of_tools(tools):
    if len({tool["name"] for tool in tools}) < len(tools):
        yield "Tool names must be unique."
    for tool in tools:
        if not re.fullmatch(r"[\w-]{1,64}", tool["name"], re.ASCII):
            yield "Invalid tool name: it must match '^[a-zA-Z0-9_-]{1,64}$'."
        schema = tool.get("parameters") or tool.get("input_schema") or {"type": "object"}
        if schema.get("type") != "object" or {"anyOf", "oneOf", "allOf"} & set(schema):
            yield "A tool's schema must have type 'object', and no anyOf, oneOf or allOf at the top level."


def _unpaired_calls(messages):
    waiting, seen = [], []
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool" and message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        elif message["role"] == "tool" or waiting:
            yield "Each tool call must be followed by its result, and each result must follow its call."
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            seen += waiting
    if len(set(seen)) < len(seen):
        yield "Tool call ids must be unique."


def _of_gpt(body, effort):
    is_new = body["model"].startswith("gpt-6")
    if is_new and "temperature" in body and effort != "none":
        yield "Unsupported parameter: 'temperature' is not supported with this model."
    if not is_new and "prompt_cache_" in json.dumps(body):
        yield "prompt_cache_options is not supported on this model."
    if body["model"].startswith("gpt-4") and effort:
        yield "Unsupported parameter: 'reasoning.effort' is not supported with this model."


def _of_chat(body):
    effort = body.get("reasoning_effort")
    yield from _of_gpt(body, effort)
    if body["model"].startswith("gpt-6") and body.get("tools") and effort != "none":
        yield (
            f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    for message in body["messages"]:
        for call in message.get("tool_calls", ()):
            if len(call["id"]) > 40:
                yield "Invalid tool call id: string too long."
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                yield "invalid tool call arguments"
            if body["model"].startswith("deepseek") and "reasoning_content" not in message:
                yield "The `reasoning_content` in the thinking mode must be passed back to the API."


def _of_responses(body):
    yield from _of_gpt(body, body.get("reasoning", {}).get("effort"))
    if body.get("max_output_tokens", 16) < 16:
        yield "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
    has_reasoned = False
    for item in [] if isinstance(body["input"], str) else body["input"]:
        if item.get("type") == "reasoning":
            has_reasoned = True
            if item.get("encrypted_content") != signature(body):
                yield f"The encrypted content for item {item['id']} could not be verified."
        elif "id" not in item:
            has_reasoned = False
        elif not has_reasoned:
            yield f"Item '{item['id']}' was provided without its required 'reasoning' item."
        if len(item.get("call_id", "")) > 64:
            yield "Invalid 'call_id': string too long."


def images_in(body):
    """Each image of a request on Messages, with its source."""
    blocks = (
        block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"]
    )
    sources = [block["source"] for block in blocks if block["type"] == "image" and "data" in block["source"]]
    return [(Image.open(io.BytesIO(base64.b64decode(source["data"]))), source) for source in sources]


def _of_images(images):
    longest = 2000 if len(images) > 20 else 8000
    for image, source in images:
        if max(image.size) > longest:
            yield f"At least one of the image dimensions exceed max allowed size: {longest} pixels"
        if len(source["data"]) > 5 * 2**20:
            yield "image exceeds 5 MB maximum"
        if image.get_format_mimetype() != source["media_type"]:
            yield "Image does not match the provided media type"


def _of_messages(body):
    yield from _of_images(images_in(body))
    is_old, thinking = "-4-5" in body["model"], body.get("thinking", {})
    if thinking.get("type") in (("adaptive",) if is_old else ("enabled", "disabled")):
        yield f'"thinking.type.{thinking["type"]}" is not supported for this model.'
    if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`, which must be 1024 or more."
    if body["max_tokens"] > (most := 64_000 if is_old else 128_000):
        yield f"max_tokens: {body['max_tokens']} > {most}, which is the maximum allowed number of output tokens"
    if "temperature" in body and (thinking.get("type") == "enabled" or not is_old):
        yield "`temperature` is deprecated for this model."
    if (marks := json.dumps(body).count('"cache_control":')) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."
    if body["messages"][-1]["role"] != "user":
        yield "This model does not support assistant message prefill."
    for position, message in enumerate(body["messages"]):
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "text" and not block["text"].strip():
                yield "text content blocks must contain non-whitespace text"
            if block["type"] == "tool_use" and not re.fullmatch(r"[\w-]+", block["id"], re.ASCII):
                yield "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
            if block["type"] == "tool_use" and not body.get("tools"):
                yield "Requests which include `tool_use` or `tool_result` blocks must define `tools`."
            if block["type"] == "thinking" and block["signature"] != signature(body, position):
                yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
