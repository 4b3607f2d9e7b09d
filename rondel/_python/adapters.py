"""Wrapping users' ordinary Python callables as functions and tools that the engine can call."""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from rondel._portal import Portal
from rondel._python.foreign import check_unsupported
from rondel._python.recording import recorded_when_durable
from rondel_core.errors import InputError, StepError
from rondel_core.functions import CURRENT, Function, Invocation, Returned
from rondel_core.registry import REGISTRY
from rondel_core.text import excerpt

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Decorated = TypeVar("Decorated", bound=Callable[..., Any])
ApprovalMode = Literal["always_require", "never_require"]

caller_loops: dict[str, asyncio.AbstractEventLoop] = {}
"""By run id, the event loop of the user's code that is awaiting that run."""


def settled(result: Any) -> Any:
    """Return the result of a user's callable, first waiting for it if it is awaitable.

    The awaitable runs on the event loop that awaits the run, where the user's own clients and locks belong.
    If there is no such loop, it runs on a spare loop. It never runs on the engine's loop.
    """
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> tuple[Any, SystemExit | None]:
        try:
            return await awaitable, None
        # Raised inside a task, SystemExit would stop the event loop, so it is passed back as a value.
        except SystemExit as leaving:
            return None, leaving

    invocation = CURRENT.get()
    callers_loop = invocation and caller_loops.get(invocation.run_id)
    future = asyncio.run_coroutine_threadsafe(wait(result), callers_loop or _spare_portal().loop)
    if invocation:
        invocation.when_abandoned(future.cancel)
    value, leaving = future.result()
    if leaving:
        raise leaving
    return value


@functools.cache
def _spare_portal() -> Portal:
    return Portal()


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def call_with_known(function: Callable[..., Any], **known: Any) -> Any:
    """Call `function` with only the keywords in `known` that it accepts, so that it needs no `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return settled(
        function(**{name: value for name, value in known.items() if takes_all or name in parameters})
    )


def idempotency_key() -> str:
    """Inside a function step or a tool: a key that is the same if a crash makes this call run again.

    Pass it to whatever must not happen twice, such as a payment API or a unique column.
    """
    if (invocation := CURRENT.get()) is None:
        raise InputError("idempotency_key() works only inside a step or a tool that Rondel is running.")
    return invocation.key


def workspace() -> Path:
    """The folder of the private copy in which a function works, in a flow or an `optimize` with `repo`."""
    if (invocation := CURRENT.get()) is None or invocation.workspace is None:
        raise InputError(
            "workspace() works only in a function or a tool inside a flow or an `optimize` with `repo`."
        )
    return invocation.workspace


@dataclass(frozen=True)
class FunctionCall:
    """A model's request to run a tool."""

    name: str
    arguments: dict[str, Any]

    def parse_arguments(self) -> dict[str, Any]:
        """Agent Framework's way to read `arguments`."""
        return self.arguments


class Tool(Generic[Parameters, Result]):
    """A typed function that a model may call. Python code can still call it like the original function."""

    def __init__(
        self,
        function: Callable[Parameters, Result],
        name: str | None = None,
        description: str | None = None,
        approval_mode: ApprovalMode = "never_require",
    ) -> None:
        if approval_mode not in ("always_require", "never_require"):
            raise InputError(f"`approval_mode` is always_require or never_require, not {approval_mode!r}.")
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name or name_of(function)
        self.description = description or inspect.getdoc(function) or ""
        self.approval_mode = approval_mode

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self.function(*args, **kwargs)

    def __get__(self, owner: object, kind: type | None = None) -> Tool[..., Result]:
        """Bind the function to its instance, so that `@tool` works on a method."""
        bound = self.function if owner is None else self.function.__get__(owner)
        return Tool(bound, self.name, self.description, self.approval_mode)


@overload
def tool(function: Callable[Parameters, Result], /) -> Tool[Parameters, Result]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, approval_mode: ApprovalMode = "never_require"
) -> Callable[[Callable[Parameters, Result]], Tool[Parameters, Result]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Mark a function as a tool, for agents and for `tools:` in flow files."""

    own = {name: options.pop(name) for name in ("name", "description", "approval_mode") if name in options}
    check_unsupported("A tool", options)

    def mark(function: Callable[..., Any]) -> Tool[..., Any]:
        marked = Tool(function, **own)
        if "." not in getattr(function, "__qualname__", "").rpartition("<locals>.")[2]:
            REGISTRY.mark(marked.name, keyword_function(marked), _module_of(function))
        return marked

    return mark if function is None else mark(function)


@overload
def function(target: Decorated, /) -> Decorated: ...
@overload
def function(*, name: str | None = None) -> Callable[[Decorated], Decorated]: ...
def function(target: Any = None, /, *, name: str | None = None) -> Any:
    """Let flow files use a function by name: in `call:`, in `until: {call: ...}` and in `tools:`.

    Inside a durable function, a call of it is recorded, and is not made again after a crash.
    """

    def mark(target: Any) -> Any:
        marked = as_tool(target)
        REGISTRY.mark(name or marked.name, keyword_function(marked), _module_of(target))
        return recorded_when_durable(target, name or marked.name)

    return mark if target is None else mark(target)


def _module_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", None) or "__main__")


def as_tool(given: Any) -> Tool[..., Any]:
    if not callable(given):
        raise InputError(f"A tool must be a function, not {given!r}.")
    return given if isinstance(given, Tool) else Tool(given)


def keyword_function(
    marked: Tool[..., Any], auto_approvals: Sequence[Callable[[FunctionCall], Any]] = ()
) -> Function:
    """Wrap a tool as an engine `Function` that checks and converts its arguments by the tool's type hints."""
    arguments = functools.cache(lambda: _arguments_model(marked))

    def checked(invocation: Invocation) -> dict[str, Any]:
        try:
            model = arguments().model_validate(invocation.arguments)
        except ValidationError as error:
            raise ValueError(f"the arguments of `{marked.name}` are wrong: {faults_of(error)}") from None
        fields = type(model).model_fields
        given = {
            str(fields[key].alias): getattr(model, key) for key in fields if key in model.model_fields_set
        }
        return given | (model.model_extra or {})

    def call(invocation: Invocation) -> Returned:
        value = settled(marked.function(**checked(invocation)))
        if not invocation.is_check:
            return Returned(value)
        if isinstance(value, str) and value:
            raise TypeError(
                f"A check must return True, False or (ok, feedback), but it returned the text {excerpt(value)!r}."
            )
        passed, feedback = verdict_of(value)
        return Returned(value, passed=passed, feedback=feedback)

    def needs_approval(invocation: Invocation) -> bool:
        try:
            checked(invocation)
        except ValueError:
            # A call with wrong arguments never runs, and the model gets the error. So it needs no approval.
            return False
        return not any(
            settled(rule(FunctionCall(marked.name, invocation.arguments))) for rule in auto_approvals
        )

    def describe() -> dict[str, Any]:
        try:
            return {"description": marked.description, "parameters": arguments().model_json_schema()}
        except Exception as error:
            raise StepError(
                f"The tool `{marked.name}` cannot be described to a model: {error}", code="BAD_TOOL"
            ) from None

    made = Function(call, describe)
    return replace(made, needs_approval=needs_approval) if marked.approval_mode == "always_require" else made


def faults_of(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['msg']}" for each in error.errors()[:5]
    )


def identifier(text: str, fallback: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_")[:60]
    return name if name.isidentifier() else f"{fallback}_{name}".rstrip("_") if name.isascii() else fallback


def _arguments_model(marked: Tool[..., Any]) -> type[BaseModel]:
    target = marked.function
    parameters = inspect.signature(target).parameters.values()
    try:
        hints = get_type_hints(getattr(target, "func", target), include_extras=True)
    except (NameError, TypeError):
        hints = {each.name: each.annotation for each in parameters if not isinstance(each.annotation, str)}
    fields: dict[str, Any] = {}
    for position, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            hint = hints.get(each.name, Any)
            note = next((part for part in getattr(hint, "__metadata__", ()) if isinstance(part, str)), None)
            described: dict[str, Any] = {"description": note} if note else {}
            default = ... if each.default is each.empty else each.default
            if isinstance(default, FieldInfo):
                described, default = {"description": default.description}, default.default
            # The parameter's name is only the field's alias, because pydantic reserves or refuses field names
            # such as `json`, `schema` and `_id`.
            fields[f"field_{position}"] = (
                Any if hint is each.empty else hint,
                Field(default, alias=each.name, **described),
            )
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters)
    config = ConfigDict(extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True)
    return create_model(marked.name, __config__=config, **fields)


def verdict_of(result: Any) -> tuple[bool, Any]:
    """Read a check's return value, which is `ok` or `(ok, feedback)`, as (passed, feedback).

    Plain `bool()` would take `(False, "why")` or `{"ok": False}` for a pass. So a pair is unpacked, and a
    mapping with a False value raises `TypeError`.
    """
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and (isinstance(result, tuple) or isinstance(result[0], bool)):
        return bool(result[0]), result[1]
    if isinstance(result, Mapping) and any(part is False for part in result.values()):
        raise TypeError(
            f"A check must return True, False or (ok, feedback), but it returned {excerpt(repr(result))}."
        )
    return bool(result), None


def listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]
