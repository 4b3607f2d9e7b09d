"""Addresses, and the wire form of what carries them."""

import pytest

from rondel_core.address import Address
from rondel_core.messages.codec import decode, encode
from rondel_core.messages.conversation import Entry
from rondel_core.messages.python_values import flatten, restore
from rondel_core.messages.results import EvaluateResult, FunctionResult, NoResult, TurnResult, decode_result
from rondel_core.messages.tasks import TurnTask

DRAFT = Address().step("rows").iteration(3).step("refine").iteration(2).step("draft").with_part("until0")


def test_an_address_is_built_from_steps_iterations_and_a_part():
    assert DRAFT == "rows[3]/refine[2]/draft#until0"
    assert DRAFT.path == "rows[3]/refine[2]/draft"
    assert DRAFT.step_id == "draft"


def test_it_knows_the_loops_around_it():
    assert list(DRAFT.loops()) == [("rows", 3), ("rows[3]/refine", 2)]
    assert DRAFT.iteration_of("rows[3]/refine") == 2
    assert DRAFT.iteration_of("refine") is None


@pytest.mark.parametrize(
    ("step", "within"), [("", True), ("rows", True), ("rows[3]", True), ("row", False), ("rows[30]", False)]
)
def test_it_is_within_whole_steps_only(step, within):
    assert DRAFT.is_within(step) is within


def test_a_task_from_a_history_has_an_address():
    task = decode(TurnTask, '{"run": "r", "stamp": "s", "epoch": 1, "path": "rows[3]/ask", "part": "1"}')
    assert task.address.iteration_of("rows") == 3


@pytest.mark.parametrize(
    "result", [TurnResult(tool_calls=2), FunctionResult(next_party=2), EvaluateResult(items=2)]
)
def test_results_keep_the_released_name_of_their_count(result):
    assert encode(result) == b'{"count":2}'
    assert decode_result(type(result), '{"count":2}') == result


def test_any_result_may_turn_out_to_be_a_halt():
    assert decode_result(TurnResult, '{"halt":"stale"}') == NoResult(halt="stale")


def test_a_class_of_ours_is_stored_under_the_module_that_it_was_released_in():
    plain, shape = flatten(entry := Entry("user", "Hello"))
    assert shape["module"] == "rondel_core.conversation"
    assert restore(plain, shape) == entry
