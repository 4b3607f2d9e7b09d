"""What a command printed reaches the next step whole, or the step fails."""

import sys
from pathlib import Path

import pytest

from support import echo, flow

DOCUMENT = "".join(f"Line {number} of the document.\n" for number in range(6000))


@pytest.mark.parametrize(("keys", "read"), [({"as_text": True}, "doc"), ({}, "doc.stdout")])
def test_a_model_is_shown_all_of_a_long_output(keys, read, client, model):
    Path("doc.txt").write_text(DOCUMENT)
    model.script("Read.")
    client.run(flow({"id": "doc", "shell": "cat doc.txt", **keys}, {"prompt": f"{{{{ {read} }}}}"}))
    assert model.requests[0].prompt.strip() == DOCUMENT.strip()


def test_a_proposer_that_changes_nothing_gains_nothing(client):
    loop = {"start": "input", "propose": [{"shell": "cat", "stdin": "{{ best.value }}"}], "max_iterations": 1}
    loop |= {"measure": [{"id": "size", "set": "draft.length"}], "minimize": "size"}
    assert client.run(flow({"optimize": loop}), DOCUMENT).output["improved"] is False


def test_an_output_that_cannot_be_whole_fails_its_step(client):
    for command, code in (
        ("yes | head -c 34000000", "LIMIT_EXCEEDED"),
        (r"printf 'caf\351'", "COMMAND_FAILED"),
    ):
        assert client.run(flow({"shell": command, "as_text": True})).error.code == code
    read = flow({"id": "log", "shell": "yes | head -c 34000000"}, {"set": "log.stdout.length"})
    assert client.run(read).error.code == "LIMIT_EXCEEDED"


def test_an_expression_can_tell_that_a_log_was_cut(client):
    steps = [{"id": "long", "shell": "seq 99999; exit 1"}, {"id": "short", "shell": "seq 9; exit 1"}]
    run = client.run(
        flow(*steps, output="[long.ok, long.truncated, short.ok, !short.truncated, long.stdout.slice(-6)]")
    )
    assert run.output == [False, True, False, True, "99999\n"]


AGENT = """
import json, os, signal, urllib.request

for number in range(6):
    if number == 3 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    body = json.dumps({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": str(number)}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)).read()
"""


def test_a_metered_command_that_is_killed_is_tried_again(client, model):
    model.script(echo)
    Path("agent.py").write_text(AGENT)
    run = client.run(flow({"shell": f"{sys.executable} agent.py", "metered": True, "retries": 3}))
    assert (run.output["ok"], len(model.requests)) == (True, 6)


@pytest.mark.parametrize(
    "keys",
    [
        {"shell": "kill -9 $$"},
        {"shell": "sh -c 'kill -TERM $$'; exit $?"},
        {"shell": "no-such-program"},
        {"shell": "exit 1", "metered": True},
    ],
    ids=lambda keys: keys["shell"],
)
def test_a_command_that_did_not_come_to_its_end_fails_unless_the_flow_looks(keys, client):
    failed = client.run(flow({"id": "job", **keys}, {"set": "job.stdout"}))
    assert failed.error.code == "COMMAND_FAILED"
    assert "`job.ok`" in failed.error.message
    assert client.run(flow({"id": "job", **keys}, {"set": "job.ok"})).output is False


def test_a_status_that_nothing_reads_is_in_the_runs_last_lines(cli):
    said = cli("run", cli.file(flow({"id": "publish", "shell": "exit 2"}))).stderr.splitlines()
    assert "`publish` exited with status 2" in said[-2]
