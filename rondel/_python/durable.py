"""`@rondel.durable` and `rondel.endpoint()`, which run a loop that the user wrote in plain Python.

The loop's model calls go on the run's bill, and are replayed from the store after a crash.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypedDict, overload

from rondel._python.adapters import name_of, settled
from rondel._python.builder import Builder, repo_of
from rondel._python.flow_result import FlowResult
from rondel._python.flows import finished, submitted
from rondel._python.runtime import Runtime, runtime
from rondel._sync_client import Run
from rondel_client.submit import user_code
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.preparing import RepoOption
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError, RondelError
from rondel_core.functions import CURRENT, Function, Invocation, Returned

_ARGUMENTS = "__arguments"


class Access(TypedDict):
    base_url: str
    api_key: str


def endpoint(protocol: Literal["chat", "responses", "messages"] = "chat") -> Access:
    """Inside a durable function, a function step or a tool: the arguments for a model's client.

    A client needs them only if it has no key of its own, or if it should go where Rondel's settings say.
    `openai.OpenAI(**rondel.endpoint())`, or `anthropic.Anthropic(**rondel.endpoint("messages"))`.
    """
    if protocol not in ("chat", "responses", "messages"):
        raise InputError(f"The protocol is chat, responses or messages, not {protocol!r}.")
    if (invocation := CURRENT.get()) is None:
        raise InputError(
            "endpoint() works only inside a durable function, a step or a tool that Rondel is running. "
            "For a thread of your own, call it before the thread starts."
        )
    url, key = invocation.meter.access()
    return {"base_url": url if protocol == "messages" else f"{url}/v1", "api_key": key}


class Durable:
    """A function decorated with `@durable`, which runs as a Rondel run.

    After a crash the function starts again from its first line, and its recorded calls are replayed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        budget: Mapping[str, Any] | None,
        verbose: bool,
        repo: RepoOption | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._budget, self._verbose = function, budget and dict(budget), verbose
        self._repo = repo
        self._module = user_code.enclosing_module()

    def start(
        self, *args: Any, run_id: str | None = None, tags: Mapping[str, str] | None = None, **kwargs: Any
    ) -> FlowResult:
        """Start a run, work on it until it ends, and return its result.

        Passing the `run_id` of an existing run continues that run. A failed run is returned, not raised.
        """
        engine, compiled, new = self._prepare(args, kwargs, run_id, tags)
        return engine.block_on(new.id, finished(engine, compiled, new, shown=self._verbose))

    async def astart(
        self, *args: Any, run_id: str | None = None, tags: Mapping[str, str] | None = None, **kwargs: Any
    ) -> FlowResult:
        engine, compiled, new = self._prepare(args, kwargs, run_id, tags)
        return await engine.await_on(new.id, finished(engine, compiled, new, shown=self._verbose))

    def submit(
        self, *args: Any, run_id: str | None = None, tags: Mapping[str, str] | None = None, **kwargs: Any
    ) -> Run:
        """Start a run, and return a handle on it at once.

        This process works on the run in the background, until the run ends or the process exits. Then any worker
        that has the function's module takes the run over.
        """
        return submitted(*self._prepare(args, kwargs, run_id, tags))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function in a new run, and return its value.

        Inside a step that Rondel is running, the function is called directly, and no run is started.
        """
        if invocation := CURRENT.get():
            return self._call_in_this_step(invocation, args, kwargs)

        async def awaited() -> Any:
            return _value_of(await self.astart(*args, **kwargs))

        return (
            awaited()
            if inspect.iscoroutinefunction(self._function)
            else _value_of(self.start(*args, **kwargs))
        )

    def _prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run_id: str | None,
        tags: Mapping[str, str] | None,
    ) -> tuple[Runtime, CompiledFlow, NewRun]:
        inspect.signature(self._function).bind(*args, **kwargs)
        engine, compiled = runtime(), self._compile()
        is_one = len(args) == 1 and not kwargs
        compiled.variables = {} if is_one else {_ARGUMENTS: (args, kwargs)}
        return engine, compiled, engine.prepare(compiled, args[0] if is_one else None, run_id, tags)

    def _compile(self) -> CompiledFlow:
        builder, name = Builder(), name_of(self._function)
        step = {
            "id": builder.unique(name),
            "call": builder.register(":durable", Function(self._call)),
            "context": True,
        }
        flow = {
            "name": name,
            "open_scope": True,
            "budget": self._budget,
            "repo": repo_of(self._repo),
            "steps": [step | {"save_as": False}],
        }
        compiled = builder.finish(flow, {}, user_code.name_in_module(self, self._module))
        compiled.own_code, compiled.require_input_fits = "function", self._require_input_fits
        return compiled

    def _call(self, invocation: Invocation) -> Returned:
        takes_input = bool(inspect.signature(self._function).parameters)
        args, kwargs = invocation.variables.pop(
            _ARGUMENTS, ([invocation.names["input"]] if takes_input else [], {})
        )
        invocation.is_durable = True
        return Returned(settled(self._function(*args, **kwargs)))

    def _require_input_fits(self, input: Any) -> None:
        signature = inspect.signature(self._function)
        try:
            signature.bind(*([input] if signature.parameters or input is not None else []))
        except TypeError:
            raise InputError(
                f"A run has one input, which `{name_of(self._function)}{signature}` cannot take as its only argument. "
                "Have it take one value, such as a dict or a dataclass, or start it with its own `start` or `submit`."
            ) from None

    def _call_in_this_step(self, invocation: Invocation, args: Any, kwargs: Any) -> Any:
        """Call the function as a part of the step that is running, with its marked functions recorded."""
        if self._repo is not None and invocation.workspace is None:
            raise InputError(
                f"`{name_of(self._function)}` has a `repo`, so it needs a run of its own. Call its `start`."
            )
        inner = invocation if invocation.is_durable else replace(invocation, is_durable=True)

        @contextmanager
        def as_durable() -> Iterator[None]:
            outer = CURRENT.set(inner)
            try:
                yield
            finally:
                CURRENT.reset(outer)

        async def awaited() -> Any:
            with as_durable():
                return await self._function(*args, **kwargs)

        if inspect.iscoroutinefunction(self._function):
            return awaited()
        with as_durable():
            return self._function(*args, **kwargs)


def _value_of(run: FlowResult) -> Any:
    if run.stop_reason != "finished":
        code = run.error.code if run.error else str(run.stop_reason).upper()
        raise RondelError(f"The run {run.id} did not finish. {run.explanation}", code=code)
    return run.output


@overload
def durable(function: Callable[..., Any], /) -> Durable: ...
@overload
def durable(
    *, budget: Mapping[str, Any] | None = None, verbose: bool = True, repo: RepoOption | None = None
) -> Callable[[Callable[..., Any]], Durable]: ...
def durable(
    function: Any = None,
    /,
    *,
    budget: Mapping[str, Any] | None = None,
    verbose: bool = True,
    repo: RepoOption | None = None,
) -> Any:
    """Decorate a function so that each call of it is a run, which survives a crash.

    Its calls of models are billed, capped and replayed, whichever library makes them. Put its side effects in
    functions that are marked with `@rondel.function`. With `repo`, `rondel.workspace()` is a private copy of
    that git repository, and what the function leaves there is committed to a branch.
    """
    mark = functools.partial(Durable, budget=budget, verbose=verbose, repo=repo)
    return mark if function is None else mark(function)
