"""Records what today's Rondel leaves behind, for every later one to open. Never record over a released folder.

python3 dev.py test tests/released/record.py -k surface    adds new public names to surface.txt
python3 dev.py test tests/released/record.py -k format     makes a folder for a new version
"""

import gzip
import itertools
import json
import platform
import sqlite3
import threading
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

from kinds import CASES, KINDS, RUN_ID, answer, run_of
from released.reading import everything_about
from released.surface import surface
from rondel import Client
from rondel.testing import Reply
from support import eventually, flow

HERE = Path(__file__).parent


_SEARCH = {
    "start": "'a first draft that is rather long'",
    "propose": [{"prompt": "{{ input }} shorten #{{ iteration }} {{ best.value }}"}],
    "measure": [{"id": "size", "set": "draft.length"}],
    "minimize": "size",
    "samples": 2,
    "max_iterations": 4,
}
_SCORED = {
    "over": [1, 2, 3],
    "score": "item",
    "steps": [{"prompt": "{{ input }} {{ item }}", "compact": True}],
}
_VOTES = [
    {"id": "draft", "prompt": "{{ input }} a"},
    {"sleep": 0.01},
    {"judge": {"criteria": "Final.", "votes": 3}},
]
RECORDED = KINDS | {
    "cases": CASES,
    "votes": flow(*_VOTES),
    "search": flow({"optimize": _SEARCH}),
    "scored": flow({"for_each": _SCORED}),
}


def asking(**options):
    return flow({"id": "ok", "approval": "Go on?", **options}, {"prompt": "{{ input }} {{ ok.comment }}"})


def test_add_to_the_surface():
    known = (HERE / "surface.txt").read_text().splitlines() if (HERE / "surface.txt").exists() else []
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))


def test_record_the_format(rondel_env, model, reader, monkeypatch):
    (folder := HERE / version("rondel")).mkdir()
    monkeypatch.setattr(platform, "node", lambda: "recorder")
    monkeypatch.setattr("socket.gethostname", lambda: "recorder")
    flows = {}

    def answer_or_hang(request):
        nth = sum(run_of(each) == run_of(request) for each in model.requests)
        if run_of(request).endswith("_cut") and nth > 2:
            return Reply("never ends", hold=threading.Event())
        refused = run_of(request) in ("case-repeat_failed", "case-resumed") and nth == 2
        return Reply.error(401) if refused else answer(request)

    def is_cut(run):
        return len(run.transcript()) == 2 and "in_flight" in {call.state for call in run.cost().calls}

    model.script(answer_or_hang)

    def start(client, name, flow, **options):
        flows[f"case-{name}"] = flow
        return client.start(flow, f"case-{name}", id=f"case-{name}", **options)

    with (
        Client(worker=True) as client,
        Client(env={"RONDEL_ACTIVITIES_PER_HISTORY": "2"}) as restless,
        Client(env={"RONDEL_TURNS": "local"}) as local,
    ):
        for kind, each in RECORDED.items():
            start(client, kind, each, tags={"kind": kind}).result()
            start(restless, f"{kind}_continued", each).result()
            start(local, f"{kind}_local", each).result()
        client.start(RECORDED["scored"], "case-scored", id="case-reusing", reuse="case-scored").result()
        client.get("case-repeat").fork(after_iteration=1, id="case-fork", detach=True).result()
        start(client, "budget", KINDS["repeat"], max_calls=3).result()
        for name in ("approved", "cancelled", "asking"):
            run = start(client, name, asking(edit="input") if name == "asking" else asking(timeout="1d"))
            eventually(lambda: run.status().waiting_for == "approval")  # noqa: B023
        client.get("case-approved").approve(comment="Yes", by="someone")
        client.get("case-approved").result()
        client.get("case-cancelled").cancel()

        # These are left as a worker's death leaves them: two turns recorded, and the next in flight.
        for (kind, each), starter in zip(RECORDED.items(), itertools.cycle((client, local))):
            eventually(partial(is_cut, start(starter, f"{kind}_cut", each)))
        start(client, "repeat_failed", KINDS["repeat"]).result()
        start(client, "resumed", KINDS["repeat"]).result()
        client.get("case-resumed").resume(detach=True)
        client.get("case-resumed").result()

        runs = [run.id for run in client.list()]
        ended = {run.id: everything_about(client.get(run.id)) for run in client.list() if run.ended_at}
        with closing(sqlite3.connect("rondel.db")) as database:
            database.execute("VACUUM INTO 'copy.db'")

    assert all(RUN_ID.fullmatch(run) for run in runs)
    for name, content in {"runs": ended, "flows": flows}.items():
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(content).encode(), mtime=0))
    (folder / "store.db.gz").write_bytes(gzip.compress(Path("copy.db").read_bytes(), mtime=0))
