"""Enforcing a policy on Linux. Landlock needs no privilege and no program, and works in ordinary containers."""

from __future__ import annotations

import ctypes
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rondel_repositories.sandbox.policy import Policy

_CREATE_RULESET, _ADD_RULE = 444, 445
_ASK_FOR_VERSION, _RULE_ON_A_PATH = 1, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_EVERYTHING = (1 << 15) - 1
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SIGNALS = 1 << 1
# Before version 3, Landlock cannot stop a file from being truncated. From version 6, it can stop signals.
_LEAST_VERSION, _VERSION_WITH_SIGNALS = 3, 6
_libc = ctypes.CDLL(None, use_errno=True)


def ruleset_for(policy: Policy) -> int:
    """Give the descriptor of a ruleset, which the caller must close. Raises `OSError` if Linux cannot make one."""
    if (version := _call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)) < _LEAST_VERSION:
        raise OSError(f"Landlock is at version {version}")
    handled = struct.pack("QQQ", _EVERYTHING, 0, _SIGNALS * (version >= _VERSION_WITH_SIGNALS))
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    # Names can be listed everywhere, since programs list the folders above their own.
    _allow(ruleset, "/", _LIST)
    for paths, rights in (
        ([Path("/"), *policy.readable], _EXECUTE | _READ_FILE),
        (policy.writable, _EVERYTHING),
    ):
        for path in paths:
            for part in _around(str(path), [str(each) for each in policy.hidden]):
                _allow(ruleset, part, rights)
    return ruleset


def _around(path: str, hidden: Sequence[str]) -> Iterator[str]:
    """The paths that make up `path` without the hidden ones below it.

    Landlock can only allow, so a folder is hidden by allowing each of its siblings.
    """
    if not (below := [each for each in hidden if each.startswith(path.rstrip("/") + "/")]):
        yield path
        return
    with suppress(OSError):
        for entry in os.scandir(path):
            if entry.path not in below:
                yield from _around(entry.path, below)


def _allow(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # A path that is gone, or that this user cannot reach, needs no rule.
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            is_folder = stat.S_ISDIR(os.fstat(target).st_mode)
            _call(
                _ADD_RULE,
                ruleset,
                _RULE_ON_A_PATH,
                struct.pack("=Qi", rights if is_folder else rights & _OF_A_FILE, target),
                0,
            )
        finally:
            os.close(target)


def _call(number: int, *arguments: int | bytes | None) -> int:
    given = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := int(_libc.syscall(*given))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
