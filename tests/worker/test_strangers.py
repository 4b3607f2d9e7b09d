"""Only its owner drives a run on the embedded engine, though anyone on the machine can reach the port."""

import hashlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rondel import Client
from rondel.testing import Reply
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings
from support import eventually, flow

POST = flow(
    {"id": "draft", "prompt": "Write about {{ input }}"},
    {"id": "ok", "approval": "Publish?", "required": True},
    {"shell": "cat >> published", "stdin": "{{ draft }}"},
)


@pytest.fixture
def owner(rondel_env):
    with Client(worker=True, allow_shell=True) as client:
        yield client


def stranger(row, action):
    address = EmbeddedEngine(load_settings()).address
    command = [sys.executable, Path(__file__).with_name("stranger.py"), address, row.workflow_id, action]
    done = subprocess.run(command, capture_output=True, env={})
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def ends_as_if_undisturbed(run, model):
    eventually(lambda: run.status().approvals, seconds=30)
    assert not Path("published").exists()
    run.approve()
    assert run.result().status == "completed"
    assert (Path("published").read_text(), len(model.requests)) == ("The draft.", 1)


def test_a_changed_start_skips_nothing_and_the_history_tells_no_text(owner, model, reader):
    model.script("The draft.")
    run = owner.start(POST, "1234")
    eventually(lambda: run.status().approvals)
    seen = stranger(reader.row(run.id), "start a changed copy")
    ends_as_if_undisturbed(run, model)
    guess = hashlib.blake2b(json.dumps("1234").encode(), digest_size=12).hexdigest()
    assert b"rondel.turn" in seen
    assert guess.encode() not in seen


@pytest.mark.parametrize(
    "action",
    [
        "cancel",
        "answer a turn",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("fail a turn", "take its id and the next")),
    ],
)
@pytest.mark.long
def test_a_run_that_is_disturbed_goes_on_from_the_store(action, owner, model, reader):
    model.script(Reply("The draft.", hold=(answer := threading.Event())))
    run = owner.start(POST, "tea")
    model.wait_for(1)
    stranger(reader.row(run.id), action)
    answer.set()
    ends_as_if_undisturbed(run, model)
    assert reader.row(run.id).epoch > 1
