"""Compiling the scripts of Z.E.N.'s `bash` nodes.

Each `$name` reference becomes an environment variable, quoted to suit its place in the script.
"""

from __future__ import annotations

import re

from rondel_formats.dialects.source import Source
from rondel_formats.dialects.zen_references import REFERENCE, References, Surroundings
from rondel_formats.document import Span

_SHELLS_OWN = re.compile(
    r"_|HOME|PATH|PWD|OLDPWD|USER|SHELL|TMPDIR|RANDOM|SECONDS|LINENO|IFS|PPID|E?UID|HOSTNAME|REPLY|BASH\w*|PIPESTATUS"
)
_ASSIGNED = re.compile(
    r"(?<![\w$-])(\w+)\+?=|\b(?:for|local|declare|export)\s+(?:-\w+\s+)*(\w+)|\bread\b([\w \t-]*)"
)
_HEREDOC = re.compile(r"""<<(?!<)-?\s*(['"\\]?)(\w+)['"]?""")
# Arithmetic, `let` and `eval`. Bash runs the text inside them as code, even text that comes from a variable.
_ARITHMETIC = re.compile(
    r"\(\(.*?\)\)|\$\[.*?\]|\[\[[^\n]*?\s-(?:eq|ne|lt|le|gt|ge)\s[^\n]*?\]\]|\b(?:let|eval)\s[^\n;]*"
)


def script_and_env(
    script: str, span: Span, around: Surroundings, references: References, source: Source
) -> tuple[str, dict[str, str]]:
    assigned = {name for groups in _ASSIGNED.findall(script) for name in " ".join(groups).split()}
    risky = [found.span() for found in _ARITHMETIC.finditer(script)] if len(script) < 100_000 else []
    names: dict[str, str] = {}
    out: list[str] = []
    quotes, position = [""], 0
    heredocs: list[tuple[str, bool]] = []
    while position < len(script):
        character, quote, end = script[position], quotes[-1], position + 1
        if character == "$" and (found := REFERENCE.match(script, position)):
            written = found[1] or found[2]
            first = re.split(r"[.-]", written)[0]
            # An unknown name is left as it is if the script assigns it, if bash defines it, or if it is in
            # single quotes, where it belongs to another program, like awk's $NF.
            its_own = first in assigned or _SHELLS_OWN.fullmatch(first) or quote in ("'", "<<'")
            if references.is_known(written, around) or not its_own:
                value, tail = references.resolve(written, span, around)
                if quote == "<<'" or (
                    value != "iteration" and any(start <= position < stop for start, stop in risky)
                ):
                    where = (
                        "a quoted here-document"
                        if quote == "<<'"
                        else "arithmetic or `eval`, where bash would run it as code"
                    )
                    source.error(
                        "UNSAFE_REFERENCE",
                        f"`${written}` cannot stand in {where}. Use `[ ... ]`, or pipe it in with printf.",
                        span,
                    )
                name = names.setdefault(value, f"ZEN_{len(names) + 1}")
                out.append({"": '"${%s}"', "'": "'\"${%s}\"'"}.get(quote, "${%s}") % name + tail)
                position = found.end()
                continue
        if character == "\n" and quote.startswith("<<"):
            if script[end:].partition("\n")[0].strip() == heredocs[0][0]:
                heredocs.pop(0)
                quotes.pop()
        elif character == "\n" and heredocs and not quote:
            quotes.append("<<'" if heredocs[0][1] else "<<")
            end = position
        elif quote in ("'", "<<'"):
            quotes = quotes[:-1] if character == quote else quotes
        elif character == "\\":
            end += 1
        elif script.startswith("$(", position) or (character == "(" and not quote):
            quotes.append("")
            end += character == "$"
        elif not quote and character == "#" and script[position - 1 : position].strip() == "":
            end = position + len(script[position:].partition("\n")[0])
        elif (
            not quote
            and script[position - 1 : position] != "<"
            and (heredoc := _HEREDOC.match(script, position))
        ):
            heredocs.append((heredoc[2], bool(heredoc[1])))
            end = heredoc.end()
        elif (character == ")" and not quote and len(quotes) > 1) or character == quote:
            quotes.pop()
        elif character in "'\"" and not quote:
            quotes.append(character)
        out.append(script[position:end])
        position = end
    return "".join(out), {name: f"{{{{ {value} }}}}" for value, name in names.items()}
