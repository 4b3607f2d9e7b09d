"""Where a notification goes, and its signature by the Standard Webhooks convention."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

from rondel_core.config.settings import Notify, Settings
from rondel_core.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Receiver:
    name: str
    config: Notify
    url: str = field(repr=False)
    signer: Webhook | None = field(repr=False)

    @property
    def digest(self) -> str:
        """A hash that identifies the receiver in the store, in place of a URL that may be a secret."""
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
        if self.signer:
            headers["webhook-signature"] = self.signer.sign(
                message_id, datetime.fromtimestamp(timestamp, UTC), body
            )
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
        return Receiver(name, config, url, Webhook(secret or ""))
    except (ValueError, EmptyWebhookSecretError):
        raise InputError(
            f"Set {config.secret_env} to `whsec_` and some base64, as from `openssl rand -base64 32`.",
            code="BAD_SETTING",
        ) from None
