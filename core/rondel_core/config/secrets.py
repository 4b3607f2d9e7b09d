"""Deciding which values are secrets, in the environment, in a `.env` and in MCP servers' settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from urllib.parse import unquote

from rondel_core.config.providers import key_variables
from rondel_core.config.settings import McpServer, Settings
from rondel_core.redaction import register_secret

_RONDELS = re.compile(
    r".*_API_KEY|RONDEL_DATABASE_URL|RONDEL_API_TOKEN|TEMPORAL_TLS.*|OTEL_.*_HEADERS|PGPASSWORD"
)
_OTHER_MAKERS = "AZURE CEREBRAS CODEX COHERE DEEPSEEK FIREWORKS GROQ MISTRAL MOONSHOT PERPLEXITY TOGETHER XAI"
_OTHER_MODEL_KEYS = {"ANTHROPIC_AUTH_TOKEN", *(f"{maker}_API_KEY" for maker in _OTHER_MAKERS.split())}
_SHORTEST_KEY = 12
_THE_USERS = re.compile(
    r".*(?:[_-](?:KEY|KEY_DATA|KEY_BASE|PASS|PWD|PAT)|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|AUTHORIZATION)",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_NAMED_VALUE = re.compile(r"(?<![\w-])([\w-]+)(?:=|: ?)(?:Bearer |Basic )?([^&,;\s]+)")
"""A name and its value, as in a URL's query, a header or `--token=...`."""
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+=-]{20,}")
_NOT_SECRET_ITSELF = re.compile(r"TEMPORAL_TLS.*(?:_PATH|_NAME)|RONDEL_DATABASE_URL")
"""Variables whose values are not redacted as a whole, because they are useful in error messages.

The store's driver hides the password in the database's URL.
"""


def withheld_from_commands(name: str, settings: Settings) -> bool:
    """Whether a variable is kept out of commands' environments: Rondel's own secrets and providers' keys.

    The user's other secrets, such as GITHUB_TOKEN, are passed on, because a command may need them.
    """
    receivers = settings.config.notify.values()
    named = key_variables(settings) | {
        each for receiver in receivers for each in (receiver.url_env, receiver.secret_env)
    }
    named |= {server.token_env for server in settings.config.mcp.values()}
    return name in named or _RONDELS.fullmatch(name) is not None


def holds_a_models_key(name: str, value: str, settings: Settings) -> bool:
    """Whether a variable holds a model provider's key: it has a key's name, or its value contains a key."""
    names = key_variables(settings) | _OTHER_MODEL_KEYS
    keys = (settings.get(each) or "" for each in names)
    return bool(value.strip()) and (
        name in names or any(len(key) >= _SHORTEST_KEY and key in value for key in keys)
    )


def is_secret(name: str, settings: Settings) -> bool:
    is_named_so = _THE_USERS.fullmatch(name) or withheld_from_commands(name, settings)
    return bool(is_named_so) and not _NOT_SECRET_ITSELF.fullmatch(name)


def secrets_in(variables: Mapping[str, str], settings: Settings) -> Iterator[tuple[str, str]]:
    """Each secret, with the name of the variable that holds it."""
    for name, value in variables.items():
        if is_secret(name, settings):
            yield value.strip(), name
        if "://" in value or "password=" in value.lower() or name.endswith("_HEADERS"):
            yield from ((secret, name) for secret in _secrets_inside(value))


def register_secrets_of(settings: Settings) -> None:
    """Register every secret in the settings for redaction.

    That includes values in `.env` that the environment overrides.
    """
    for variables in (settings.env, settings.dotenv):
        for secret, name in secrets_in(variables, settings):
            register_secret(secret, name)
    for server in settings.config.mcp.values():
        keep_secrets_of_server(server, settings)


def keep_secrets_of_server(server: McpServer, settings: Settings) -> None:
    """Register the secrets in an MCP server's variables, URL and arguments for redaction.

    A server's variables can have any name, so a value that looks random also counts as a secret.
    """
    given = {name: settings.get(name) or "" for name in server.pass_env} | server.env
    found = [
        *secrets_in(given, settings),
        *((value, name) for name, value in given.items() if _RANDOM.fullmatch(value)),
    ]
    found += [(settings.get(server.token_env) or "", server.token_env)] if server.token_env else []
    written = [secret for text in (server.url or "", *server.args) for secret in _secrets_inside(text)]
    written += [
        value for flag, value in pairwise(server.args) if flag[:1] == "-" and _THE_USERS.fullmatch(flag)
    ]
    for secret, name in (*found, *((secret, "an MCP server's settings") for secret in written)):
        register_secret(secret, name)


def _secrets_inside(text: str) -> list[str]:
    named = (value for name, value in _NAMED_VALUE.findall(text) if _THE_USERS.fullmatch(f"_{name}"))
    found = [*_PASSWORD_IN_URL.findall(text), *named]
    return [*found, *map(unquote, found)]
