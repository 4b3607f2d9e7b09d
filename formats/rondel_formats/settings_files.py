"""Reading the settings: the environment, `.env` and `config.toml`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

from platformdirs import user_data_path
from pydantic import ValidationError

from rondel_core.config.secrets import register_secrets_of
from rondel_core.config.settings import Config, McpServer, Notify, Price, Provider, Settings, Spending
from rondel_core.errors import InputError, did_you_mean
from rondel_core.home_paths import expand_home
from rondel_formats.decoding import read_text
from rondel_formats.dotenv_file import read_dotenv, with_limits_of_dotenv
from rondel_formats.host_name import first_host_name

_PASTED_BY_MISTAKE = {
    "```": "the Markdown fence (```)",
    "\xa0": "the no-break spaces",
    "\u201c": "the curly quotes",
}


def load_settings(overrides: Mapping[str, str] | None = None, *, with_config: bool = True) -> Settings:
    owners, dotenv = {**os.environ, **(overrides or {})}, read_dotenv(Path(".env"))
    env = dotenv.values | owners
    named = env.get("RONDEL_HOME", "").strip()
    home = (expand_home(named) if named else user_data_path("rondel")).absolute()
    config = _config(home / "config.toml") if with_config else Config.model_construct()
    settings = with_limits_of_dotenv(Settings(home, env, config, first_host_name(home)), dotenv, owners)
    register_secrets_of(settings)
    return settings


def _config(path: Path) -> Config:
    if not os.access(path, os.F_OK):
        return Config.model_construct()
    import tomllib

    text = read_text(path, "settings file")
    try:
        return Config.model_validate(tomllib.loads(text, parse_float=Decimal))
    except tomllib.TOMLDecodeError as error:
        pasted = (f" Remove {name}." for mark, name in _PASTED_BY_MISTAKE.items() if mark in text)
        raise InputError(f"{path} is not valid TOML: {error}.{''.join(pasted)}", code="BAD_SETTING") from None
    except ValidationError as error:
        faults = [_fault(each["loc"], each["type"], each["msg"]) for each in error.errors()]
        raise InputError(f"{path}: {' '.join(faults)}", code="BAD_SETTING") from None


def _fault(location: tuple[int | str, ...], kind: str, message: str) -> str:
    place, key = ".".join(map(str, location)), str(location[-1])
    if key == "api_key" or (key == "api_key_env" and kind != "extra_forbidden"):
        return f"`{place}`: keep the key in an environment variable, and give that variable's name as `api_key_env`."
    if kind == "extra_forbidden":
        known = [
            name
            for table in (Config, Provider, Price, Spending, Notify, McpServer)
            for name in table.model_fields
        ]
        dotted = (
            ' Put a name that has a dot in quotes, as in [prices."gpt-4.1"].'
            if location[0] == "prices"
            else ""
        )
        return f"`{place}` is not a setting.{did_you_mean(key, known) or dotted}"
    return f"`{place}`: {message.removeprefix('Value error, ')}."
