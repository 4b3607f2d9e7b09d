"""Each program on the real package and on Rondel, against one scripted endpoint. Then killed, and run again."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
from differential import agent_framework_programs, praisonai_programs  # noqa: F401
from differential.differences import LAST_CHECK
from differential.programs import PROGRAMS

from rondel.testing import Reply, ScriptedModel
from support import ROOT

MARK = re.compile("«([^«»]+)»")
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PRAISONAI_TELEMETRY_DISABLED": "true",
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
}
PAGES = {"praisonai_programs": "from-praisonai.md", "agent_framework_programs": "from-agent-framework.md"}


class Runner:
    def __init__(self, side, home):
        env = {"HOME": str(home), "PYTHONPATH": str(ROOT / "tests"), **NO_TELEMETRY}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "differential.runner", side],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=os.environ | {"PYTHONPATH": env["PYTHONPATH"]} if side == "rondel" else env,
        )

    def run(self, name, folder, env, meanwhile=None):
        folder.mkdir(exist_ok=True)
        print(
            json.dumps({"program": name, "folder": str(folder), "env": env}),
            file=self._process.stdin,
            flush=True,
        )
        process_id = int(self._process.stdout.readline())
        if meanwhile:
            try:
                meanwhile()
            finally:
                os.kill(process_id, signal.SIGKILL)
        self._process.stdout.readline()
        if not meanwhile:
            assert (folder / "result").exists(), (folder / "log").read_text()[-3000:]
            return json.loads((folder / "result").read_text())
        return None

    def close(self):
        self._process.communicate()


@pytest.fixture(scope="session")
def runner_of(tmp_path_factory):
    runners = {}
    yield (
        lambda side: (
            runners.get(side) or runners.setdefault(side, Runner(side, tmp_path_factory.mktemp(side)))
        )
    )
    for runner in runners.values():
        runner.close()


def told(request):
    by_role = {role: set() for role in ("system", "user", "assistant", "tool")}
    for message in request.messages:
        role = "system" if message["role"] == "developer" else message["role"]
        text = str(message.get("content") or "").replace("\\u00ab", "«").replace("\\u00bb", "»")
        by_role[role] |= set(MARK.findall(text))
    body = request.body
    speakers = MARK.findall(
        "".join(each["content"] for each in request.messages if each["role"] in ("system", "developer"))
    )
    who = "judge" if "answered" in json.dumps(body.get("response_format")) else next(iter(speakers), "model")
    settings = {name: body.get(name) for name in ("model", "seed", "top_p")}
    settings["max_tokens"] = body.get("max_tokens") or body.get("max_completion_tokens")
    return {role: sorted(marks) for role, marks in by_role.items()} | {"who": who, **settings}


class Endpoint(ScriptedModel):
    def __init__(self, program, hold_at=None):
        super().__init__(self._answer)
        self._program, self._hold_at, self._answered = program, hold_at, Counter()

    def _answer(self, request):
        if request.number == self._hold_at:
            return Reply("held", hold=threading.Event())
        who = told(request)["who"]
        self._answered[who] += 1
        replies = self._program.replies.get(who, [f"«{who}{self._answered[who]}»"])
        reply = replies if callable(replies) else replies[min(self._answered[who], len(replies)) - 1]
        return reply(request) if callable(reply) else reply

    def calls(self):
        calls = [told(request) for request in self.requests]
        return sorted(calls, key=json.dumps) if self._program.at_once else calls


def overlooking(differences, calls):
    for difference in differences:
        calls = [difference.overlook(call) for call in calls] if difference.overlook else calls
    return calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_agrees_and_survives_a_kill(name, runner_of, rondel_env, reader, tmp_path):
    program, side = PROGRAMS[name], name.partition(":")[0]
    ours = rondel_env | {"RONDEL_MODEL": "gpt-4o-mini"}
    with Endpoint(program) as their_endpoint, Endpoint(program) as our_endpoint:
        their_result = runner_of(side).run(name, tmp_path / "theirs", their_endpoint.env)
        own_store = {"RONDEL_DATABASE_URL": f"sqlite:///{tmp_path / 'clean.db'}"}
        our_result = runner_of("rondel").run(name, tmp_path / "ours", ours | our_endpoint.env | own_store)
    their_calls, our_calls = their_endpoint.calls(), our_endpoint.calls()

    assert (their_result, our_result) == (program.results or (their_result, their_result))
    compared = our_calls[:-1] if LAST_CHECK in program.differs else our_calls
    assert overlooking(program.differs, compared) == overlooking(program.differs, their_calls)
    if program.differs:
        assert (their_result, their_calls) != (our_result, our_calls), "It shows no difference."
    page = " ".join((ROOT / "docs" / PAGES[side]).read_text().split())
    assert [each.in_the_docs for each in program.differs if each.in_the_docs not in page] == []

    if len(our_calls) > 1:
        middle = len(our_calls) // 2 + 1
        with Endpoint(program, hold_at=middle) as endpoint:
            again = (name, tmp_path / "killed", ours | endpoint.env)
            runner_of("rondel").run(*again, meanwhile=lambda: endpoint.wait_for(middle))
            recorded, sent = sum(run.turns for run in reader.runs()), len(endpoint.requests)
            assert runner_of("rondel").run(*again) == our_result
        assert len(endpoint.requests) - sent == len(our_calls) - recorded
        assert program.at_once or recorded == middle - 1


def test_there_are_enough_programs():
    counts = Counter(name.partition(":")[0] for name in PROGRAMS)
    assert counts["praisonai_programs"] >= 40
    assert counts["agent_framework_programs"] >= 25
