"""Parsing an expression into a tree of tuples, and checking it before anything runs."""

from __future__ import annotations

import inspect
import math
import re
from functools import cache, lru_cache
from typing import Any

from rondel_core.errors import did_you_mean
from rondel_core.languages.expressions import library
from rondel_core.languages.expressions.values import UNDEFINED, to_number, to_string
from rondel_core.languages.regex import compile_pattern
from rondel_core.text import excerpt

Tree = tuple[Any, ...]

_GRAMMAR = r"""
?start: choice
?choice: either | either "?" choice ":" choice
?either: both | either ("||" | "or") both -> or_ | either "??" both -> coalesce
?both: negation | both ("&&" | "and") negation -> and_
?negation: equality | "not" negation -> not_
?equality: order | equality EQUALITY order -> binary
?order: sum | order ORDER sum -> binary
?sum: product | sum SIGN product -> binary
?product: unary | product (STAR | SLASH) unary -> binary
?unary: postfix | "!" unary -> not_ | SIGN unary -> sign | "typeof" unary -> typeof
?postfix: atom
    | postfix ("." | _CHAIN) FIELD -> field
    | postfix _CHAIN? "[" choice "]" -> index
    | postfix "(" (argument ("," argument)*)? ")" -> call
?argument: choice | PARAMETERS choice -> arrow
?atom: NUMBER -> number | STRING -> string | NAME -> name | PATTERN -> pattern
    | "(" choice ")"
    | "[" (choice ("," choice)* ","?)? "]" -> list
    | "{" (pair ("," pair)* ","?)? "}" -> object
pair: (FIELD | STRING | NUMBER) ":" choice

EQUALITY: /[=!]==?/
ORDER: /[<>]=?/
SIGN: /\+(?!\+)|-(?!-)/
STAR: /[*%]/
SLASH: "/"
_CHAIN.2: /\?\.(?![0-9])/
PARAMETERS.2: /(\w+|\(\s*\w+\s*(,\s*\w+\s*)?\))\s*=>/
NAME: /[^\W\d]\w*/
FIELD: /(?:[^\W\d]|\$)[\w$]*/
NUMBER: /0[xX][0-9a-fA-F]+|((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/
STRING: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/s
PATTERN: /\/(?:[^\/\\\[\n]|\\.|\[(?:[^\]\\\n]|\\.)*\])+\/[a-z]*/
%ignore /\s+/
"""

_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "undefined": UNDEFINED,
    "NaN": math.nan,
    "Infinity": math.inf,
}
KEYWORDS = frozenset({*_CONSTANTS, "and", "or", "not", "typeof"})

_ESCAPE = re.compile(r"\\(?:u\{([0-9a-fA-F]{1,5})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
_METHODS = {**library.NUMBER_METHODS, **library.LIST_METHODS, **library.STRING_METHODS, "toString": to_string}
_ELSEWHERE = {
    "len": "Use `x.length`.",
    "contains": "Use `includes`.",
    "lower": "Use `toLowerCase`.",
    "upper": "Use `toUpperCase`.",
    "strip": "Use `trim`.",
    "match": "Use `/pattern/.test(text)`.",
}
_NAMESPACES = ("Math", "JSON", "Array", "Object")
_DEEPEST = 100
_LONGEST = 200_000


def expression_reads(source: str) -> set[str]:
    """The dotted names that the expression reads. Raises `ValueError` if the expression is invalid."""
    return tree_reads(parse(source))


def tree_reads(tree: Tree) -> set[str]:
    names: set[str] = set()
    _collect(tree, frozenset(), names)
    return names


@lru_cache(maxsize=4096)
def parse(source: str) -> Tree:
    from lark import UnexpectedInput

    if len(source) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters")
    try:
        return _build(parser_for(_GRAMMAR).parse(source), 0)
    except UnexpectedInput as error:
        ended = getattr(getattr(error, "token", None), "type", "") == "$END"
        raise ValueError(_explain(source, None if ended else error.pos_in_stream)) from None


@cache
def parser_for(grammar: str) -> Any:
    from lark import Lark

    return Lark(grammar, parser="lalr")


def _explain(source: str, position: int | None) -> str:
    if source.lstrip().startswith("{{"):
        return "it is an expression, not a template: leave out the {{ and }}"
    if position is None:
        return "it ends too early" if source.strip() else "it is empty"
    rest = source[position:]
    hint = ""
    if rest.startswith("=") and not rest.startswith("=>"):
        hint = "; to compare, write `==`"
    elif re.match(r"(not\s+)?in\b|contains\b", rest):
        hint = "; to look inside text or a list, write `x.includes(y)`"
    elif re.fullmatch(r"[\w\s.,!']+", source):
        hint = "; if this is text, put it in quotes inside the value, as in \"'some text'\""
    return f"`{excerpt(rest, 20)}` is not expected at character {position + 1}{hint}"


def _build(node: Any, depth: int) -> Tree:
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    kind, parts = str(node.data), node.children

    def built(part: Any) -> Tree:
        return _build(part, depth + 1)

    match kind:
        case "number":
            return ("constant", to_number(str(parts[0])))
        case "string":
            return ("constant", _unquote(parts[0]))
        case "name":
            name = str(parts[0])
            return ("constant", _CONSTANTS[name]) if name in _CONSTANTS else ("name", name)
        case "field":
            return ("member", built(parts[0]), ("constant", str(parts[1])))
        case "index":
            return ("member", built(parts[0]), built(parts[1]))
        case "binary":
            return ("binary", str(parts[1]), built(parts[0]), built(parts[2]))
        case "sign":
            return ("binary", "*", built(parts[1]), ("constant", -1.0 if parts[0] == "-" else 1.0))
        case "object":
            pairs = [pair.children for pair in parts]
            return ("object", tuple(_key(key) for key, _ in pairs), *(built(value) for _, value in pairs))
        case "call":
            return _build_call(parts[0], parts[1:], depth + 1)
        case "pattern":
            raise ValueError("a pattern can only be used as `/pattern/.test(text)`")
        case "arrow":
            raise ValueError(f"only {', '.join(library.CALLBACK_METHODS)} take a function")
    return (kind.rstrip("_"), *map(built, parts))


def _build_call(callee: Any, arguments: list[Any], depth: int) -> Tree:
    if callee.data not in ("name", "field"):
        raise ValueError("only named functions and methods can be called")
    name = str(callee.children[-1])
    target = callee.children[0] if callee.data == "field" else None
    if target is not None and target.data == "pattern" and name == "test" and len(arguments) == 1:
        return ("test", _pattern(target.children[0]), _build(arguments[0], depth))
    if target is not None and name in library.CALLBACK_METHODS:
        if len(arguments) != 1 or arguments[0].data != "arrow":
            raise ValueError(f"`{name}` takes one function, as in `{name}(x => x.ok)`")
        parameters, body = arguments[0].children
        return (
            "each",
            name,
            tuple(re.findall(r"\w+", parameters)),
            _build(target, depth),
            _build(body, depth),
        )
    if target is not None and target.data == "name" and target.children[0] in _NAMESPACES:
        name, target = f"{target.children[0]}.{name}", None
    known = library.FUNCTIONS if target is None else _METHODS
    if name not in known:
        hint = f" {_ELSEWHERE[name]}" if name in _ELSEWHERE else did_you_mean(name, known)
        raise ValueError(f"there is no {'function' if target is None else 'method'} `{name}`.{hint}")
    operands = [_build(part, depth) for part in ([] if target is None else [target]) + arguments]
    try:
        inspect.signature(known[name]).bind(*operands)
    except TypeError:
        raise ValueError(f"`{name}` is given too many arguments") from None
    return ("function" if target is None else "method", name, *operands)


def _pattern(literal: str) -> str:
    body, _, flags = literal[1:].rpartition("/")
    if unknown := set(flags) - set("imsgu"):
        raise ValueError(f"the pattern flag `{min(unknown)}` is not supported")
    modes = "".join(sorted(set(flags) & set("ims")))
    pattern = f"(?{modes}){body}" if modes else body
    compile_pattern(pattern)
    return pattern


def _key(token: Any) -> str:
    if token.type == "NUMBER":
        return to_string(to_number(str(token)))
    return _unquote(token) if token.type == "STRING" else str(token)


def _unquote(literal: str) -> str:
    def unescape(found: re.Match[str]) -> str:
        code = found[1] or found[2] or found[3]
        return chr(int(code, 16)) if code else _ESCAPES.get(found[4], found[4])

    return _ESCAPE.sub(unescape, literal[1:-1])


def _collect(tree: Tree, bound: frozenset[str], names: set[str]) -> None:
    if (dotted := _dotted(tree)) is not None:
        if dotted.partition(".")[0] not in bound:
            names.add(dotted)
    elif tree[0] == "each":
        _collect(tree[3], bound, names)
        _collect(tree[4], bound | set(tree[2]), names)
    else:
        for part in tree[2:] if tree[0] == "object" else tree[1:]:
            if isinstance(part, tuple):
                _collect(part, bound, names)


def _dotted(tree: Tree) -> str | None:
    if tree[0] == "member" and tree[2][0] == "constant" and isinstance(tree[2][1], str):
        owner = _dotted(tree[1])
        return owner and f"{owner}.{tree[2][1]}"
    return tree[1] if tree[0] == "name" else None


def names_used_as_boolean_or_number(source: str, *, is_condition: bool) -> set[str]:
    """The variables that the expression uses as booleans or numbers.

    Such a use goes wrong if the variable holds text: the text "false", for example, counts as true.
    """
    names: set[str] = set()

    def visit(tree: Tree, tested: bool) -> None:
        match tree:
            case ("name", name) if tested:
                names.add(name)
            case ("binary", symbol, ("name", name), ("constant", value)) | (
                "binary",
                symbol,
                ("constant", value),
                ("name", name),
            ):
                if isinstance(value, bool) or (isinstance(value, float) and symbol in ("+", "===", "!==")):
                    names.add(name)
            case (kind, *parts) if kind != "constant":
                for position, part in enumerate(parts[1:] if kind == "object" else parts):
                    if isinstance(part, tuple) and not (kind == "each" and position == 1):
                        is_test = kind == "not" or (kind, position) == ("choice", 0)
                        visit(part, is_test or (tested and kind in ("and", "or")))

    visit(parse(source), is_condition)
    return names
