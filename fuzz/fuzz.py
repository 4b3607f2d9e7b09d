"""Feeds the flow readers or the expression parser with generated text, until one raises what it should not.

pip install atheris
python fuzz/fuzz.py readers -max_total_time=600
python fuzz/fuzz.py expressions -max_total_time=600
"""

from __future__ import annotations

import json
import os
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

with atheris.instrument_imports(include=["rondel", "rondel_core"]):
    from rondel_core.errors import InputError, StepError
    from rondel_core.languages.expressions import evaluate, expression_reads
    from rondel_core.planning.estimates import max_calls
    from rondel_formats.decoding import decode
    from rondel_formats.document import parse_document
    from rondel_formats.flows.loading import load_flow
    from rondel_formats.flows.writing import native_yaml
    from rondel_formats.items.tables import read_table

from dialects import samples  # noqa: E402

FLOWS = [value for name, value in vars(samples).items() if name.isupper()]
FLOWS += [path.read_text() for path in (ROOT / "examples").rglob("*.yaml")]
EXPRESSIONS = [
    "a.b >= 8 and not c?.[0] ?? 'x\\u00e9' ? {k: [1e3, -0x1f]} : typeof s",
    "c.map((x, i) => x % i + s.slice(1, 2).replaceAll('a', '$&')).join().length",
    "/^a+$/i.test(JSON.stringify(toList(s))) || Math.round(parseInt(s) / a.b).toFixed(2) || JSON.parse(s)",
]
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2.5,
    "",
    "x",
    "$previous.a",
    "{{ a }}",
    [],
    [None],
    [[]],
    {},
    {"type": "loop"},
]


def readers(data: bytes) -> None:
    with suppress(InputError):
        text = decode(data, "The input")
        with suppress(InputError):
            list(read_table(text, "rows.csv", set())[1])
        flow = load_flow(text + "\n").flow
        max_calls(flow)
        native_yaml(flow)


def expressions(data: bytes) -> None:
    source = data.decode(errors="replace")
    try:
        expression_reads(source)
    except ValueError:
        return
    with suppress(StepError):
        json.dumps(evaluate(source, {"a": {"b": 8}, "c": [1, "x", None, [2]], "s": "a 😀"}), allow_nan=False)


def mutate_flow(data: bytes, most: int, seed: int) -> bytes:
    """Half the time, move a value within the tree: changing bytes alone seldom gets past the syntax."""
    pick = random.Random(seed)
    with suppress(InputError, UnicodeDecodeError, IndexError):
        if pick.random() < 0.5:
            tree = json.loads(json.dumps(parse_document(data.decode(), None)[0]))
            slots = places(tree)
            (holder, key), (other, other_key) = pick.choice(slots), pick.choice(slots)
            key = (
                other_key
                if isinstance(holder, dict) and isinstance(other, dict) and pick.random() < 0.3
                else key
            )
            holder[key] = json.loads(json.dumps(pick.choice([other[other_key], pick.choice(ODD_VALUES)])))
            return json.dumps(tree).encode()[:most]
    return atheris.Mutate(data, most)


def places(tree: Any) -> list[tuple[Any, Any]]:
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    return [place for key in keys for place in [(tree, key), *places(tree[key])]]


if __name__ == "__main__":
    is_readers = sys.argv[1] == "readers"
    corpus = Path(tempfile.mkdtemp(prefix="rondel-fuzz-"))
    for number, seed_text in enumerate(FLOWS if is_readers else EXPRESSIONS):
        (corpus / str(number)).write_text(seed_text)
    os.chdir(corpus)  # So that a generated `flow:` finds no real file.
    arguments = [sys.argv[0], str(corpus), "-timeout=20", *sys.argv[2:]]
    atheris.Setup(
        arguments,
        readers if is_readers else expressions,
        **({"custom_mutator": mutate_flow} if is_readers else {}),
    )
    atheris.Fuzz()
