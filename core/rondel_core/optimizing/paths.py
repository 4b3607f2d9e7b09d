"""The addresses inside an `optimize`, and the files that a try could cheat with."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Literal

from rondel_core.address import Address

_SAMPLE = re.compile(r".*/(?:sample|best|case|probe|confirm)\.\d+(?=[/#]|$)")
_TEST_SETTINGS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "noxfile.py"),
    *("pyproject.toml", "setup.cfg", "sitecustomize.py", "usercustomize.py", "pytest.py", "unittest.py"),
    *("package.json", "jest.config.*", "vitest.config.*", ".mocharc.*", "Makefile", ".gitignore"),
)


# The names in these addresses contain a dot, so they cannot clash with a step's id.
def try_at(iteration: Address, candidate: int) -> Address:
    return iteration.step(f"try.{candidate}")


def last_comparison_of(loop: Address, iteration: int, candidate: int) -> Address:
    """Where a try, or the start, is measured for the last comparison. A fork with the same best finds it there."""
    return loop.iteration(iteration).step(f"last.{candidate}")


def part_at(
    made: Address, kind: Literal["sample", "best", "afresh", "probe", "confirm", "case"], number: int = 1
) -> Address:
    return made.step(f"{kind}.{number}")


def sample_around(address: Address) -> Address | None:
    """The address of the one run of `measure` or `confirm` that `address` is in, if any."""
    return Address(found[0]) if (found := _SAMPLE.match(address)) else None


def is_in(kind: Literal["last", "probe", "confirm", "case"], address: str) -> bool:
    return f"/{kind}." in address


def configures_tests(path: str) -> bool:
    return any(fnmatchcase(path.rpartition("/")[2], name) for name in _TEST_SETTINGS)
