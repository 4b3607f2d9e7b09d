"""Rondel's logger: structlog on top of `logging`, so a host program's own set-up stays in charge."""

from __future__ import annotations

import logging
import traceback
from collections.abc import MutableMapping
from typing import Any

import structlog

from rondel_core.redaction import redact
from rondel_core.text import printable


class LogFields(dict[str, Any]):
    """A log record's message. Handlers that know nothing of structlog print it as `event key=value`."""

    def __str__(self) -> str:
        pairs = (f"{key}={value}" for key, value in self.items() if key != "event" and value is not None)
        return printable(" ".join([str(self.get("event", "")), *pairs]))


def _to_record(logger: Any, method: str, event: MutableMapping[str, Any]) -> Any:
    if event.pop("exc_info", None):
        event["exception"] = traceback.format_exc()
    fields = LogFields(
        {key: redact(value) if isinstance(value, str) else value for key, value in event.items()}
    )
    return (fields,), {}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("rondel"),
    processors=[structlog.stdlib.filter_by_level, structlog.contextvars.merge_contextvars, _to_record],
    wrapper_class=structlog.stdlib.BoundLogger,
    context_class=dict,
).bind()
