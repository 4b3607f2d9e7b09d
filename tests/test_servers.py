"""What the tests' servers ask of Docker, through the real testcontainers and a stand-in for Docker's client."""

from unittest.mock import create_autospec

import pytest
from docker.models.containers import Container, ExecResult
from docker.utils import convert_port_bindings
from testcontainers.core.config import testcontainers_config
from testcontainers.core.docker_client import DockerClient

import servers


@pytest.fixture
def container():
    container = create_autospec(Container, instance=True)
    container.exec_run.return_value = ExecResult(0, b"")
    return container


@pytest.fixture
def docker(container, monkeypatch):
    client_class = create_autospec(DockerClient)
    client_class.return_value.create.return_value = container
    monkeypatch.setattr("testcontainers.core.container.DockerClient", client_class)
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)
    monkeypatch.setattr(servers, "docker_answers", lambda: True)
    return client_class.return_value


@pytest.mark.parametrize(("kind", "inner"), [(servers.Postgres, "5432/tcp"), (servers.Temporal, "7233/tcp")])
def test_a_container_is_published_at_a_fixed_port_on_loopback_only(docker, kind, inner):
    server = kind()
    bindings = convert_port_bindings(docker.create.call_args.kwargs["ports"])
    assert bindings == {inner: [{"HostIp": "127.0.0.1", "HostPort": str(server.port)}]}


def test_a_server_in_a_container_is_dumped_and_restored_by_its_own_programs(docker, container):
    server = servers.Postgres()
    server.restore(server.dump(f"{server.url}/old"), f"{server.url}/new")
    assert [" ".join(call.args[0]) for call in container.exec_run.call_args_list] == [
        "pg_dump -U rondel -Fc -f old.dump old",
        "pg_restore -U rondel -d new old.dump",
    ]


def test_a_dump_that_fails_in_a_container_says_why(docker, container):
    container.exec_run.return_value = ExecResult(1, b"no such database")
    server = servers.Postgres()
    with pytest.raises(AssertionError, match="no such database"):
        server.dump(f"{server.url}/old")
