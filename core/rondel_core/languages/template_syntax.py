"""A template as a tree like an expression's, so that one analysis serves both languages.

MiniJinja renders templates, but does not expose its syntax tree. The tree built here shows only what is read
and under which conditions. It cannot be evaluated.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rondel_core.languages.expressions.syntax import Tree, parser_for

NOTHING: Tree = ("constant", None)

_GRAMMAR = r"""
?start: choice
?choice: either | either "if" either ("else" choice)? -> choice
?either: both | either "or" both -> or_
?both: negation | both "and" negation -> and_
?negation: comparison | "not" negation -> not_
?comparison: sum | comparison COMPARISON sum -> binary
    | comparison "in" sum -> contains | comparison "not" "in" sum -> lacks
?sum: filtered | sum (MINUS | ARITHMETIC) filtered -> arithmetic
?filtered: signed | filtered "|" NAME arguments? -> filter
    | filtered "is" NAME (arguments | NUMBER | STRING)? -> is_
    | filtered "is" "not" NAME (arguments | NUMBER | STRING)? -> is_not
?signed: postfix | MINUS signed -> list
?postfix: atom
    | postfix "." (NAME | DIGITS) -> field
    | postfix "[" choice "]" -> index
    | postfix "[" choice? (":" choice?)+ "]" -> list
    | postfix arguments -> call
arguments: "(" (argument ("," argument)* ","?)? ")"
?argument: choice | NAME "=" choice -> list
?atom: NUMBER -> number | STRING -> string | NAME -> name
    | "(" choice ")"
    | "(" (choice ("," choice?)+)? ")" -> list
    | "[" (choice ("," choice?)*)? "]" -> list
    | "{" (choice ":" choice ","?)* "}" -> list

COMPARISON: /[=!]=|[<>]=?/
MINUS: "-"
ARITHMETIC: /\*\*?|\/\/?|[+%~]/
NAME: /[^\W\d]\w*/
DIGITS: /[0-9]+/
NUMBER: /[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?/
STRING: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/s
%ignore /\s+/
"""

_INSIDE_A_TAG = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^"'])*?"""
_TAG = re.compile(
    r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}|\{#.*?#\}"
    rf"|\{{\{{[-+]?(?P<printed>{_INSIDE_A_TAG})[-+]?\}}\}}"
    rf"|\{{%[-+]?\s*(?P<keyword>\w+)(?P<rest>{_INSIDE_A_TAG})[-+]?%\}}",
    re.DOTALL,
)
_ASSIGNED = re.compile(r"(\w+)\s*=(?!=)")
_ENDINGS = ("elif", "else", "endif", "endfor", "endwith", "endmacro")
_TESTS_OF_ABSENCE = ("undefined", "none")
_TESTS_OF_PRESENCE = ("defined", "string", "number", "integer", "float", "boolean", "mapping", "sequence")

_Tags = Iterator[re.Match[str]]


@lru_cache(maxsize=512)
def template_tree(source: str) -> Tree:
    """Parse a template into a tree.

    The tree has an expression's kinds of node, and `("bind", names, value, body)` where the template defines
    variables of its own.
    """
    return _block(_TAG.finditer(source))[0]


def _block(tags: _Tags) -> tuple[Tree, str, str]:
    """Parse tags until one ends the block. Returns the tree, and that tag's keyword and remaining text."""
    parts: list[Tree] = []
    for tag in tags:
        keyword, rest = tag["keyword"], tag["rest"]
        if tag["printed"]:
            parts.append(_expression(tag["printed"]))
        elif keyword in _ENDINGS:
            return ("list", *parts), keyword, rest
        elif keyword == "if":
            parts.append(_branches(rest, tags))
        elif keyword == "for":
            parts.append(_loop(rest, tags))
        elif keyword in ("with", "macro"):
            names = _ASSIGNED.findall(rest) if keyword == "with" else re.findall(r"\w+", rest)
            parts.append(("bind", tuple(names), NOTHING, _block(tags)[0]))
        elif keyword == "set":
            target, _, value = rest.partition("=")
            body, ending, rest = _block(tags)
            parts.append(("bind", tuple(re.findall(r"\w+", target)), _expression(value), body))
            return ("list", *parts), ending, rest
    return ("list", *parts), "", ""


def _branches(test: str, tags: _Tags) -> Tree:
    then, ending, rest = _block(tags)
    otherwise = (
        _branches(rest, tags) if ending == "elif" else _block(tags)[0] if ending == "else" else NOTHING
    )
    return ("choice", _expression(test), then, otherwise)


def _loop(header: str, tags: _Tags) -> Tree:
    names, over = re.split(r"\bin\b", header, maxsplit=1)
    listed = _expression(re.split(r"\bif\b", over)[0])
    body, ending, _ = _block(tags)
    inside = ("bind", tuple(re.findall(r"\w+", names)), NOTHING, body)
    if ending == "else":
        return ("choice", listed, inside, _block(tags)[0])
    return ("choice", ("function", "for", listed), inside, NOTHING)


def _expression(source: str) -> Tree:
    """Parse the expression inside a tag.

    Rare syntax that MiniJinja accepts and this grammar does not is treated as reading no variables.
    """
    from lark import UnexpectedInput

    try:
        return _build(parser_for(_GRAMMAR).parse(source))
    except UnexpectedInput:
        return NOTHING


def _build(node: Any) -> Tree:
    words = [str(part) for part in node.children if isinstance(part, str)]
    parts = [_build(part) for part in node.children if not isinstance(part, str)]
    match str(node.data):
        case "number":
            return ("constant", float(words[0]))
        case "string":
            return ("constant", re.sub(r"""\\(["'\\])""", r"\1", words[0][1:-1]))
        case "name":
            return NOTHING if words[0] in ("none", "None", "null") else ("name", words[0])
        case "field":
            return ("member", parts[0], ("constant", words[0]))
        case "index":
            return ("member", *parts)
        case "choice":
            return ("choice", parts[1], parts[0], parts[2] if parts[2:] else NOTHING)
        case "binary":
            return ("binary", words[0], *parts)
        case "contains":
            return ("method", "hasOwnProperty", parts[1], parts[0])
        case "lacks":
            return ("not", ("method", "hasOwnProperty", parts[1], parts[0]))
        case "filter":
            if words[0] in ("default", "d"):
                return ("coalesce", parts[0], ("list", *parts[1:]))
            return ("function", words[0], *parts)
        case "is_":
            return _test(words[0], parts)
        case "is_not":
            return ("not", _test(words[0], parts))
        case "call" if parts[0][0] == "member" and parts[0][2][0] == "constant":
            _, owner, (_, method) = parts[0]
            arguments = parts[1][1:]
            if method == "get" and arguments:
                return ("coalesce", ("member", owner, arguments[0]), ("list", *arguments[1:]))
            return ("method", method, owner, *arguments)
        case "or_" | "and_" | "not_" as kind:
            return (kind.rstrip("_"), *parts)
    return ("list", *parts)


def _test(name: str, parts: list[Tree]) -> Tree:
    if name in _TESTS_OF_ABSENCE + _TESTS_OF_PRESENCE:
        return ("binary", "==" if name in _TESTS_OF_ABSENCE else "!=", parts[0], NOTHING)
    return ("function", name, *parts)
