"""The compose file and the steps of the deployment pages."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from rondel.testing import Reply
from rondel_client.temporal.embedded.binary import find_or_fetch_binary
from rondel_client.temporal.embedded.engine import TUNING
from rondel_formats.settings_files import load_settings
from support import ROOT, echo, flow, lacking

pytestmark = pytest.mark.team


def test_the_compose_file():
    command = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        lacking("docker-compose is not installed")
    printed = subprocess.check_output(
        [*command, "--env-file", os.devnull, "config", "--format", "json"],
        cwd=ROOT,
        env=os.environ | {"OPENAI_API_KEY": "from-the-shell"},
    )
    services = json.loads(printed)["services"]
    for name, service in services.items():
        assert "build" in service or service["image"].partition(":")[2][0].isdigit(), name
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name
        assert (
            "healthcheck" in service or "build" in service or service["restart"].startswith("on-failure")
        ), name
        assert all(
            Path(each["source"]).exists() for each in service.get("volumes", ()) if each["type"] == "bind"
        )
    assert services["worker"]["environment"]["OPENAI_API_KEY"] == "from-the-shell"
    assert {"ports", "container_name"}.isdisjoint(services["worker"])
    assert services["postgres"]["volumes"][0]["type"] == "volume"


def test_composes_temporal_is_tuned_as_the_embedded_one_is():
    embedded = dict(word.split("=") for word in TUNING if word.startswith(("system.", "history.")))
    composed = yaml.safe_load((ROOT / "deploy/temporal-tuning.yaml").read_text())
    assert composed == {name: [{"value": json.loads(value)}] for name, value in embedded.items()}


@pytest.mark.long
def test_a_backup_of_the_store_alone_is_enough_to_go_on(cli, client, model, postgres, rondel_env):
    """The new namespace, made by compose's own job, stands for a Temporal that has lost everything."""
    model.script(echo, Reply("two", hold=threading.Event()), echo)
    worker = cli.worker()
    client.start(flow({"prompt": "one"}, {"prompt": "two"}, {"prompt": "three"}), id="r")
    model.wait_for(2)
    dump = postgres.dump(rondel_env["RONDEL_DATABASE_URL"])
    worker.kill()

    restored = cli.but(RONDEL_DATABASE_URL=postgres.new_database(), TEMPORAL_NAMESPACE="restored")
    postgres.restore(dump, restored.env["RONDEL_DATABASE_URL"])
    path = f"{find_or_fetch_binary(load_settings()).parent}:{os.environ['PATH']}"
    for _ in range(2):
        subprocess.run(
            ["sh", ROOT / "deploy/temporal-namespace.sh"],
            env=os.environ | restored.env | {"PATH": path},
            check=True,
        )
    restored.worker()
    assert restored("wait", "r").stdout == "three\n"
    assert [request.prompt for request in model.requests] == ["one", "two", "two", "three"]
