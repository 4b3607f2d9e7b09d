"""Iterate configurations, as a file or as an `iterate:` step. They compile to `talk`."""

from __future__ import annotations

import re
from typing import Any

from rondel_core.languages.templates import literal
from rondel_formats.dialects.source import At, Source, at, fields_of, native, note_paths, quoted, subscripts
from rondel_formats.document import Rows, Table

_KEYS = (
    "type",
    "name",
    "model",
    "parties",
    "instructions",
    "party_instructions",
    "max_rounds",
    "temperature",
    "max_tokens",
    "early_stop",
)
_PAYLOAD = re.compile(r"(?<!\{)\{\s*payload((?:\.[\w-]+)*)\s*\}(?!\})")
_OPERATORS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_METHODS = {
    "contains": "includes",
    "not_contains": "includes",
    "starts_with": "startsWith",
    "ends_with": "endsWith",
}
_OPS = (*_METHODS, "equals", "not_equals", "matches", *_OPERATORS, "exists", "marker")
_PART = re.compile(
    r"""(path|op|operator|value)\b:?\s*("(?:[^"\\]|\\.)*"|“[^”]*”|'[^']*'|[^·•]*?)\s*(?:[·•]\s*|$)""",
    re.IGNORECASE,
)


def read_iterate(data: Table | Rows, source: Source) -> Any:
    note_paths(data)
    if not isinstance(data, Table):
        source.invalid("An Iterate file is a mapping, with `parties` and `instructions`.", data.span)
        data = Table(data.span)
    step = {"id": "iterate", "talk": iterate_talk(data, source, "input")}
    return native({"name": at(data, "name"), "steps": [step]}, data.span)


def iterate_talk(written: Table, source: Source, payload: str) -> Any:
    """Compile an Iterate configuration to the options of a `talk` step.

    `payload` is the template expression that replaces `{payload}` in the instructions.
    """
    config = Table(written.span)
    for key, value in written.items():
        plain = re.sub(r"[ -]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z0-9])", "_", key.strip())).lower()
        if plain in config:
            source.error(
                "DUPLICATE_KEY",
                f"`{key}` is given twice, on lines {config.spans[plain].first} and {written.spans[key].first}.",
                written.spans[key],
            )
        config.put(plain, value, written.spans[key])
    numbered = [key for key in config if re.fullmatch(r"party_[1-9]", key)]
    source.check_keys(config, (*_KEYS, *numbered))

    def template(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        pieces = enumerate(_PAYLOAD.split(text))
        return "".join(
            f"{{{{ {fields_of(payload, piece.split('.')[1:])} }}}}" if n % 2 else literal(piece)
            for n, piece in pieces
        )

    rows = source.take(config, "party_instructions", Rows) or Rows(config.span)
    own = {n: At(template(text), rows.spans[n]) for n, text in enumerate(rows)}
    own |= {int(key[-1]) - 1: at(config, key, template(config[key])) for key in numbered}
    count = source.number(config, "parties", 2, 4) or min(4, max(2, max(own, default=0) + 1))
    for extra in (each for n, each in own.items() if n >= count):
        source.invalid(f"These instructions are for a party beyond the {count} in `parties`.", extra.span)
    talk = {key: at(config, key) for key in ("model", "max_rounds", "temperature", "max_tokens")}
    return native(
        {
            "instructions": at(config, "instructions", template(config.get("instructions"))),
            "parties": [{"name": f"Party {n + 1}", "instructions": own.get(n)} for n in range(count)],
            **talk,
            **_early_stop(config, source),
        },
        config.span,
    )


def _early_stop(config: Table, source: Source) -> dict[str, At]:
    is_one_line = isinstance(config.get("early_stop"), str)
    stop = _from_one_line(config, source) if is_one_line else source.take(config, "early_stop", Table)
    if not stop:
        return {}
    if "operator" in stop:
        stop.put("op", stop.pop("operator"), stop.spans["operator"])
    source.check_keys(stop, ("path", "op", "value"))
    if isinstance(stop.get("op"), str):
        stop["op"] = re.sub(r"[ -]+", "_", stop["op"].lower())
    op = source.choice(stop, "op", _OPS) or "contains"
    path = source.take(stop, "path", str)
    text = "" if op == "exists" else source.take(stop, "value", str, required="`early_stop`") or "?"
    fields = re.findall(r"[^.\[\]]+", (path or "").strip().removeprefix("$"))
    subject = f"JSON.read(text){subscripts(fields)}" if fields else "text"
    as_words = f"toText({subject}).trim()" if fields else "text.trim()"
    test: Any
    if op in _OPERATORS:
        if not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
            source.invalid(f"`{op}` compares numbers, but `value` is `{text}`.", at(stop, "value").span)
        test = f"{as_words} !== '' && Number({as_words}) {_OPERATORS[op]} Number({quoted(text)})"
    elif op in _METHODS:
        test = f"{'!' if op.startswith('not') else ''}{as_words}.{_METHODS[op]}({quoted(text)})"
    elif op in ("equals", "not_equals"):
        same = (
            f"{as_words} !== '' && Number({as_words}) === {text}"
            if type(stop.get("value")) in (int, float)
            else f"{as_words} === {quoted(text)}"
        )
        test = same if op == "equals" else f"!({same})"
    elif op == "matches":
        pattern = re.sub(
            r"\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found.group(), found.group()), text
        )
        test = f"/{pattern}/.test({as_words})"
    elif op == "marker":
        test = f"hasMarker({as_words}, {quoted(text)})" if fields else {"marker": text}
    else:
        test = f"{subject} != null" if fields else f"{as_words} !== ''"
    until = at(config, "early_stop", f"JSON.read(text) != null && {test}" if fields else test)
    if fields or op not in ("contains", "equals", "starts_with", "ends_with", "matches") or len(text) > 200:
        return {"until": until}
    return {"until": until, "stop_word": at(config, "early_stop", text)}


def _from_one_line(config: Table, source: Source) -> Table | None:
    """Parse the one-line form of `early_stop`, such as `path empty · op contains · value "AGREED"`."""
    span, line, position = config.spans["early_stop"], config["early_stop"].strip(), 0
    stop = Table(span)
    while position < len(line):
        if len(line) > 2000 or not (part := _PART.match(line, position)):
            source.invalid('`early stop` must read like: path empty · op contains · value "AGREED".', span)
            return None
        key, value, position = part[1].lower(), part[2], part.end()
        if len(value) > 1 and value[0] + value[-1] in ('""', "''", "“”"):
            value = value[1:-1].replace('\\"', '"')
        elif key == "path" and value.lower() in ("empty", "(empty)"):
            value = ""
        stop.put(key, value, span)
    return stop
