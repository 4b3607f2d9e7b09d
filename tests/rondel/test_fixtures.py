"""The pytest fixtures, in a user's own test suite."""

import subprocess
import sys
from pathlib import Path

import pytest

from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings

SUITE = """
import time

import pytest

from rondel import Agent, Client

@pytest.fixture(scope="session", autouse=True)
def slow_to_tear_down():
    yield
    time.sleep(3)  # Long enough for whatever is still open to notice that the engine has stopped.

def test_it(slow_to_tear_down, rondel_env, scripted_model):
    scripted_model.script("Hello.")
    assert {use} == "Hello."
"""


@pytest.mark.parametrize(
    "use",
    ['Agent(instructions="Greet.").start("Hi").text', 'Client().run({"steps": [{"prompt": "Hi"}]}).output'],
    ids=["an agent", "a client that is never closed"],
)
@pytest.mark.long
def test_a_suite_leaves_no_engine_behind(use):
    Path("test_suite.py").write_text(SUITE.format(use=use))
    command = [sys.executable, "-m", "pytest", "--basetemp=inner", "test_suite.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    engine = EmbeddedEngine(load_settings({"RONDEL_HOME": str(Path("inner/rondel0").resolve())}))
    was_running = engine.stop()
    assert done.returncode == 0, done.stdout + done.stderr
    assert engine.folder.exists()
    assert not was_running


MODEL_ALONE = """
from rondel import Client

def test_it(scripted_model):
    scripted_model.script("Scripted.")
    with Client() as client:
        assert client.run({"steps": [{"prompt": "Hi"}]}).output == "Scripted."
"""


@pytest.mark.long
def test_the_scripted_model_alone_keeps_a_test_from_the_real_endpoint_and_the_real_store(client, model):
    """This test's own model and store stand for the user's real ones."""
    model.script("Real.")
    Path("test_suite.py").write_text(MODEL_ALONE)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--basetemp=inner", "test_suite.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (model.requests, client.list()) == ([], [])
