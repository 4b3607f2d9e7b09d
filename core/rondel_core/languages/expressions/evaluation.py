"""Running an expression. It sees JSON values only, and its work is bounded."""

from __future__ import annotations

import math
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

from rondel_core.errors import StepError
from rondel_core.languages.expressions import library
from rondel_core.languages.expressions.syntax import Tree, parse, tree_reads
from rondel_core.languages.expressions.values import (
    UNDEFINED,
    binary,
    code_units,
    is_nullish,
    to_json_value,
    to_string,
    truthy,
    type_of,
)
from rondel_core.languages.regex import pattern_found
from rondel_core.text import excerpt

# The most evaluation steps for one expression: enough to filter a million items, in a few seconds at most.
_FUEL = 12_000_000
_CHARACTERS_A_STEP = 64
_STEPS_AT_A_STRETCH = 400


def evaluate(source: str, variables: Mapping[str, Any]) -> Any:
    """The expression's value as JSON, where `undefined` and `NaN` become null."""
    return _run(source, variables, to_json_value)


def measure(source: str, variables: Mapping[str, Any]) -> Any:
    """As `evaluate`, but arithmetic on null or on blank text gives no number, where JavaScript would take 0."""
    return _run(source, variables, to_json_value, blank_is_zero=False)


def holds(source: str, variables: Mapping[str, Any]) -> bool:
    return bool(_run(source, variables, truthy))


def passes(source: str, variables: Mapping[str, Any], failed: Collection[str] = ()) -> bool:
    """Whether a check's expression is true. This is stricter than `holds` about missing values.

    `<`, `<=`, `>` and `>=` are undecided for null and for blank text, which JavaScript treats as 0. `failed`
    names the variables whose steps failed. A test that reads such a variable is undecided, unless it only
    compares the variable with null. An undecided check does not pass.
    """

    def is_known(tree: Tree) -> bool:
        asks_for_null = (
            tree[0] == "binary" and ("constant", None) in tree[2:] and "name" in (tree[2][0], tree[3][0])
        )
        return asks_for_null or all(name.partition(".")[0] not in failed for name in tree_reads(tree))

    return bool(_decide(source, variables, is_known))


def holds_given(source: str, known: Mapping[str, Any]) -> bool | None:
    """Whether the expression is true, given only the values of the dotted names in `known`.

    Returns None if those values are not enough to decide.
    """
    variables: dict[str, Any] = {}
    for dotted, value in known.items():
        *parents, field = dotted.split(".")
        reduce(lambda holder, name: holder.setdefault(name, {}), parents, variables)[field] = value
    with suppress(StepError):
        return _decide(source, variables, lambda tree: tree_reads(tree) <= known.keys())
    return None


def _decide(source: str, variables: Mapping[str, Any], is_known: Callable[[Tree], bool]) -> bool | None:
    """Evaluate a condition to true or false, or to None if that depends on a part that `is_known` rejects.

    An unknown part does not always matter: `a || b` is true if either side is known to be true.
    """
    machine = _Machine(blank_is_zero=False)

    def decide(tree: Tree) -> bool | None:
        if tree[0] == "not":
            return None if (inner := decide(tree[1])) is None else not inner
        if tree[0] not in ("and", "or"):
            is_decided = is_known(tree) and not machine.orders_a_missing_number(tree, variables)
            return _is_true(machine.value(tree, variables)) if is_decided else None
        decisive = tree[0] == "or"
        if (left := decide(tree[1])) is decisive or (right := decide(tree[2])) is decisive:
            return decisive
        return None if None in (left, right) else not decisive

    with _as_step_error(source):
        return decide(parse(source))


def _is_true(value: Any) -> bool:
    """JavaScript's truthiness, except that the texts "false" and "no" are false.

    A model that is asked for a boolean may give it as text.
    """
    return truthy(value) and not (isinstance(value, str) and value.strip().lower() in ("false", "no"))


@contextmanager
def _as_step_error(source: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        reason = "its value is nested too deeply" if isinstance(error, RecursionError) else error
        raise StepError(f"`{excerpt(source)}` failed: {reason}.", code="EXPRESSION_FAILED") from None


def _run(
    source: str, variables: Mapping[str, Any], convert: library.Builtin, blank_is_zero: bool = True
) -> Any:
    machine = _Machine(blank_is_zero)
    with _as_step_error(source):
        value = machine.value(parse(source), variables)
        return convert(value if convert is truthy else machine.weigh(value))


class _Machine:
    def __init__(self, blank_is_zero: bool) -> None:
        self._fuel = self._pause_at = _FUEL
        self._blank_is_zero = blank_is_zero

    def orders_a_missing_number(self, tree: Tree, names: Mapping[str, Any]) -> bool:
        if tree[0] != "binary" or tree[1] not in ("<", "<=", ">", ">="):
            return False
        sides = [self._operand(side, names) for side in tree[2:]]
        is_absent = any(side is UNDEFINED or (isinstance(side, float) and math.isnan(side)) for side in sides)
        return is_absent or self._lacks_number(*sides)

    def value(self, tree: Tree, names: Mapping[str, Any]) -> Any:
        self._spend(1)
        match tree:
            case ("constant", value):
                return value
            case ("name", name):
                return names.get(name, UNDEFINED)
            case ("member", owner, key):
                return self._member(self.value(owner, names), to_string(self._operand(key, names)))
            case ("binary", symbol, left, right):
                first, second = self._operand(left, names), self._operand(right, names)
                joins = symbol == "+" and isinstance(first, str) and isinstance(second, str)
                if symbol in "+-*/%" and not joins and self._lacks_number(first, second):
                    return math.nan
                if symbol in ("<", "<=", ">", ">=") and self._lacks_number(first, second):
                    return False
                result = binary(symbol, first, second)
                if isinstance(result, str):
                    library.check_length(len(result))
                return result
            case ("and", left, right):
                return self.value(right, names) if truthy(first := self.value(left, names)) else first
            case ("or", left, right):
                return first if truthy(first := self.value(left, names)) else self.value(right, names)
            case ("coalesce", left, right):
                return self.value(right, names) if is_nullish(first := self.value(left, names)) else first
            case ("not", operand):
                return not truthy(self.value(operand, names))
            case ("typeof", operand):
                return type_of(self.value(operand, names))
            case ("choice", test, then, otherwise):
                return self.value(then if truthy(self.value(test, names)) else otherwise, names)
            case ("list", *parts):
                return [self.value(part, names) for part in parts]
            case ("object", keys, *parts):
                return {key: self.value(part, names) for key, part in zip(keys, parts, strict=True)}
            case ("test", pattern, operand):
                return pattern_found(pattern, to_string(self._operand(operand, names)))
            case ("function", name, *operands):
                arguments = [self._operand(part, names) for part in operands]
                if name.startswith(("Math.", "Number")) and self._lacks_number(*arguments):
                    return math.nan
                return library.FUNCTIONS[name](*arguments)
            case ("method", name, owner, *operands):
                if is_nullish(target := self._operand(owner, names)):
                    return UNDEFINED
                return self.weigh(
                    _call_method(name, target, *(self._operand(part, names) for part in operands))
                )
            case ("each", name, parameters, target, body):
                return self._each(name, parameters, self.value(target, names), body, names)
        raise AssertionError(tree[0])

    def weigh(self, value: Any) -> Any:
        """Spend fuel in proportion to a value's full size, and return the value.

        A list can hold the same part many times, so a value that was cheap to build can be huge when written
        out.
        """
        if isinstance(value, str):
            self._spend(len(value) // _CHARACTERS_A_STEP)
        elif isinstance(value, list | dict):
            self._spend(len(value))
            for part in value.values() if isinstance(value, dict) else value:
                if isinstance(part, str | list | dict):
                    self.weigh(part)
        return value

    def _operand(self, tree: Tree, names: Mapping[str, Any]) -> Any:
        return self.weigh(self.value(tree, names))

    def _lacks_number(self, *operands: Any) -> bool:
        return not self._blank_is_zero and any(
            each is None or not to_string(each).strip() for each in operands
        )

    def _spend(self, amount: int) -> None:
        self._fuel -= amount
        if self._fuel < self._pause_at - _STEPS_AT_A_STRETCH:
            if self._fuel < 0:
                raise ValueError("it does too much work")
            self._pause_at = self._fuel
            # Release the GIL. The worker's event loop would otherwise wait 5 ms each time that it needs it.
            time.sleep(0)

    def _member(self, owner: Any, key: str) -> Any:
        if isinstance(owner, dict):
            return owner.get(key, UNDEFINED)
        if not isinstance(owner, str | list):
            return UNDEFINED
        sequence = code_units(self.weigh(owner)) if isinstance(owner, str) else owner
        if key == "length":
            return len(sequence)
        is_index = key.isascii() and key.isdigit() and len(key) < 12 and key == str(int(key))
        return sequence[int(key)] if is_index and int(key) < len(sequence) else UNDEFINED

    def _each(self, name: str, parameters: Tree, items: Any, body: Tree, names: Mapping[str, Any]) -> Any:
        if is_nullish(items):
            return UNDEFINED
        if not isinstance(items, list):
            raise _no_method(name, items)
        bound: dict[str, Any] = {}
        inner = ChainMap(bound, dict(names))

        def callback(*arguments: Any) -> Any:
            bound.update(zip(parameters, arguments, strict=False))
            return self.value(body, inner)

        return library.CALLBACK_METHODS[name](items, callback)


def _call_method(name: str, target: Any, *arguments: Any) -> Any:
    if name == "toString":
        return to_string(target)
    if isinstance(target, str) and name in library.STRING_METHODS:
        return library.STRING_METHODS[name](code_units(target), *arguments)
    if isinstance(target, list) and name in library.LIST_METHODS:
        return library.LIST_METHODS[name](target, *arguments)
    if type_of(target) == "number" and name in library.NUMBER_METHODS:
        return library.NUMBER_METHODS[name](target, *arguments)
    raise _no_method(name, target)


def _no_method(name: str, target: Any) -> ValueError:
    kind = "list" if isinstance(target, list) else type_of(target)
    return ValueError(f"a value of type {kind} has no method `{name}`")
