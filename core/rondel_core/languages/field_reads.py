"""Finding which fields of a value an expression or a template reads, and whether each may be missing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rondel_core.languages.expressions.syntax import Tree, parse
from rondel_core.languages.expressions.values import is_nullish

FieldPath = tuple[str, ...]
"""`("address", "city")` for `item.address.city`. It is empty for the whole value."""

# The parser drops the difference between `?.` and `.`. To keep it in the tree, `a?.b` is rewritten as
# `a.$optional.b` before parsing.
_OPTIONAL = "$optional"
# Functions, methods and filters that give an empty or false result for a missing value. A test of their
# result is therefore a test of whether the value is present.
_KEEP_EMPTINESS = frozenset(
    {"Boolean", "Array.isArray", "trim", "strip", "length", "count", "lower", "upper", "title", "capitalize"}
)
_NUMERIC_OPERATORS = ("-", "*", "/", "%")
_ORDERINGS = ("<", "<=", ">", ">=")


@dataclass(frozen=True)
class Context:
    """What is known at one place in a syntax tree: the names for the value, and when the place is reached."""

    names: Mapping[str, FieldPath]
    """The variables that hold the value or a part of it, each with the path of that part."""
    only_with: frozenset[FieldPath] = frozenset()
    """The place is reached only if the value has all of these fields."""
    only_without: frozenset[FieldPath] = frozenset()
    """The place may be avoided if the value has any of these fields."""
    conditional: bool = False
    """True if reaching the place also depends on a condition other than the presence of those fields."""

    def without_names(self, names: Tree) -> Context:
        return replace(self, names={name: path for name, path in self.names.items() if name not in names})


@dataclass(frozen=True)
class FieldRead:
    path: FieldPath
    context: Context
    optional: bool = False
    """Whether the field may be missing, because the read only tests for it or gives it a default."""
    as_number: bool = False


def expression_tree(source: str) -> Tree:
    return parse(re.sub(r"\?\.(?![0-9])(\[?)", lambda found: f".{_OPTIONAL}{found[1] or '.'}", source))


def path_of(tree: Tree, context: Context) -> FieldPath | None:
    """The path of the field that the tree reads, or None if the tree is anything but a plain field access."""
    match tree:
        case ("name", name):
            return context.names.get(name)
        case ("member", owner, ("constant", str(key))) if (path := path_of(owner, context)) is not None:
            return (*path, key)
    return None


def field_reads(tree: Tree, context: Context, *, tested: bool = False) -> Iterator[FieldRead]:
    """Every read of the value's fields in the tree.

    `tested` means that the tree is only tested for having a value, so the field that it names may be missing.
    """
    if (path := path_of(tree, context)) is not None:
        yield FieldRead(_plain(path), context, tested or _OPTIONAL in path)
        return
    if (subject := _tested_by(tree)) is not None and (tested or tree[0] in ("binary", "typeof")):
        yield from field_reads(subject, context, tested=True)
        return
    match tree:
        case ("constant", _):
            pass
        case ("not", operand):
            yield from condition_reads(operand, context)
        case ("and" | "or" | "coalesce" as kind, left, right):
            yield from condition_reads(left, context)
            yield from field_reads(right, given(left, kind == "and", context), tested=tested)
        case ("choice", test, then, otherwise):
            yield from condition_reads(test, context)
            yield from field_reads(then, given(test, True, context), tested=tested)
            yield from field_reads(otherwise, given(test, False, context), tested=tested)
        case ("each", _, parameters, target, body):
            yield from field_reads(target, context)
            yield from field_reads(body, replace(context.without_names(parameters), conditional=True))
        case ("bind", names, value, body):
            inside = context.without_names(names)
            if len(names) == 1 and (path := path_of(value, context)) is not None:
                inside = replace(inside, names={**inside.names, names[0]: path})
            else:
                yield from field_reads(value, context)
            yield from field_reads(body, inside)
        case (kind, *parts):
            for part in parts[1:] if kind == "object" else parts:
                if isinstance(part, tuple):
                    is_number = _takes_numbers(tree) and path_of(part, context) is not None
                    for read in field_reads(part, context):
                        yield replace(read, as_number=True) if is_number else read


def condition_reads(tree: Tree, context: Context) -> Iterator[FieldRead]:
    """The reads in a condition, all marked as conditional.

    A missing field is no mistake there: `item.kind == "bug"` is simply false for an item that has no `kind`.
    """
    return field_reads(tree, replace(context, conditional=True), tested=True)


def given(test: Tree, holds: bool, context: Context) -> Context:
    """The context of a branch that is taken when `test` gives `holds`."""
    if path := path_of(test, context):
        if holds:
            return replace(context, only_with=context.only_with | {_plain(path)})
        return replace(context, only_without=context.only_without | {_plain(path)})
    if (subject := _tested_by(test)) is not None:
        return given(subject, holds != _is_true_when_missing(test), context)
    match test:
        case ("not", operand):
            return given(operand, not holds, context)
        case ("and" | "or" | "coalesce" as kind, left, right) if holds == (kind == "and"):
            return given(right, holds, given(left, holds, context))
        case ("coalesce", left, ("constant", _) | ("list", *_)):
            return given(left, holds, context)
    return replace(context, conditional=True)


def _tested_by(tree: Tree) -> Tree | None:
    """The operand whose presence the tree tests, such as `item.x` in `item.x != null`, or None."""
    match tree:
        case ("typeof", subject):
            return tuple(subject)
        case ("function" | "method", name, subject) if name in _KEEP_EMPTINESS:
            return tuple(subject)
        case ("method", "hasOwnProperty", ("name", _) as owner, ("constant", str()) as key):
            return ("member", owner, key)
        case ("binary", ">", ("member", subject, ("constant", "length")), ("constant", _)):
            return tuple(subject)
        case ("binary", ">", ("function", "length" | "count", subject), ("constant", _)):
            return tuple(subject)
        case ("binary", "==" | "===" | "!=" | "!==", *sides):
            for subject, other in (sides, sides[::-1]):
                if other[0] == "constant" and (is_nullish(other[1]) or subject[0] == "typeof"):
                    return tuple(subject)
    return None


def _is_true_when_missing(test: Tree) -> bool:
    if test[0] != "binary" or test[1] == ">":
        return False
    means_missing = any(
        side[0] == "constant" and (is_nullish(side[1]) or side[1] == "undefined") for side in test[2:]
    )
    return bool(test[1].startswith("=") == means_missing)


def _takes_numbers(tree: Tree) -> bool:
    match tree:
        case ("binary", symbol, *sides) if symbol in _ORDERINGS:
            return any(side[0] == "constant" and isinstance(side[1], float) for side in sides)
        case ("binary", symbol, *_):
            return symbol in _NUMERIC_OPERATORS
        case ("function", name, *_):
            return bool(name in ("Number", "parseFloat", "parseInt") or name.startswith("Math."))
    return False


def _plain(path: FieldPath) -> FieldPath:
    return tuple(key for key in path if key != _OPTIONAL)
