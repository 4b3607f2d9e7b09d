"""The detached process that owns the embedded server, and stops it once nothing has used it for a while.

It runs as a script on the standard library alone. The files in its folder:

- `server.lock` is held by the server itself, since two servers would share one SQLite file unawares;
- `supervisor.lock` is held by this process;
- `attached.lock` is shared by every Rondel process that uses the server;
- `server.json` has the port, which a restart reuses, and the process ids.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_POLITE_SECONDS = 3


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[IO[bytes]]:
    with path.open("ab") as file:
        fcntl.flock(file, mode)
        yield file


def is_held(path: Path) -> bool:
    try:
        with locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "server.json").read_text()))
    except (OSError, ValueError):
        return {}


def write_state(folder: Path, **state: Any) -> None:
    draft = folder / f"server.{os.getpid()}.json"
    draft.write_text(json.dumps(state))
    draft.replace(folder / "server.json")


def stop_server(folder: Path) -> None:
    """Stop the server with SIGTERM, and with SIGKILL if it is still running a few seconds later.

    The server's state is always on disk, so there is no need to wait long for a clean exit.
    """
    for ending in (signal.SIGTERM, signal.SIGKILL):
        if (pid := read_state(folder).get("pid")) and is_held(folder / "server.lock"):
            with suppress(ProcessLookupError):
                os.kill(pid, ending)
            give_up = time.monotonic() + _POLITE_SECONDS
            while is_held(folder / "server.lock") and time.monotonic() < give_up:
                time.sleep(0.02)


def _supervise(folder: Path, idle_seconds: float, server: subprocess.Popen[bytes] | None) -> None:
    attached, in_use = folder / "attached.lock", time.time()
    while is_held(folder / "server.lock"):
        try:
            with locked(attached, fcntl.LOCK_EX | fcntl.LOCK_NB):
                # The lock is kept while stopping, so a newcomer waits and then starts a fresh server.
                if time.time() - max(in_use, attached.stat().st_mtime) > idle_seconds:
                    stop_server(folder)
        except BlockingIOError:
            in_use = time.time()
        except OSError:
            break
        time.sleep(0.2)
    if server is not None:
        # The server is still alive here only if its folder was deleted while it ran.
        server.kill()
        server.wait()


def main(folder: Path, idle_seconds: float, command: list[str]) -> None:
    """Fork into the background, start the server with `command`, and supervise the server until it stops.

    With an empty `command`, supervise a server that is already running, whose supervisor was killed.
    """
    if os.fork():
        return
    with locked(folder / "supervisor.lock"):
        server = None
        if command:
            with locked(folder / "server.lock") as lock:
                server = subprocess.Popen(command, pass_fds=[lock.fileno()], stdout=sys.stderr)
        pids = {"supervisor_pid": os.getpid()} | ({"pid": server.pid} if server else {})
        write_state(folder, **read_state(folder) | pids)
        # Closing stdout tells the process that launched the supervisor that it can stop waiting.
        os.close(sys.stdout.fileno())
        _supervise(folder, idle_seconds, server)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
