"""Addresses on this machine. They need no key, and what is sent to them never goes through a proxy."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Iterable
from urllib.parse import urlsplit

_USUAL_HOSTS = ("localhost", "127.0.0.1", "::1")


def is_loopback(url: str) -> bool:
    host = _host_of(url)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def keep_off_proxies(urls: Iterable[str] = ()) -> None:
    """Add this machine's usual names, and those among these URLs, to `no_proxy`.

    The environment is changed because every HTTP client reads it: Rondel's own, those that a user's code
    makes for the gateway, and those in the commands that Rondel starts.
    """
    from urllib.request import getproxies

    proxies = getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies.keys() & {"http", "https", "all"} or "*" in exempt:
        return
    for scheme in proxies.keys() & {"http", "https"}:
        # On macOS the proxies may come from the system's settings, which Python ignores once `no_proxy` is
        # set. Copy them into the environment, so that they stay in use.
        os.environ.setdefault(f"{scheme}_proxy", proxies[scheme])
    hosts = [*exempt, *_USUAL_HOSTS, *(_host_of(url) for url in urls if is_loopback(url))]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys(hosts))


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
