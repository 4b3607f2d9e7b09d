"""A worker is killed at each boundary of a turn, in each kind of flow, and now and then a server with it.

A seeded slice runs by default. `python3 dev.py test-crashes` runs it all, or some kinds with RONDEL_TEST_KIND.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import connection, forkserver
from pathlib import Path

import pytest
from providers.stand_in import config_for

from crash import victim
from git_repositories import git
from kinds import KINDS, RUN_ID, WIDE, answer, run_of
from rondel import Client, UnavailableError
from servers import Temporal
from support import eventually

WHOLE = os.environ.get("RONDEL_TEST_KILLS") == "all"
# Every live worker polls the store. On two cores, twenty of them spend most of the CPU on polling PostgreSQL.
LANES = {"sqlite": 20, "postgresql": 9}
PROTOCOLS = ("chat", "responses", "messages")
SLOWEST = ("optimize", "cases", "plan", "exec_repo")
PATIENCE = 600 if WHOLE else 180
# What one kill adds to a run that makes one call at a time: requests, and ledger rows.
EXTRA = {
    "after the row": (0, 1),
    "mid-stream": (1, 1),
    "after the answer": (1, 1),
    "answer not committed": (1, 1),
}


@dataclass
class Case:
    kind: str
    boundary: str
    nth: int
    outage: str | None = None
    forgetful: bool = False
    protocol: str = "chat"
    turns: str = "regular"


def times_reached(kind, boundary):
    if "continue" in boundary and kind in victim.OWN_CODE:
        return 0  # These are one step, and a history is renewed only between steps.
    if "continue" in boundary:
        return 2 if kind in ("repeat", "judge", "talk", "branches") else 1
    return 1 if boundary == "before the end" else 4


def repeats_of(kind):
    """Protocols and kinds of turn take turns, so three repeats give a case each of both. Slow kinds get one of each."""
    return 1 if kind in SLOWEST else 3 if kind in victim.OWN_CODE else 4


def cases_for(store_kind):
    chance = random.Random(store_kind)
    cases = [
        Case(kind, boundary, nth)
        for kind, boundary, nth in itertools.product(
            [*KINDS, *victim.OWN_CODE, "optimize", "plan"], victim.BOUNDARIES, (1, 2, 3, 4)
        )
        if nth <= times_reached(kind, boundary)
    ]
    for kind, boundary, nth in itertools.product(victim.IN_A_REPOSITORY, victim.AROUND_FILES, (1, 2, 3)):
        is_reached_once = boundary == "half a clone" or kind == "exec_repo"
        cases += [Case(kind, boundary, nth)] if nth == 1 or not is_reached_once else []
    # These fall in the start's cases, in a race, in the new best's cases, and in each side's held-out ones.
    for boundary in victim.BOUNDARIES:
        moments = (
            (2, 14)
            if "continue" in boundary
            else (1,)
            if boundary == "before the end"
            else (3, 14, 28, 36, 42)
        )
        cases += [Case("cases", boundary, nth) for nth in moments]
    cases += [Case("campaign", boundary, 1) for boundary in victim.IN_A_CAMPAIGN]
    chance.shuffle(cases)
    cases = [case for case in cases if case.kind in os.environ.get("RONDEL_TEST_KIND", case.kind).split(",")]
    if not WHOLE:
        pairs = zip(victim.BOUNDARIES, itertools.cycle(chance.sample(list(KINDS), len(KINDS))))
        pairs = [
            *pairs,
            ("mid-stream", "exec"),
            ("after the commit", "durable"),
            ("edit not recorded", "optimize"),
            ("waiting for the answer", "campaign"),
            ("asleep", "campaign"),
            ("branch not recorded", "plan"),
            ("after the commit", "exec_repo"),
            ("after the commit", "cases"),
            ("after the answer", "cases"),
        ]
        cases = [next(case for case in cases if (case.boundary, case.kind) == pair) for pair in pairs]
        cases = cases[store_kind == "sqlite" :: 2]  # The two stores share the boundaries between them.
    cases = [replace(case) for case in cases for _ in range(repeats_of(case.kind) if WHOLE else 1)]
    for case, protocol, turns in zip(
        cases, itertools.cycle(PROTOCOLS), itertools.cycle(("regular", "local"))
    ):
        case.protocol, case.turns = protocol, turns
    # SQLite has no server: each kill is already a crash of the store.
    servers = ["temporal", "postgresql"] if store_kind == "postgresql" else ["temporal"]
    for case, server in zip(
        cases[3::75] if WHOLE else cases[1::2], itertools.cycle(servers) if WHOLE else servers, strict=False
    ):
        case.outage = server
    return cases


class Matrix:
    def __init__(self, env, model, servers):
        self.env, self.model, self.servers = env, model, servers
        self.client, self.clean, self.asked = Client(env=env), {}, {}
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["crash.victim"])
        self.one_reader = threading.Lock()
        self.one_sorter, self.by_run, self.sorted = threading.Lock(), defaultdict(list), 0
        self.one_outage, self.numbers = threading.Lock(), itertools.count()

    def learn(self, cases):
        with victim.client_for(self.env) as client:
            for kind, protocol in {(case.kind, case.protocol) for case in cases}:
                run = victim.start(client, kind, f"case-{kind}_{protocol}", protocol)
                assert victim.see_through(run).status == "completed"
                self.clean[kind, protocol] = self.outcome(run.id, kind)
                self.asked[kind, protocol] = self.prompts(run.id)

    def prompts(self, run_id):
        turns = self.read(run_id, lambda run: run.transcript(prompts=True))
        return Counter(RUN_ID.sub("", as_key(turn.prompt)) for turn in turns)

    def faults_of(self, case):
        """What went wrong, as counts."""
        run_id = f"case-{next(self.numbers)}"
        env = self.env | {
            "RONDEL_TASK_QUEUE": run_id,
            "CASE_PROTOCOL": case.protocol,
            "RONDEL_TURNS": case.turns,
        }
        if "continue" in case.boundary:
            env["RONDEL_ACTIVITIES_PER_HISTORY"] = "1"
        # A server that is away as the victim starts makes it give up, having done nothing.
        for _ in range(5):
            with self.one_outage:
                pass
            if (
                ending := self.process(victim.start_and_die, env, run_id, case.kind, case.boundary, case.nth)
            ) != victim.SERVER_AWAY:
                break
        assert ending == -signal.SIGKILL, case
        recorded = self.prompts(run_id)
        sent_before = len(self.requests(run_id))
        if case.outage:
            with self.one_outage:
                self.servers[case.outage].crash()
        eventually(
            lambda: self.process(victim.survive, env, run_id, case.forgetful) != victim.SERVER_AWAY,
            seconds=PATIENCE,
        )

        sent, clean = self.requests(run_id), self.clean[case.kind, case.protocol]
        turns = self.read(run_id, lambda run: run.transcript(prompts=True))
        calls = self.read(run_id, lambda run: run.cost().calls)
        path_of = {as_key(turn.prompt): turn.path for turn in turns}
        # Steps that make the same request cannot be told apart by it, so they are counted under one path.
        alike = {turn.path: path_of[as_key(turn.prompt)] for turn in turns}
        unbilled = Counter(map(path_of.get, sent)) - Counter(
            alike.get(call.path, call.path) for call in calls
        )
        since = Counter(RUN_ID.sub("", each) for each in sent[sent_before:])
        repeated = since - (self.asked[case.kind, case.protocol] - recorded)
        extra = (len(sent) - len(clean["turns"]), len(calls) - len(clean["turns"]))
        faults = Counter(
            {
                "runs lost or changed": int(self.outcome(run_id, case.kind) != clean),
                "recorded calls repeated": sum(repeated[each] for each in recorded),
                "requests missing from the ledger": unbilled.total(),
                "rows left open": sum(call.state == "in_flight" for call in calls),
            }
        )
        if +faults and not case.forgetful:
            print(run_id, case, +faults, self.outcome(run_id, case.kind), clean, sep="\n")
        as_expected = case.kind in WIDE or extra == EXTRA.get(case.boundary, (0, 0))
        return faults, Counter(requests=len(sent), rows=len(calls), inexact=int(not as_expected))

    def outcome(self, run_id, kind):
        status, turns = self.read(run_id, lambda run: (run.status(), run.transcript()))
        said, functions = [(turn.path, turn.text) for turn in turns], Path(f"{run_id}.calls")
        return {
            "end": (status.stop_reason, RUN_ID.sub("", json.dumps(status.output))),
            "loops": sorted(
                (loop.path, loop.iterations, loop.stop_reason, loop.scores) for loop in status.loops
            ),
            "turns": sorted(said) if kind in WIDE else said,
            "tries": [(made.score, made.reason) for made in self.read(run_id, lambda run: run.tries())]
            if status.gains
            else [],
            "functions": functions.read_text() if functions.exists() else "",
            "files": self.files(run_id, kind) if kind in victim.IN_A_REPOSITORY else None,
        }

    def files(self, run_id, kind):
        labels = Path(self.env["RONDEL_HOME"]).glob("repositories/*/run")
        ours = next(label.parent for label in labels if label.read_text() == run_id)
        return {
            "branches": RUN_ID.sub("", git(run_id, "branch")),
            "commits": git(run_id, "log", "--format=%T", f"rondel/{run_id}"),
            "checkout": git(run_id, "status", "--porcelain"),
            "left": [*ours.glob("*/copies"), *ours.rglob("*.lock"), *Path(run_id).rglob("*.lock")],
        }

    def requests(self, run_id):
        with self.one_sorter:
            for request in self.model.requests[self.sorted :]:
                self.by_run[run_of(request)].append(as_key(request.messages))
                self.sorted += 1
            return list(self.by_run[run_id])

    def read(self, run_id, what):
        return eventually(lambda: [what(self.client.get(run_id))], UnavailableError)[0]

    def process(self, target, env, *arguments):
        process = self.processes.Process(target=target, args=(env, Path.cwd(), *arguments))
        # An exit status can be read only once, and `start` reads that of every child. The loser of a race gets 255.
        with self.one_reader:
            process.start()
        if not connection.wait([process.sentinel], PATIENCE):
            process.terminate()
            connection.wait([process.sentinel])
        with self.one_reader:
            process.join()
            return process.exitcode


def as_key(messages):
    return json.dumps(messages, sort_keys=True)


@pytest.fixture
def matrix(rondel_env, model, config, store_kind, request, monkeypatch):
    config(config_for(model.url))
    model.script(answer)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent))  # For the fork server.
    with Temporal() as temporal:
        servers = {
            "temporal": temporal,
            "postgresql": store_kind == "postgresql" and request.getfixturevalue("postgres"),
        }
        matrix = Matrix(rondel_env | {"TEMPORAL_ADDRESS": temporal.address}, model, servers)
        yield matrix
        matrix.client.close()
    forkserver._forkserver._stop()


@pytest.mark.parametrize("store_kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)])
@pytest.mark.timeout(7200 if WHOLE else 400)
def test_no_run_is_lost_no_recorded_call_repeated_and_no_request_unbilled(matrix, store_kind):
    cases, faults, figures = cases_for(store_kind), Counter(), Counter()
    if not cases:
        pytest.skip("RONDEL_TEST_KIND names other kinds")
    matrix.learn(cases)
    with ThreadPoolExecutor(LANES[store_kind]) as lanes:
        for found, counted in lanes.map(matrix.faults_of, cases):
            faults.update(found)
            figures.update(counted)
    outages = Counter(case.outage for case in cases if case.outage)
    print(
        f"\n{store_kind}: {len(cases)} kills, server crashes {dict(outages)}, {dict(figures)}\n{dict(faults)}"
    )
    assert +faults == {}
    # Three programs speak Chat Completions whatever their case says, and RONDEL_TEST_KIND may pick one alone.
    spoken = (
        {"chat"} if {case.kind for case in cases} <= {"exec", "exec_repo", "campaign"} else set(PROTOCOLS)
    )
    assert {request.protocol for request in matrix.model.requests} == spoken
    assert figures["inexact"] == 0


@pytest.mark.long
def test_the_matrix_catches_a_worker_that_ignores_what_is_recorded(matrix):
    matrix.learn([case := Case("talk", "after the commit", 2, forgetful=True)])
    faults, _ = matrix.faults_of(case)
    assert +faults == {"recorded calls repeated": 1, "runs lost or changed": 1}
