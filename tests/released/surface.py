"""Everything that a user's program can name, one fact a line."""

import asyncio
import dataclasses
import inspect
import typing
from importlib import import_module

import typer
from pydantic import BaseModel

from rondel_cli.main import app
from rondel_formats.flows.writing import flow_schema
from rondel_server.http.app import build_app
from rondel_server.mcp.tools import build_server
from rondel_worker.telemetry.metrics import Metrics

_NOT_PROMISED = ("Run.__init__", "AsyncRun.__init__")  # They take internal objects.
_SPECIAL = ("__init__", "__call__", "__getitem__", "__enter__", "__aenter__", "__aiter__", "__await__")


def surface():
    return sorted({*_python(), *_commands(), *_http(), *_mcp(), *_flows(), *_metrics()})


def _python():
    seen = set()
    for module in map(import_module, ("rondel", "rondel.testing", "rondel.temporal")):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
            yield from _members(name, getattr(module, name), seen)
    for name in ("scripted_model", "rondel_client"):
        getattr(import_module("rondel.testing.fixtures"), name)
        yield f"fixture {name}"


def _members(name, thing, seen):
    if not inspect.isclass(thing):
        yield from _arguments(name, thing) if callable(thing) else ()
        return
    if thing in seen:
        return
    seen.add(thing)
    if issubclass(thing, BaseModel):
        for field, info in thing.model_fields.items():
            yield f"python {name}.{field}"
            for model in _models_in(info.annotation):
                yield from _members(model.__name__, model, seen)
    elif dataclasses.is_dataclass(thing):
        yield from (f"python {name}.{each.name}" for each in dataclasses.fields(thing) if each.name[0] != "_")
    for owner in (each for each in thing.__mro__ if each.__module__.startswith("rondel")):
        for member in vars(owner):
            if f"{name}.{member}" in _NOT_PROMISED:
                continue
            if (member[0] != "_" or member in _SPECIAL) and not member.startswith("model_"):
                yield f"python {name}.{member}"
                if inspect.isroutine(found := getattr(thing, member, None)) and callable(found):
                    yield from _arguments(f"{name}.{member}", found)


def _models_in(kind):
    if inspect.isclass(kind) and issubclass(kind, BaseModel):
        yield kind
    for part in typing.get_args(kind):
        yield from _models_in(part)


def _arguments(name, function):
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(given):
        place = f" at {position}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        if each.kind == each.VAR_KEYWORD and str(each.annotation).startswith("Unpack["):
            yield from (f"python {name}({key}) optional" for key in _options(each.annotation[7:-1]))
        else:
            yield f"python {name}({each.name}){place}"
            if each.default is not each.empty:
                yield f"python {name}({each.name}) optional"
    needed = [each.name for each in given if each.default is each.empty and each.kind.name[:3] != "VAR"]
    yield f"python {name} needs only: {' '.join(needed)}".strip()


def _options(name):
    homes = map(
        import_module,
        (
            "rondel_client.submit.preparing",
            "rondel_client.submit.forking",
            "rondel_client.queries.filters",
            "rondel._python.agents",
        ),
    )
    return next(getattr(home, name) for home in homes if hasattr(home, name)).__annotations__


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"command {name}".strip()
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"command {name} argument {position}" for position in range(len(arguments)))
        for option in (each for each in command.params if each not in arguments):
            yield from (f"command {name} {flag}" for flag in (*option.opts, *option.secondary_opts))


def _http():
    document = build_app().openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"http {method.upper()} {path}"
            yield route
            yield from (f"{route} {each['in']} {each['name']}" for each in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"json {name}.{field}" for field in schema.get("properties", ()))


def _mcp():
    for tool in asyncio.run(build_server(None).list_tools()):
        yield from (f"mcp {tool.name} {name}" for name in tool.input_schema["properties"])


def _flows():
    for name, schema in flow_schema()["$defs"].items():
        yield from (f"flow {name}.{key}" for key in schema.get("properties", ()))


def _metrics():
    families = Metrics(lambda: 0).registry.collect()
    yield from (f"metric {each.name}" for each in families if each.name.startswith("rondel_"))
