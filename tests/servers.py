"""Real servers for the tests. PostgreSQL and Temporal are in containers if a Docker engine answers, else local programs."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

from rondel_client.temporal.embedded.binary import find_or_fetch_binary
from rondel_client.temporal.embedded.engine import TUNING
from rondel_formats.settings_files import load_settings
from support import eventually, free_port, lacking

_UNPRIVILEGED = "nobody" if os.geteuid() == 0 else None  # PostgreSQL and PgBouncer refuse to run as root.


@cache
def docker_answers():
    if os.environ.get("RONDEL_TEST_CONTAINERS") == "0" or not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def postgres_program(name):
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        lacking("there is neither a Docker engine nor PostgreSQL's server programs")
    return Path(initdb).resolve().with_name(name)


def _new_folder():
    folder = tempfile.mkdtemp()
    if _UNPRIVILEGED:
        shutil.chown(folder, _UNPRIVILEGED)
    return folder


class _Container:
    """Its port is fixed, so that it is still there after a restart."""

    def __init__(self, image, port, inner_port, command=None, **env):
        from testcontainers.core.container import DockerContainer

        self._container = DockerContainer(image, command=command, env=env)
        # `with_bind_ports` takes no address, and would open a server with no password to the network.
        self._container.ports[f"{inner_port}/tcp"] = ("127.0.0.1", port)
        self._container.start()

    def run_beside(self, *command):
        status, output = self._container.get_wrapped_container().exec_run(list(command), workdir="/tmp")
        assert status == 0, output.decode()

    def kill(self):
        self._container.get_wrapped_container().kill()

    def start(self):
        self._container.get_wrapped_container().start()

    def close(self):
        self._container.stop()


class _LocalPostgres:
    def __init__(self, port, synced):
        self._port, self._folder, self._synced = port, _new_folder(), synced
        self._call("initdb", "-U", "rondel", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        self.start()

    def kill(self):
        self._call("pg_ctl", "-w", "-m", "immediate", "stop")

    def start(self):
        self._call(
            "pg_ctl",
            "-w",
            "-l",
            "log",
            "-o",
            f"-p {self._port} -k {self._folder} -h 127.0.0.1 -N 200 -c fsync={self._synced}",
            "start",
        )

    def close(self):
        self.kill()
        shutil.rmtree(self._folder)

    def run_beside(self, program, *arguments):
        self._run(program, "-h", "127.0.0.1", "-p", str(self._port), *arguments)

    def _call(self, program, *arguments):
        self._run(program, "-D", f"{self._folder}/data", *arguments)

    def _run(self, program, *arguments):
        command = [postgres_program(program), *arguments]
        subprocess.run(command, user=_UNPRIVILEGED, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


class _LocalTemporal:
    def __init__(self, port, arguments):
        self._folder = tempfile.mkdtemp()
        self._command = [
            find_or_fetch_binary(load_settings()),
            *arguments,
            "--ip",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        self.start()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def start(self):
        self._process = subprocess.Popen(
            self._command, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def close(self):
        self.kill()
        shutil.rmtree(self._folder)


class _Server:
    def crash(self, meanwhile=lambda: None):
        """Stop it with no warning, and start it again on the same data."""
        self._program.kill()
        try:
            meanwhile()
        finally:
            self._program.start()
            self._await_ready()

    def __enter__(self):
        try:
            self._await_ready()
        except BaseException:
            self._program.close()
            raise
        return self

    def __exit__(self, *exception):
        self._program.close()


class Postgres(_Server):
    def __init__(self, synced=False):
        """A killed process loses the same with fsync or without. But with it, recovery syncs every test's database."""
        self.port = free_port()
        self.url = f"postgresql://rondel@127.0.0.1:{self.port}"
        self._program = (
            _Container(
                "postgres:16.10-bookworm",
                self.port,
                5432,
                POSTGRES_USER="rondel",
                POSTGRES_HOST_AUTH_METHOD="trust",
            )
            if docker_answers()
            else _LocalPostgres(self.port, synced)
        )

    def run(self, sql, database="postgres"):
        with psycopg.connect(f"{self.url}/{database}", autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.run(f"CREATE DATABASE {(name := f'test_{os.urandom(4).hex()}')}")
        return f"{self.url}/{name}"

    def dump(self, url):
        """Gives the dump's name. It is made beside the server, since `pg_dump` refuses a newer one than itself."""
        database = url.rpartition("/")[2]
        self._program.run_beside("pg_dump", "-U", "rondel", "-Fc", "-f", f"{database}.dump", database)
        return f"{database}.dump"

    def restore(self, dump, url):
        self._program.run_beside("pg_restore", "-U", "rondel", "-d", url.rpartition("/")[2], dump)

    def new_user(self, password):
        """The one user whose password is checked."""
        self.run(f"CREATE USER {(name := f'user_{os.urandom(4).hex()}')} PASSWORD '{password}'")
        rules = f"('host all {name} all scram-sha-256'), ('host all all all trust'), ('local all all trust')"
        self.run(f"COPY (VALUES {rules}) TO '{self.run('SHOW hba_file')[0][0]}'")
        loaded = self.run("SELECT pg_conf_load_time()")
        self.run("SELECT pg_reload_conf()")
        eventually(lambda: self.run("SELECT pg_conf_load_time()") != loaded)
        return name

    def _await_ready(self):
        eventually(lambda: self.run("SELECT 1"), psycopg.OperationalError)


@contextmanager
def pgbouncer(postgres):
    """In transaction mode, with fewer sessions than a worker has connections. Gives what stands for `postgres.url`."""
    if (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")) is None:
        lacking("PgBouncer is not installed")
    folder, port = Path(_new_folder()), free_port()
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=rondel\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
    )
    process = subprocess.Popen([program, "-q", "pgbouncer.ini"], user=_UNPRIVILEGED, cwd=folder)
    try:
        url = f"postgresql://rondel@127.0.0.1:{port}"
        eventually(lambda: psycopg.connect(f"{url}/postgres").close() is None, psycopg.OperationalError)
        yield url
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)


class Temporal(_Server):
    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        arguments = ["server", "start-dev", "--headless", "--db-filename", "temporal.db", *TUNING]
        self._program = (
            _Container(
                "temporalio/temporal:1.7.0",
                self.port,
                7233,
                [*(word.replace("temporal.db", "/tmp/temporal.db") for word in arguments), "--ip", "0.0.0.0"],
            )
            if docker_answers()
            else _LocalTemporal(self.port, arguments)
        )

    def _await_ready(self):
        health = [find_or_fetch_binary(load_settings()), "workflow", "count", "--address", self.address]
        eventually(lambda: subprocess.run(health, capture_output=True).returncode == 0)


class Link:
    """A stretch of network in front of a local port. While it is cut, bytes wait and neither end is told."""

    def __init__(self, target_port, up):
        self._target, self._up, self._sockets = target_port, up, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))]
                self._sockets += ends
                for source, sink in (ends, ends[::-1]):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while (block := source.recv(65536)) and self._up.wait():
                sink.sendall(block)
        self._up.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def webhook_receiver():
    """It keeps each message, and after `seconds` answers with `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            time.sleep(server.seconds)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.messages, server.status, server.seconds = [], 204, 0
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
