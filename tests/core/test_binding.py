"""Which functions and modules a run may use after the code has changed or moved."""

import gc
import sys
from pathlib import Path

import pytest

from rondel import Agent, AgentFlow, repeat
from rondel_core.flow.binding import names_that_bind
from rondel_core.messages.submission import App
from rondel_core.module_names import ModuleName
from rondel_core.registry import Registry
from rondel_core.strands import Strand


def clean(ctx): ...
def check(ctx): ...
def other(ctx): ...


def anonymous():
    return lambda ctx: None


@pytest.mark.parametrize(
    ("before", "now", "bound"),
    [
        ([clean, anonymous(), "Write."], [clean, anonymous(), "Write well."], {"clean:step", "lambda:step"}),
        ([clean, anonymous()], [other, clean, anonymous()], {"clean:step"}),
        ([clean, check], [other, check], {"check:step"}),
        ([clean, clean], [clean], set()),
        ([repeat(clean, until=check)], [repeat(clean, until=[other, check])], {"clean:step"}),
        ([Agent(tools=[clean])], [Agent(tools=[other]), Agent(tools=[clean])], set()),
    ],
)
def test_a_function_binds_by_its_name_and_by_its_place_only_while_the_shape_holds(before, now, bound):
    stored, today = (AgentFlow(steps)._compile() for steps in (before, now))
    assert names_that_bind(stored.flow, today.flow) & today.functions.keys() == bound


@pytest.mark.parametrize(
    ("written", "loaded", "fits"),
    [
        ("a/tools.py", "/new/a/tools.py", True),
        ("a/tools.py", "/new/b/tools.py", False),
        ("a.tools", "/new/src/a/tools.py", True),
        ("src/app.py", "/new/app.py", True),
        ("app", "/new/app/__init__.py", True),
        ("app.py", "/new/my_app.py", False),
    ],
)
def test_a_module_is_found_in_another_folder_and_its_namesake_is_not(written, loaded, fits):
    wanted, here = ModuleName.written_as(written, Path("/old")), ModuleName.written_as(loaded, Path("/new"))
    assert bool(wanted.closeness(here)) == fits


def test_a_strand_waits_only_for_those_that_may_still_call():
    main = Strand(("main",))
    first, second = main.branch("write"), main.branch("write")
    unborn = f"{second.name[:-1]}3"
    assert [first.runs_beside(each) for each in (first.name, second.name, main.name, unborn, None)] == [
        *(False, True, True, True, False)
    ]
    second.end()
    assert [main.runs_beside(each) for each in (first.name, second.name, unborn)] == [True, False, False]
    assert not first.runs_beside(second.name)


def test_a_flow_is_looked_for_while_another_thread_imports(tmp_path, monkeypatch):
    """A collection is where Python 3.11 can let another thread in, so each one here adds a module."""

    def import_one(*_):
        sys.modules[f"imported_{len(sys.modules)}"] = None

    monkeypatch.setattr(sys, "modules", sys.modules | dict.fromkeys(map(str, range(20_000))))
    gc.callbacks.append(import_one)
    threshold = gc.get_threshold()
    gc.set_threshold(700)
    try:
        assert Registry()._program_in_a_module(App(str(tmp_path), target="absent.py:flow"), None) is None
    finally:
        gc.callbacks.remove(import_one)
        gc.set_threshold(*threshold)
