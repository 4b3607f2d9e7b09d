"""Where a notification goes, and its signature by the Standard Webhooks convention."""

from __future__ import annotations

import base64
import binascii
import hashlib
import hmac
from dataclasses import dataclass, field

from rondel_core.config.settings import Notify, Settings
from rondel_core.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Receiver:
    name: str
    config: Notify
    url: str = field(repr=False)
    secret: bytes | None = field(repr=False)

    @property
    def digest(self) -> str:
        """Stands for it in the store, since a URL can be a secret."""
        return hashlib.sha256(f"{self.name} {self.url}".encode()).hexdigest()

    @property
    def gone_message(self) -> str:
        return (
            f"The receiver `{self.name}` has answered 410 Gone, so it is sent nothing more. "
            "To use it again, change its URL or its name."
        )

    def headers(self, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(timestamp),
        }
        if self.secret:
            digest = hmac.digest(self.secret, f"{message_id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return headers


def notify_config(name: str, settings: Settings) -> Notify:
    if name not in settings.config.notify:
        hint = did_you_mean(name, settings.config.notify) or " Add it, with `url_env`."
        raise InputError(f"{settings.config_path} has no [notify.{name}].{hint}", code="UNKNOWN_RECEIVER")
    return settings.config.notify[name]


def receiver_for(name: str, settings: Settings) -> Receiver:
    config = notify_config(name, settings)
    url, secret = settings.get(config.url_env) or "", settings.get(config.secret_env or "")
    if not url.startswith(("http://", "https://")):
        raise InputError(f"Set {config.url_env} to the URL that `{name}` is notified at.", code="BAD_SETTING")
    if config.secret_env is None:
        return Receiver(name, config, url, None)
    try:
        key = base64.b64decode((secret or "").removeprefix("whsec_") + "==")
    except (binascii.Error, ValueError):
        key = b""
    if not key:
        raise InputError(
            f"Set {config.secret_env} to `whsec_` and some base64, as from `openssl rand -base64 32`.",
            code="BAD_SETTING",
        )
    return Receiver(name, config, url, key)
