"""Where logs go in Rondel's own processes: to standard error, as text or JSON lines."""

from __future__ import annotations

import logging
import sys
from typing import Any

import structlog

from rondel_core.config.settings import Settings
from rondel_core.errors import InputError
from rondel_core.logs import LogFields
from rondel_core.redaction import redact
from rondel_core.text import printable

_LEVELS = ("debug", "info", "warning", "error")
_ON_EVERY_LINE = ("run", "step", "iteration", "attempt")


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._stamp = structlog.processors.TimeStamper("iso" if as_json else "%H:%M:%S", utc=as_json)
        self._render: Any = (
            structlog.processors.JSONRenderer()
            if as_json
            else structlog.dev.ConsoleRenderer(colors=False, sort_keys=False)
        )

    def emit(self, record: logging.LogRecord) -> None:
        fields = (
            dict(record.msg)
            if isinstance(record.msg, LogFields)
            else {"event": record.getMessage(), "logger": record.name}
        )
        if record.exc_info:
            fields["exception"] = logging.Formatter().formatException(record.exc_info)
        event = {**dict.fromkeys(_ON_EVERY_LINE), **fields, "level": record.levelname.lower()}
        if not self._as_json:
            event = {key: value for key, value in event.items() if value is not None}
        line = self._render(None, "", self._stamp(None, "", event))
        try:
            # `sys.stderr` is looked up for each line, because the live progress display replaces it.
            print(printable(redact(line)), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def set_up_logs(
    settings: Settings, level: str | None, format: str | None, default_level: str = "warning"
) -> bool:
    """Send logs to standard error, and return whether they are in JSON.

    If they are, the caller should write no plain text among them.
    """
    level, as_json = log_options(settings, level, format)
    logging.basicConfig(handlers=[_Handler(as_json)], level=logging.WARNING, force=True)
    logging.getLogger("rondel").setLevel((level or ("info" if as_json else default_level)).upper())
    return as_json


def log_options(settings: Settings, level: str | None, format: str | None) -> tuple[str, bool]:
    format = (format or settings.get("RONDEL_LOG_FORMAT") or "text").lower()
    level = (level or settings.get("RONDEL_LOG_LEVEL") or "").lower()
    if level not in ("", *_LEVELS) or format not in ("text", "json"):
        raise InputError(f"The log level is one of {', '.join(_LEVELS)}, and the log format is text or json.")
    return level, format == "json"
