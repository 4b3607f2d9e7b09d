"""The one list of the environment's secrets."""

from __future__ import annotations

import re

from rondel_core.config.providers import key_variables
from rondel_core.config.settings import Settings
from rondel_core.redaction import keep_secret

_RONDELS = re.compile(
    r".*_API_KEY|RONDEL_DATABASE_URL|RONDEL_API_TOKEN|TEMPORAL_TLS.*|OTEL_.*_HEADERS|PGPASSWORD"
)
_THE_USERS = re.compile(r".*_(?:KEY|KEY_DATA|TOKEN|SECRET|PASSWORD)")
_NOT_SECRET_ITSELF = re.compile(r"TEMPORAL_TLS.*(?:_PATH|_NAME)|RONDEL_DATABASE_URL")
"""These show in errors, where they help. The store's driver hides the URL's password."""


def withheld_from_commands(name: str, settings: Settings) -> bool:
    """Rondel's own, and the providers'. A command does get the user's others, such as GITHUB_TOKEN, to do its job."""
    receivers = settings.config.notify.values()
    named = key_variables(settings) | {
        each for receiver in receivers for each in (receiver.url_env, receiver.secret_env)
    }
    return name in named or _RONDELS.fullmatch(name) is not None


def keep_secrets_of(settings: Settings) -> None:
    """From now on, the values of both kinds are redacted."""
    for name, value in settings.env.items():
        is_secret = _THE_USERS.fullmatch(name) or withheld_from_commands(name, settings)
        if is_secret and not _NOT_SECRET_ITSELF.fullmatch(name):
            keep_secret(value.strip())
