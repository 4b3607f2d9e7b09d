"""The embedded engine: one Temporal server under RONDEL_HOME, shared by every Rondel process."""

from __future__ import annotations

import fcntl
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

from rondel_client.temporal.embedded import supervisor
from rondel_client.temporal.embedded.binary import find_or_fetch_binary
from rondel_client.temporal.embedded.supervisor import is_held, locked, read_state, write_state
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.private_files import private_folder, private_secret
from rondel_core.text import excerpt

_HOST = "127.0.0.1"
_KEY_BYTES = 32
_START_SECONDS = 60
_LARGEST_LOG_BYTES = 5_000_000
# Options that speed up the server. Without them a turn's overhead is about five times as high.
TUNING = (
    *("--sqlite-pragma", "journal_mode=WAL"),
    # With this setting a power cut may lose Temporal's last writes. The store still has the results, so no
    # call is paid for again.
    *("--sqlite-pragma", "synchronous=NORMAL"),
    *("--dynamic-config-value", "system.enableActivityEagerExecution=true"),
    *("--dynamic-config-value", "history.transferProcessorMaxPollRPS=1000"),
    # Without the next three settings, continue-as-new and short timers would each wait up to a second.
    *("--dynamic-config-value", 'history.workflowIdReuseMinimalInterval="0s"'),
    *("--dynamic-config-value", "history.timerProcessorMaxPollRPS=1000"),
    *("--dynamic-config-value", 'history.timerProcessorMaxTimeShift="50ms"'),
    # Each `run` has a task queue of its own, served by one process, so the default of four partitions for a
    # queue gains nothing.
    *("--dynamic-config-value", "matching.numTaskqueueWritePartitions=1"),
    *("--dynamic-config-value", "matching.numTaskqueueReadPartitions=1"),
)


class EmbeddedEngine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.folder = settings.home / "engine"
        self._database = self.folder / "temporal.db"
        self.log_path = settings.home / "logs" / "temporal.log"
        self._attachment = ExitStack()
        self.key: bytes | None = None
        """The key that seals messages that pass through the server. None until `attach` loads it."""

    @property
    def address(self) -> str | None:
        """Where the server listens, or None if it is not running."""
        port = read_state(self.folder).get("port")
        return f"{_HOST}:{port}" if port and is_held(self.folder / "server.lock") else None

    @property
    def in_use(self) -> bool:
        with suppress(FileNotFoundError):
            try:
                with locked(self.folder / "attached.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
                    pass
            except BlockingIOError:
                return True
        return False

    def attach(self) -> str:
        """Start the server if need be, and keep it from idling out until `detach`."""
        self.detach()
        try:
            for folder in (self.folder, self.log_path.parent):
                private_folder(folder)
            self.key = bytes.fromhex(
                private_secret(self._settings.home / "engine-key", secrets.token_hex(_KEY_BYTES))
            )
            self._attachment.enter_context(locked(self.folder / "attached.lock", fcntl.LOCK_SH))
            (self.folder / "attached.lock").touch()
            return self.ensure_running()
        except (OSError, ValueError) as error:
            raise UnavailableError(
                f"The embedded engine cannot start in {self.folder}: {error}. Set RONDEL_HOME to a folder that you can write.",
                code="ENGINE_UNAVAILABLE",
            ) from None

    def detach(self) -> None:
        self._attachment.close()

    def ensure_running(self) -> str:
        with locked(self.folder / "start.lock"):
            if self.address is None:
                self._set_aside_if_damaged()
                self._spawn(self._command())
            elif not is_held(self.folder / "supervisor.lock"):
                self._spawn([])
            give_up = time.monotonic() + _START_SECONDS
            while (address := self.address) and time.monotonic() < give_up:
                with suppress(OSError), socket.create_connection((_HOST, int(address.rpartition(":")[2])), 1):
                    return address
                time.sleep(0.02)
        last_words = " ".join(self.log_path.read_text(errors="replace").splitlines()[-2:])[-400:]
        raise UnavailableError(
            f"Temporal's server did not start: {last_words or 'it said nothing'}. Its log is {self.log_path}.",
            code="ENGINE_UNAVAILABLE",
        )

    def stop(self) -> bool:
        """Stop the server and wait for its supervisor to exit. Return False if no server was running."""
        if self.address is None:
            return False
        with locked(self.folder / "start.lock"):
            supervisor.stop_server(self.folder)
            with locked(self.folder / "supervisor.lock"):
                return True

    def damage(self) -> str | None:
        """Check the server's SQLite file, and return a description of any damage, or None.

        Call this only while the server is not running.
        """
        if not self._database.exists():
            return None
        try:
            with closing(sqlite3.connect(self._database)) as database:
                database.execute("SELECT COUNT(*) FROM namespaces")
                verdict = database.execute("PRAGMA quick_check(1)").fetchone()[0]
        except sqlite3.DatabaseError as error:
            is_damage = error.sqlite_errorcode & 0xFF in (
                sqlite3.SQLITE_ERROR,
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            )
            return str(error) if is_damage else None
        return None if verdict == "ok" else excerpt(verdict)

    def _set_aside_if_damaged(self) -> None:
        """Rename the server's SQLite file to `damaged.db` if it is damaged, so that the server starts afresh.

        No work is lost: a run whose workflow is gone starts again from its results in the store.
        """
        if (damage := self.damage()) is None:
            return
        for ending in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                (self.folder / f"temporal.db{ending}").replace(self.folder / f"damaged.db{ending}")
        log.warning(
            "the embedded engine's file was damaged, so runs go on from the store",
            reason=damage,
            kept_as=str(self.folder / "damaged.db"),
        )

    def _command(self) -> list[str]:
        binary = find_or_fetch_binary(self._settings)
        port = _free_port(read_state(self.folder).get("port", 0))
        write_state(self.folder, port=port)
        ui_port = self._settings.number("RONDEL_TEMPORAL_UI_PORT", 0)
        return [
            *(str(binary), "server", "start-dev", "--ip", _HOST, "--port", str(port)),
            *("--db-filename", str(self._database), "--log-level", "error"),
            *(("--ui-port", f"{ui_port:.0f}") if ui_port else ("--headless",)),
            *TUNING,
        ]

    def _spawn(self, command: list[str]) -> None:
        idle_seconds = str(self._settings.number("RONDEL_IDLE_SECONDS", 600))
        env = {name: os.environ[name] for name in ("PATH", "TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
        too_long = self.log_path.exists() and self.log_path.stat().st_size > _LARGEST_LOG_BYTES
        with self.log_path.open("wb" if too_long else "ab") as server_log:
            subprocess.run(
                [sys.executable, "-I", "-S", supervisor.__file__, str(self.folder), idle_seconds, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=server_log,
                cwd=self.folder,
                # The server outlives this process, so it gets a minimal environment, with no API keys.
                env=env | {"HOME": str(self.folder)},
                start_new_session=True,
            )


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, preferred))
        except OSError:
            probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])
