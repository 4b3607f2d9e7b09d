"""The environment that a command is given."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from rondel_core.config.secrets import holds_a_models_key, secrets_in, withheld_from_commands
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ShellStep

_LOOPBACK = "127.0.0.1"


def inherited_by(
    step: ShellStep, settings: Settings, *, is_users_own: bool, only_secrets: Collection[str] | None = None
) -> dict[str, str]:
    """The variables of the worker's environment that a command inherits.

    A flow's command does not get Rondel's own secrets, but a program started with `rondel exec`
    (`is_users_own`) does. A metered command of either kind gets no model provider's key. A command
    in a copy of a repository runs a model's code, so it gets `only_secrets` and no others.
    """

    def may_have(name: str, value: str) -> bool:
        if step.metered and holds_a_models_key(name, value, settings):
            return False
        if only_secrets is None:
            return is_users_own or not withheld_from_commands(name, settings)
        is_secret = withheld_from_commands(name, settings) or any(secrets_in({name: value}, settings))
        return name in only_secrets or not (is_secret or holds_a_models_key(name, value, settings))

    return {name: value for name, value in os.environ.items() if may_have(name, value)}


def through_gateway(env: Mapping[str, str], url: str, key: str, settings: Settings) -> dict[str, str]:
    upstream = urlsplit(settings.outside_gateway.get("OPENAI_BASE_URL") or "")
    no_proxy = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), _LOOPBACK)))
    # Keeps sets, and prompts made from them, in the same order.
    return {
        "PYTHONHASHSEED": "0",
        **env,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "RONDEL_GATEWAY_URL"), url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "RONDEL_GATEWAY_KEY"), key),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy),
        "RONDEL_UPSTREAM_URL": upstream._replace(netloc=upstream.netloc.rpartition("@")[2]).geturl(),
    }
