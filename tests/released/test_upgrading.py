"""Runs that the code of 0.1.0 began, and was killed in, are finished by today's. That code comes from git."""

import os
import subprocess
import threading

import pytest

from crash.test_scripts import CLEAN_RESULT, SCRIPT, printed, python
from crash.test_scripts import answer as script_answer
from formats.dialects.samples import ITERATE, RUNTYPE, ZEN_UNTIL
from rondel.testing import Reply
from support import ROOT, TAGLINE, in_bash, sized, tagline_answer

COMMIT = "1740aa6"
FOLDERS = ("", "core", "store", "workflows", "activities", "client", "worker")


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("0.1.0")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history back to {COMMIT}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return os.pathsep.join(str(folder / each) for each in FOLDERS)


@pytest.fixture
def old_cli(cli, old_code):
    where = in_bash("python -c 'import rondel; print(rondel.__file__)'", PYTHONPATH=old_code)
    assert where.startswith(old_code.split(os.pathsep)[0])
    return cli.but(PYTHONPATH=old_code)


def kill_in_request(number, model, answer, start):
    model.script(*[answer] * (number - 1), Reply("held", hold=threading.Event()), answer)
    process = start()
    model.wait_for(number)
    process.kill()
    process.wait()


def asked(requests):
    return [request.messages for request in requests]


DIALECTS = {
    "native": (TAGLINE, [], tagline_answer(1, 3, 2, 10)),
    "zen": (ZEN_UNTIL, ["--var", "SUBJECT=tea"], lambda request: f"No. {len(request.prompt)}"),
    "runtype": (RUNTYPE, ["--var", "text=tea"], lambda request: {"notes": len(request.prompt)}),
    "iterate": (ITERATE, ['{"thing": "a cat"}'], lambda request: f"Turn {len(request.messages)}"),
}


@pytest.mark.parametrize("dialect", sized(["runtype"], DIALECTS))
def test_a_flow_of_each_dialect(dialect, cli, old_cli, client, model):
    source, arguments, answer = DIALECTS[dialect]
    file = cli.file(source)
    kill_in_request(3, model, answer, lambda: old_cli.spawn("run", file, *arguments, "--id", "old"))
    resumed = client.resume("old")
    before = list(model.requests)
    clean = cli.json("run", file, *arguments, status=(0, 3))
    assert (resumed.output, resumed.stop_reason) == (clean["output"], clean["stop_reason"])
    assert asked(before[:2] + before[3:]) == asked(model.requests[len(before) :])


def test_a_python_script(cli, old_cli, model):
    cli.file(SCRIPT, "script.py")
    kill_in_request(6, model, script_answer, lambda: python(old_cli))
    assert printed(python(cli)) == CLEAN_RESULT
    assert len(model.requests) == 9
