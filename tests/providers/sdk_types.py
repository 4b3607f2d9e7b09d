"""Checks a request's body against the types that its maker's SDK declares, unknown fields included."""

import functools
import types
import typing

import typing_extensions as extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

BODIES = {
    "chat": CompletionCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "messages": MessageCreateParamsStreaming,
}
_hints = functools.cache(functools.partial(extensions.get_type_hints, include_extras=True))


def misfit(value, kind, at="body"):
    """None if it fits. Otherwise where it does not."""
    origin, inner = extensions.get_origin(kind), extensions.get_args(kind)
    if hasattr(kind, "__value__"):
        return misfit(value, kind.__value__, at)
    if origin in (extensions.Required, extensions.NotRequired, extensions.Annotated):
        return misfit(value, inner[0], at)
    if origin in (typing.Union, types.UnionType):
        found = [misfit(value, each, at) for each in inner]
        return max(found, key=lambda place: place.count(".")) if all(found) else None
    if origin in (typing.Literal, extensions.Literal):
        return None if value in inner else at
    if extensions.is_typeddict(kind):
        return _misfit_of_fields(value, _hints(kind), at) if isinstance(value, dict) else at
    if origin is dict:
        return None if isinstance(value, dict) else at
    if origin:
        if not isinstance(value, list):
            return at
        return next(filter(None, (misfit(each, inner[0], f"{at}.{n}") for n, each in enumerate(value))), None)
    return None if kind is typing.Any or isinstance(value, int | float if kind is float else kind) else at


def _misfit_of_fields(value, hints, at):
    required = {name for name, hint in hints.items() if extensions.get_origin(hint) is extensions.Required}
    if odd := (value.keys() - hints.keys()) | (required - value.keys()):
        return f"{at}.{min(odd)}"
    return next(
        filter(None, (misfit(each, hints[name], f"{at}.{name}") for name, each in value.items())), None
    )
