"""Putting the hooks in place. That happens once, when a process first runs one of the user's functions.

Each hook looks at the context of its caller, and does nothing outside a step. A library that is imported later
is hooked then.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.process import BaseProcess

from wrapt import register_post_import_hook, wrap_function_wrapper

from rondel_activities.hooks import concurrency, http_clients, writes

_installing = threading.Lock()


def install_hooks() -> None:
    with _installing:
        _install()


@cache
def _install() -> None:
    wrap_function_wrapper(asyncio.BaseEventLoop, "create_task", concurrency.create_task)
    wrap_function_wrapper(ThreadPoolExecutor, "submit", concurrency.submit_to_pool)
    wrap_function_wrapper(threading.Thread, "start", concurrency.start_thread)
    sys.addaudithook(concurrency.audit)
    sys.addaudithook(writes.audit)
    wrap_function_wrapper(BaseProcess, "start", concurrency.start_process)
    for name, hook in {
        "httpx2": http_clients.hook_httpx,
        "httpx": http_clients.hook_httpx,
        "requests": http_clients.hook_requests,
        "http.client": http_clients.hook_http_client,
        "aiohttp": http_clients.hook_aiohttp,
        "uvloop": lambda uvloop: wrap_function_wrapper(uvloop.Loop, "create_task", concurrency.create_task),
    }.items():
        register_post_import_hook(hook, name)
