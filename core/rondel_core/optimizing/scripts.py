"""The scripts that a command runs. A try that rewrote one could get any score that it liked."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

_RUNNER = re.compile(
    r"(?:.*/)?(?:python[\d.]*|pypy3?|(?:ba|z|da)?sh|source|node|tsx|deno|bun|ruby|perl|php|lua|julia|Rscript|run)"
)
_SCRIPT = re.compile(r".+\.(?:py|(?:ba|z)?sh|[cm]?[jt]s|rb|pl|php|lua|jl|R)")
_NAMED_AS_A_CHECK = re.compile(
    r"(?i)(?:.*[/_.-])?(?:bench(?:mark)?|test|check|eval(?:uate)?|verify|spec)s?(?:[/_.-].*)?\.[a-z]+"
)
_FOLDER_OF_CHECKS = re.compile(r"(?i)_*(?:tests?|specs?|bench(?:es|marks?)?|evals?|fixtures?|testdata)_*")


def belongs_to_a_check(path: str) -> bool:
    """Whether the file, or a folder that it is in, is named as tests, benchmarks and their data usually are."""
    *folders, name = path.split("/")
    return bool(_NAMED_AS_A_CHECK.fullmatch(name) or any(map(_FOLDER_OF_CHECKS.fullmatch, folders)))


def scripts_run_by(command: str) -> set[str]:
    """The paths as the command spells them. Any other file that it names may be the very thing to improve."""
    return {
        path.removeprefix("./") for part in re.split(r"[;&|()`\n]", command) for path in _in_one_command(part)
    }


def _in_one_command(command: str) -> Iterator[str]:
    words = [
        word for word in re.split(r"[\s'\"]+|::\S*", command.partition(">")[0]) if word and "=" not in word
    ]
    yield from (word for word in words[:1] if "/" in word)
    yield from (word for word in words if _NAMED_AS_A_CHECK.fullmatch(word))
    awaits_a_script = False
    for before, word in pairwise(["", *words]):
        if awaits_a_script and before == "-m":
            module = word.replace(".", "/")
            yield from (f"{module}.py", f"{module}/__main__.py")
            awaits_a_script = False
        elif awaits_a_script and _SCRIPT.fullmatch(word):
            yield word
            awaits_a_script = False
        elif _RUNNER.fullmatch(word):
            awaits_a_script = True
