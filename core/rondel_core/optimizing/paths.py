"""The addresses inside an `optimize`, and the files that a try could cheat with."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from rondel_core.address import Address

_SAMPLE = re.compile(r".*/(?:sample|best)\.\d+(?=[/#]|$)")
_TEST_SETTINGS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "noxfile.py"),
    *("pyproject.toml", "setup.cfg", "sitecustomize.py", "usercustomize.py", "pytest.py", "unittest.py"),
    *("package.json", "jest.config.*", "vitest.config.*", ".mocharc.*", "Makefile", ".gitignore"),
)


# The names in these addresses contain a dot, so they cannot clash with a step's id.
def try_at(iteration: Address, candidate: int) -> Address:
    return iteration.step(f"try.{candidate}")


def sample_at(made: Address, number: int, *, of_best: bool = False) -> Address:
    return made.step(f"{'best' if of_best else 'sample'}.{number}")


def sample_around(address: Address) -> Address | None:
    return Address(found[0]) if (found := _SAMPLE.match(address)) else None


def configures_tests(path: str) -> bool:
    return any(fnmatchcase(path.rpartition("/")[2], name) for name in _TEST_SETTINGS)
