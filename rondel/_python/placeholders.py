"""What `{{name}}` means in a task's prompt, a condition, a loop's `over` and an `output_file`.

A variable's name is any line of text, such as `Lead Writer_output`. Templates and expressions read only
identifiers, so they reach every other name through its alias.
"""

from __future__ import annotations

import json
import re
from collections.abc import Container, Mapping
from typing import Any

from rondel_core.languages.templates import literal
from rondel_core.messages.skeleton import alias_of

# Braces around JSON, code or arithmetic are not a placeholder. A step's name may hold anything.
PLACEHOLDER = re.compile(r"\{\{\s*(\w[^{}\n]*?_output|\w(?:(?! - )[\w .&/#%'-]| \([^{}()\n]*\))*?)\s*\}\}")
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
_COLUMN = re.compile(rf"({_DOTTED.pattern})\.(\w+(?:[ -]\w+)+)")


def is_plain(name: str) -> bool:
    """Return whether `name` is an identifier, or a dotted path such as `item.title`."""
    return bool(_DOTTED.fullmatch(name))


def as_ours(name: str) -> str:
    return re.sub(r"^previous_output(?=\.|$)", "previous_result", name)


def expression_for(name: str) -> str:
    name = as_ours(name)
    return name if is_plain(name) else f"({' ?? '.join(_readings(name))})"


def template_for(found: re.Match[str], variables: Container[str]) -> str:
    """Convert one `{{name}}` placeholder to the syntax of Rondel's templates.

    If the name is not an identifier and has no value, the template gives the placeholder as it was written,
    since it may be ordinary text in braces.
    """
    name = as_ours(found[1])
    if "." not in name or name not in variables:
        if is_plain(name):
            return f"{{{{ {name} }}}}"
        if column := _COLUMN.fullmatch(name):
            return f"{{{{ {column[1]}[{json.dumps(column[2], ensure_ascii=False)}] }}}}"
    tests = "el".join(f"if {each} is defined %}}{{{{ {each} }}}}{{% " for each in _readings(name))
    return f"{{% {tests}else %}}{literal(found[0])}{{% endif %}}"


def value_of(name: str, variables: Mapping[str, Any]) -> Any:
    """Look up a placeholder's name, which may be a dotted path. Raises `KeyError` if it has no value."""
    if (name := as_ours(name)) in variables:
        return variables[name]
    current: Any = variables
    for key in name.split("."):
        if not isinstance(current, Mapping):
            raise KeyError(name)
        current = current[key]
    return current


def _readings(name: str) -> list[str]:
    """Return the expressions that a name could mean, in the order in which to try them.

    The first reads the whole name as one variable. For a dotted name, the second reads the first part as a
    variable and the other parts as its fields.
    """
    root, *fields = name.split(".")
    path = "".join(f"[{json.dumps(field, ensure_ascii=False)}]" for field in fields)
    by_fields = (root if is_plain(root) else alias_of(root)) + path
    return [alias_of(name), by_fields] if fields else [alias_of(name)]
