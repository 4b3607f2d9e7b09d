"""Converting PraisonAI's text conditions and routes to Rondel's expressions.

An expression reads a variable's value when it is evaluated. Values are never pasted into its source.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from rondel._python.placeholders import PLACEHOLDER, expression_for, is_plain
from rondel._python.transcripts import AS_LINES, TRANSCRIPT
from rondel_core.messages.skeleton import alias_of

_JOINER = re.compile(r"""\s+(and|or|&&|\|\|)\s+(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""")
_COMPARISON = re.compile(r"(.+?)(\s+(?:contains|not in|in)\s+|[=!]==?|[<>]=?)(.+)")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_PLAIN_TEXT = re.compile(r"""[^{}()\[\]'"]+""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def route_choice(keys: Sequence[str]) -> str:
    """Return an expression that gives the index of the route's key that fits the previous output.

    A key that is the whole output wins. Otherwise the first key that is a word of the output does. If no key
    fits, the expression gives -1.
    """
    text = "String(previous_result ?? input ?? '')"
    edge = r"[^\pL\pN_]"
    exact = [rf"/^{edge}*{_escaped(key)}{edge}*$/i.test({text})" for key in keys]
    inside = [rf"/(^|{edge}){_escaped(key)}($|{edge})/i.test({text})" for key in keys]
    if len(keys) > 1:
        return f"[{', '.join(exact + inside)}].indexOf(true) % {len(keys)}"
    return f"[{', '.join(inside)}].indexOf(true)"


def _escaped(key: object) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in str(key))


def as_expression(condition: str) -> str:
    """Convert a text condition, such as `{{status}} == approved` or `error in {{log}}`, to an expression."""
    if "{{" not in condition:
        return condition
    # A name that is not an identifier may contain an operator, as `Q and A_output` does. So each such name is
    # replaced by its alias while the condition is parsed.
    unusual = {alias_of(name): name for name in PLACEHOLDER.findall(condition) if not is_plain(name)}
    condition = PLACEHOLDER.sub(
        lambda found: found[0] if is_plain(found[1]) else f"{{{{{alias_of(found[1])}}}}}", condition
    )
    parts = _JOINER.split(condition)
    if not all("{{" in clause for clause in parts[::2]):
        parts = [condition]  # The `and` is a word of the text, as in `{{dish}} contains salt and pepper`.
    parts[::2] = [_clause(clause) for clause in parts[::2]]
    return re.sub(
        r"\w+",
        lambda word: expression_for(unusual[word[0]]) if word[0] in unusual else word[0],
        " ".join(parts),
    )


def _clause(clause: str) -> str:
    if not (found := _COMPARISON.fullmatch(clause)):
        value = _operand(clause)
        if not PLACEHOLDER.fullmatch(clause.strip()):
            return f"{value}  "
        return f"({value} && !['', 'false'].includes({_text(value)}.toLowerCase()))"
    left, symbol, right = _operand(found[1]), found[2].strip(), _operand(found[3])
    if symbol[0].isalpha():
        whole, part = (left, right) if symbol == "contains" else (right, left)
        whole = AS_LINES if whole == TRANSCRIPT else whole
        in_text = f"String({whole} ?? '').toLowerCase().includes(String({part}).toLowerCase())"
        negation = "!" if symbol == "not in" else ""
        return f"{negation}(Array.isArray({whole}) ? {whole}.includes({part}) : {in_text})"
    is_simple = len(symbol) < 3 and all(_is_one_value(found[n].strip()) for n in (1, 3))
    if not is_simple or "null" in (left, right):
        return f"{left} {symbol} {right}"
    return _compared_as_text(left, symbol, right)


def _compared_as_text(left: str, symbol: str, right: str) -> str:
    """Return an expression that compares two values: as numbers if both read as numbers, else as text.

    Blank text is neither greater nor less than anything.
    """
    first, second = _text(left), _text(right)
    if {left, right} & {"true", "false"}:
        first, second = f"{first}.toLowerCase()", f"{second}.toLowerCase()"
    numbers = f"Number({first}) {symbol.replace('!', '=')} Number({second})"
    neither_blank = f"{first} !== '' && {second} !== ''"
    if symbol in ("==", "!="):
        return f"{'!' if symbol == '!=' else ''}({first} === {second} || ({neither_blank} && {numbers}))"
    return f"({neither_blank} && (isNaN({first}) && isNaN({second}) ? {first} {symbol} {second} : {numbers}))"


def _text(value: str) -> str:
    return f"toText({value} ?? '').trim()"


def _is_one_value(written: str) -> bool:
    return bool(
        PLACEHOLDER.fullmatch(written)
        or _PLAIN_TEXT.fullmatch(written)
        or re.fullmatch(r"""'[^']*'|"[^"]*\"""", written)
    )


def _operand(written: str) -> str:
    written = written.strip()
    if quoted := re.fullmatch(r"""(['"])(\{\{.*\}\})\1""", written):
        return f"String({_operand(quoted[2])})"
    is_text = re.fullmatch(r"[^\W\d][\w -]*", written) or (
        _PLAIN_TEXT.fullmatch(written) and not _NUMBER.fullmatch(written)
    )
    if is_text and written.lower() not in ("true", "false", "null", "none"):
        return json.dumps(written)
    return PLACEHOLDER.sub(lambda found: expression_for(found[1]), _CONSTANTS.get(written, written))
