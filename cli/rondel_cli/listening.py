"""Opening a port to listen on, with a clear error if that fails."""

from __future__ import annotations

import os
import socket

from rondel_core.errors import InputError

LOOPBACK = "127.0.0.1"


def listen_on(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        raise InputError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another with {flag}."
        ) from None


def host_and_port(address: str, flag: str) -> tuple[str, int]:
    """Parse `HOST:PORT` or `PORT`. With no host, the loopback address is used."""
    host, _, port = address.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise InputError(f"{flag} takes PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464. It got `{address}`.")
    return host.strip("[]") or LOOPBACK, int(port)
