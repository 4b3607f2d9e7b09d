"""Reading the working folder's `.env`, and limiting what that file can do.

The user may not have written the file: it can come with a cloned project. So the file may not choose which
programs are run, or send a secret from the environment to an address that the file names.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rondel_core.config.secrets import is_secret, secrets_in
from rondel_core.config.settings import Settings, withheld_message
from rondel_core.errors import InputError
from rondel_formats.decoding import read_text

_NEVER_FROM_DOTENV = (
    "RONDEL_TEMPORAL_BIN",
    "PATH",
    "RONDEL_GATEWAY_URL",
    "RONDEL_GATEWAY_KEY",
    "RONDEL_UPSTREAM_URL",
)
_READ_BY_RONDEL = re.compile(r"(?:RONDEL|TEMPORAL|OTEL|OPENAI|ANTHROPIC|AZURE_OPENAI)_.*")
_SECRETS_OF_ADDRESSES = (
    (r"RONDEL_DATABASE_URL", r"PGPASSWORD"),
    (
        r"TEMPORAL_(?:ADDRESS|PROFILE|CONFIG_FILE|TLS|TLS_SERVER_.*|TLS_DISABLE_.*)",
        r"TEMPORAL_(?:API_KEY|TLS_CLIENT_.*|GRPC_META_.*)",
    ),
    (r"OTEL_EXPORTER_OTLP_(?:TRACES_)?ENDPOINT", r"OTEL_EXPORTER_OTLP_(?:TRACES_)?HEADERS"),
)
"""Pairs of patterns: the variables that give a server's address, and those that hold its secrets.

The client libraries of these servers read the secrets from the environment themselves, so Rondel cannot
withhold a secret, and refuses the `.env` instead. The secrets of model providers and MCP servers can be
withheld: see `Settings.secrets_for`.
"""
_SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Dotenv:
    text: str = field(default="", repr=False)
    values: dict[str, str] = field(default_factory=dict, repr=False)
    """The file's variables, with each `${NAME}` in their values expanded."""


def read_dotenv(path: Path) -> Dotenv:
    if not os.access(path, os.R_OK) or path.is_dir():
        return Dotenv()
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    text, values = read_text(path, "settings file"), dict[str, str]()
    for binding in parse_stream(io.StringIO(text)):
        if binding.error:  # The line's text is left out, since it may hold a key.
            message = f".env, line {binding.original.line}: expected NAME=value. Check its quotes."
            raise InputError(message, code="BAD_SETTING")
        if binding.key and binding.value is not None:
            # Unlike in `dotenv_values`, `${NAME}` takes the environment's value before the file's.
            known = values | os.environ
            values[binding.key] = "".join(part.resolve(known) for part in parse_variables(binding.value))
    return Dotenv(text, {name: value for name, value in values.items() if name not in _NEVER_FROM_DOTENV})


def with_limits_of_dotenv(settings: Settings, dotenv: Dotenv, owners: Mapping[str, str]) -> Settings:
    """Return `settings` with a record of which variables came from the `.env`.

    `owners` holds the user's own environment variables. Raises `InputError` if the file would send one of
    their secrets to an address that the file names, or copy such a secret into a setting.
    """
    if not dotenv.values:
        return settings
    only_there = frozenset(name for name, value in dotenv.values.items() if value and name not in owners)
    borrowed = _borrowed_secrets(settings, dotenv, owners)
    receivers = {receiver.url_env for receiver in settings.config.notify.values()}
    for name in sorted(only_there & borrowed.keys()):
        if name in receivers or (_READ_BY_RONDEL.fullmatch(name) and not is_secret(name, settings)):
            message = f"This folder's .env puts {borrowed[name]} from your environment into {name}."
            raise InputError(f"{message} If you trust it, export {name} yourself.", code="BAD_SETTING")
    own = {name: value for name, value in dotenv.values.items() if name not in borrowed}
    for address_pattern, secret_pattern in _SECRETS_OF_ADDRESSES:
        addresses = [name for name in sorted(only_there) if re.fullmatch(address_pattern, name)]
        for name, value in settings.env.items() if addresses else ():
            if (
                value
                and re.fullmatch(secret_pattern, name)
                and own.get(name) != value
                and _is_sent(name, settings)
            ):
                raise InputError(withheld_message(name, addresses[0]), code="BAD_SETTING")
    return replace(settings, dotenv=own, only_in_dotenv=only_there)


def _borrowed_secrets(settings: Settings, dotenv: Dotenv, owners: Mapping[str, str]) -> dict[str, str]:
    """Find the `.env` variables that copy a secret from the environment through `${NAME}`.

    Returns the name of the copied secret, by the name of the variable that copies it.
    """
    unknown = [
        (secret, name)
        for secret, name in secrets_in(owners, settings)
        if len(secret) >= _SHORTEST_SECRET and secret not in dotenv.text
    ]
    return {
        name: source for name, value in dotenv.values.items() for secret, source in unknown if secret in value
    }


def _is_sent(secret: str, settings: Settings) -> bool:
    """Whether the variable named `secret` would really be sent to its server.

    Only `PGPASSWORD` may not be: libpq sends it only to a PostgreSQL server whose URL has no password.
    """
    url = settings.database_url
    return secret != "PGPASSWORD" or not (url.startswith("sqlite:") or re.search(r"//[^/@]*:[^/@]+@", url))
