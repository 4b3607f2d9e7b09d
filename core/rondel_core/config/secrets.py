"""The one list of the environment's secrets."""

from __future__ import annotations

import re

from rondel_core.config.providers import key_variables
from rondel_core.config.settings import Settings
from rondel_core.redaction import keep_secret

_RONDELS = re.compile(
    r".*_API_KEY|RONDEL_DATABASE_URL|RONDEL_API_TOKEN|TEMPORAL_TLS.*|OTEL_.*_HEADERS|PGPASSWORD"
)
_OTHER_MAKERS = "AZURE CEREBRAS CODEX COHERE DEEPSEEK FIREWORKS GROQ MISTRAL MOONSHOT PERPLEXITY TOGETHER XAI"
_OTHER_MODEL_KEYS = {"ANTHROPIC_AUTH_TOKEN", *(f"{maker}_API_KEY" for maker in _OTHER_MAKERS.split())}
_SHORTEST_KEY = 12
_THE_USERS = re.compile(r".*_(?:KEY|KEY_DATA|TOKEN|SECRET|PASSWORD)")
_NOT_SECRET_ITSELF = re.compile(r"TEMPORAL_TLS.*(?:_PATH|_NAME)|RONDEL_DATABASE_URL")
"""These show in errors, where they help. The store's driver hides the URL's password."""


def withheld_from_commands(name: str, settings: Settings) -> bool:
    """Rondel's own, and the providers'. A command does get the user's others, such as GITHUB_TOKEN, to do its job."""
    receivers = settings.config.notify.values()
    named = key_variables(settings) | {
        each for receiver in receivers for each in (receiver.url_env, receiver.secret_env)
    }
    named |= {server.token_env for server in settings.config.mcp.values()}
    return name in named or _RONDELS.fullmatch(name) is not None


def holds_a_models_key(name: str, value: str, settings: Settings) -> bool:
    """By its name, or as a copy of one under another."""
    names = key_variables(settings) | _OTHER_MODEL_KEYS
    keys = (settings.get(each) or "" for each in names)
    return bool(value.strip()) and (
        name in names or any(len(key) >= _SHORTEST_KEY and key in value for key in keys)
    )


def keep_secrets_of(settings: Settings) -> None:
    """From now on, the values of both kinds are redacted."""
    for name, value in settings.env.items():
        is_secret = _THE_USERS.fullmatch(name) or withheld_from_commands(name, settings)
        if is_secret and not _NOT_SECRET_ITSELF.fullmatch(name):
            keep_secret(value.strip())
