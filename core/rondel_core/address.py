"""Addresses: where in a run something happens."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import core_schema

_STEP_END = re.compile(r"\[(\d+)\]|(?<!\])(?:/|$)")


class Address(str):
    """Such as `rows[3]/refine[2]/draft#until0`: the ids of nested steps, with each loop's iteration.

    What follows `#` tells apart the results of one step, such as its conditions and its tool calls.
    The run itself is the empty address.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    def step(self, step_id: str) -> Address:
        return Address(f"{self}/{step_id}" if self else step_id)

    def iteration(self, number: int) -> Address:
        return Address(f"{self}[{number}]")

    def with_part(self, part: str) -> Address:
        return Address(f"{self}#{part}") if part else self

    @property
    def path(self) -> Address:
        """The address of the step itself, without the part after `#`."""
        return Address(self.partition("#")[0])

    @property
    def part(self) -> str:
        return self.partition("#")[2]

    @property
    def step_id(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def call_of_code(self) -> str | None:
        """For a request that a step's own code made: what tells it from that code's other requests."""
        _, is_one, call = self.part.partition("call.")
        return call if is_one else None

    @property
    def is_in_loop(self) -> bool:
        return "[" in self

    def steps(self) -> Iterator[tuple[Address, int | None]]:
        """The address of each step from the outermost down to this one, each with its iteration number or
        None.
        """
        for end in _STEP_END.finditer(self.path):
            yield Address(self[: end.start()]), int(end[1]) if end[1] else None

    def loops(self) -> Iterator[tuple[Address, int]]:
        return ((step, number) for step, number in self.steps() if number is not None)

    def iteration_of(self, loop: str) -> int | None:
        return dict[str, int](self.loops()).get(loop)

    def is_within(self, step: str) -> bool:
        return step in ("", self) or self.startswith((f"{step}/", f"{step}[", f"{step}#"))
