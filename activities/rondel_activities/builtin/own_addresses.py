"""Looking in a metered program for signs that it will send its calls somewhere else than the gateway.

Only text is searched: the command, the files that it names, and the files that those name in turn.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

from rondel_core.config.providers import provider_addresses
from rondel_core.config.settings import Settings

_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".json", ".toml", ".yaml", ".yml", ".ini", ".cfg")
_MOST_FILES, _LARGEST_FILE = 100, 200_000
_WORD = re.compile(r"[\w./-]{1,200}")
_IMPORT = re.compile(r"(?:\bimport|\bfrom|\s-m)\s+([\w.]{1,200})")
_OVERRIDES = re.compile(
    r"""override["']?\s*[=:]\s*true|dotenv_values\(|(?:source|^\s*\.) +\S*\.env\b""", re.I | re.M
)
_SETS_AN_ADDRESS = re.compile(
    r"^\s*(?:export\s+)?((?:OPENAI|ANTHROPIC)_(?:BASE_URL|API_BASE))\s*=\s*\S", re.M
)
_OWN_BASE_URL = re.compile(r"""(?:base_?url|api_base)["']?\]?\s*[=:]\s*["']?https?://[^\s"']+/v1\b""", re.I)
_READS_OUR_VARIABLES = re.compile(
    r"""(?:getenv|environ\.get)\(\s*["']\w+(?:BASE_URL|API_BASE)|env\.\w+BASE_URL"""
)


def sign_of_own_address(command: str, folder: Path, settings: Settings) -> str | None:
    """A sentence on the first sign that is found, or None."""
    servers = {urlsplit(url).netloc.rpartition("@")[2] for url, _ in provider_addresses(settings)}
    for name, place, text in islice(_texts(command, folder), _MOST_FILES):
        code = [line for line in text.splitlines() if not line.lstrip().startswith(("#", "//"))]
        for dotenv in (
            dict.fromkeys((place / ".env", folder / ".env")) if _OVERRIDES.search("\n".join(code)) else ()
        ):
            if variable := _SETS_AN_ADDRESS.search(_read(dotenv)):
                return f"{name} lets `.env` override {variable[1]}, by which Rondel meters it. Load `.env` without overriding."
        for line in code:
            names_one = any(f"//{server}" in line for server in servers) or _OWN_BASE_URL.search(line)
            if names_one and not _READS_OUR_VARIABLES.search(line):
                return f"{name} has a provider's address of its own. Let it use OPENAI_BASE_URL or ANTHROPIC_BASE_URL."
    return None


def _texts(command: str, folder: Path) -> Iterator[tuple[str, Path, str]]:
    """Each text to search, with its name and the folder that it is in."""
    found, seen = [("The command", folder, command)], set()
    for name, place, text in found:
        yield name, place, text
        modules = [each.strip(".").replace(".", "/") for each in _IMPORT.findall(text)]
        written = [word for word in _WORD.findall(text) if word.endswith(_SUFFIXES)]
        written += [
            f"{module}{end}"
            for module in modules
            if module
            for end in (".py", "/__init__.py", "/__main__.py")
        ]
        for file in (base / each for each in dict.fromkeys(written) for base in (place, folder)):
            if file not in seen and (content := _read(file)):
                found.append((file.name, file.parent, content))
            seen.add(file)


def _read(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            return file.read_text(errors="replace")
    return ""
