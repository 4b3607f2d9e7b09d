"""Sealing what passes through the embedded engine, whose port any user of the machine can reach.

A sealed message is encrypted with a key that only the engine's owner can read. It is also bound to its
purpose: a workflow's input to that workflow, a task to its workflow and activity, and a result to its task.
So another user cannot read a message, forge one, or replay one somewhere else.

A shared Temporal has its own access control, and its users read payloads in its UI. There nothing is sealed.
"""

from __future__ import annotations

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from rondel_core.messages.payloads import as_payload

_NONCE_BYTES = 12


class BrokenSealError(Exception):
    """The payload was not written by the engine's owner, or was written for another purpose."""


class Seal:
    def __init__(self, key: bytes | None = None) -> None:
        """With no key, messages pass as plain JSON."""
        self._cipher = AESGCM(key) if key else None

    @property
    def is_in_force(self) -> bool:
        """Whether messages are encrypted.

        If so, other users can reach this Temporal, and only the store and sealed messages can be trusted.
        """
        return self._cipher is not None

    def close(self, message: bytes, purpose: bytes) -> RawValue:
        if self._cipher is None:
            return as_payload(message)
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, message, purpose)
        return RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=sealed))

    def open(self, raw: RawValue, purpose: bytes) -> bytes:
        data = raw.payload.data
        if self._cipher is None:
            return data
        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], purpose)
        except (InvalidTag, ValueError):
            raise BrokenSealError from None


def for_start(workflow_id: str) -> bytes:
    return f"start {workflow_id}".encode()


def for_task(workflow_id: str | None, activity: str) -> bytes:
    return f"task {activity} {workflow_id}".encode()


def for_result(task: bytes) -> bytes:
    """The purpose that binds a result to its task.

    It is unique, because a task holds its run, its epoch, and a number that no other task of the epoch has.
    """
    return b"result " + task
