"""Batches, bills, notifications and stats."""

import base64
import csv
import io
import json
import re
import shutil
import sys
import threading
import urllib.request
from collections import Counter
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from rondel import Client, InputError
from rondel.testing import Reply
from support import (
    EXAMPLES,
    ONE_PROMPT,
    ROOT,
    TAGLINE,
    echo,
    eventually,
    flow,
    free_port,
    in_bash,
    sized,
    tagline_answer,
)

ROWS = sized(60, 2000)
SECRET = "whsec_" + base64.b64encode(b"a secret of some length").decode()
A_CENT = {"prompt_tokens": 3600, "completion_tokens": 100}  # At gpt-4o's $2.50 and $10 a million.


@pytest.fixture
def receiver(config, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = server.status
            server.received.append(
                (self.rfile.read(int(self.headers["content-length"])), dict(self.headers), status)
            )
            self.send_response(status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status = [], 204
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SHOP_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SHOP_WEBHOOK_SECRET", SECRET)
        shop = re.search(r"```toml\n(.*?)```", (ROOT / "docs/how-to/bill-customers.md").read_text(), re.S)[1]
        config(
            shop
            + '[notify.chat]\nurl_env = "SHOP_WEBHOOK_URL"\nformat = "slack"\nevents = ["approval_requested"]\n'
        )
        yield server
        server.shutdown()


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_batch_is_killed_twice_and_its_failures_are_redone(cli, model):
    bad = set(range(2, ROWS + 1, ROWS // 30)[:30])

    def answer(request):
        number = int(re.search(r"row (\d+)", request.prompt)[1])
        hard = number in bad and request.model != "gpt-4o"
        if "strict judge" in request.system:
            return {"answered": not hard, "reasoning": "Again."}
        return Reply.error(400) if hard and number == min(bad) else f"reply to row {number}"

    model.script(answer)
    cli.file("product,review\n" + "".join(f"p,row {number}\n" for number in range(1, ROWS + 1)), "rows.csv")
    for times, command in enumerate(
        [("run", EXAMPLES / "replies.yaml", "--var", "file=rows.csv", "--id", "r"), ("resume", "r")], 1
    ):
        running = cli.spawn(*command)
        model.wait_for(ROWS * times * 2 // 3, timeout=400)
        running.kill()
        running.wait()
    done = cli("resume", "r", "--json", status=3, timeout=400)
    whole = [f"reply to row {number}" for number in range(1, ROWS + 1)]
    assert json.loads(done.stdout)["output"] == [
        None if number == min(bad) else text for number, text in enumerate(whole, 1)
    ]
    assert f"rows: {ROWS - 30:,} passed, 30 did not pass" in done.stderr
    failed = cli.json("items", "r", "--failed")
    assert [(row["index"], row["review"]) for row in failed] == [
        (number, f"row {number}") for number in sorted(bad)
    ]
    assert [(row["stop_reason"], bool(row["error"])) for row in failed] == [("failed", True)] + [
        ("max_iterations", True)
    ] * 29
    before = len(model.requests)
    assert cli.json("fork", "r", "--redo", "failed", "--model", "gpt-4o", timeout=400)["output"] == whole
    assert sorted(
        int(re.search(r"row (\d+)", request.prompt)[1]) for request in model.requests[before:]
    ) == sorted([*bad, *bad])


@pytest.mark.long
def test_a_limit_projects_the_cost_and_a_fork_reuses_its_rows(cli, client, model):
    model.script(
        lambda request: (
            Reply.error(400) if request.prompt == "b" else Reply("=" + request.prompt, usage=A_CENT)
        )
    )
    cli.file("word,score\na,-1\nb,@x\nc,3\nd,4\n", "rows.csv")
    each = {"file": "rows.csv", "steps": [{"prompt": "{{ item.word }}"}]}
    source = cli.file(flow({"on_error": "continue", "for_each": each}) | {"model": "gpt-4o"})
    assert (
        "All 4 items would cost about $0.02" in cli("run", source, "--limit", 2, "--id", "r", status=3).stderr
    )
    rows = list(csv.DictReader(io.StringIO(cli("items", "r", "--csv").stdout)))
    assert [(row["input_score"], row["output"], row["stop_reason"], row["usd"]) for row in rows] == [
        ("-1", "'=a", "finished", "0.01"),
        ("'@x", "", "failed", "0"),
        ("3", "", "not_started", "0"),
        ("4", "", "not_started", "0"),
    ]
    whole = client.get("r").fork()
    assert (whole.result().output, [request.prompt for request in model.requests[2:]]) == (
        ["=a", None, "=c", "=d"],
        ["b", "c", "d"],
    )
    assert (whole.fork(redo="3").result().output, model.requests[-1].prompt, len(model.requests)) == (
        ["=a", None, "=c", "=d"],
        "c",
        6,
    )


@pytest.mark.long
def test_a_notification_outlives_its_worker_and_is_signed(cli, model, receiver):
    model.script("x")
    receiver.status, first = 503, cli.worker()
    cli("start", cli.file(ONE_PROMPT), "--notify", "shop", "--id", "r")
    assert cli("wait", "r").stdout == "x\n"
    first.kill()
    first.wait()
    receiver.status = 204
    cli.worker()
    body, headers, _ = eventually(lambda: next((each for each in receiver.received if each[2] == 204), None))
    message = Webhook(SECRET).verify(body, headers)
    assert (message["type"], message["data"]["id"], message["data"]["stop_reason"]) == (
        "ended",
        "r",
        "finished",
    )
    assert len({each[1]["webhook-id"] for each in receiver.received}) == 1


def test_an_approval_reaches_slack_as_plain_text(receiver):
    with Client(worker=True) as client:
        with pytest.raises(InputError, match="`chat`"):
            client.start(ONE_PROMPT, notify=["chta"])
        run = client.start(flow({"approval": "<!channel> & co"}), notify=["chat"])
        assert "&lt;!channel&gt; &amp; co" in json.loads(eventually(lambda: receiver.received)[0][0])["text"]
        run.approve()
        run.result()
    assert len(receiver.received) == 1


@pytest.mark.long
def test_a_fork_keeps_tags_and_receivers_unless_told_and_refuses_a_mistyped_option(receiver, cli, model):
    model.script(echo)
    with Client() as client:
        run = client.get(client.run(ONE_PROMPT, id="r", tags={"team": "a", "try": "1"}).id)
        for mistake, said in [({"max_usdd": 1}, "`max_usdd` is not"), ({"notify": ["chta"]}, "`chat`")]:
            with pytest.raises(InputError, match=said):
                run.fork(**mistake)
        told = cli.json("fork", "r", "--id", "told", "--tag", "try=2", "--notify", "shop")
        assert (told["tags"], len(client.list())) == ({"team": "a", "try": "2"}, 2)
        client.get("told").fork(id="silent", notify=[]).result()
        client.get("told").fork(id="again").result()
        eventually(lambda: len(receiver.received) > 1)
    assert {json.loads(body)["data"]["id"] for body, _, _ in receiver.received} == {"told", "again"}


@pytest.mark.both_stores
@pytest.mark.long
def test_groups_add_up_to_the_ledger_and_filters_choose(client, model, cli):
    model.script(echo)
    for number, tags in enumerate([{"customer": "a"}, {"customer": "=b"}, {"customer": "a"}, {}]):
        client.run(flow({"prompt": "x" * 37 * (number + 1)}), tags=tags)
    bill = client.cost(by="tag:customer")
    assert [(group.key, group.calls) for group in bill.groups] == [("=b", 1), ("a", 2), (None, 1)]
    assert sum(group.usd for group in bill.groups) == sum(call.usd for call in bill.calls) == bill.usd > 0
    assert cli("cost", "--by", "tag:customer", "--csv").stdout.count("'=b") == 1
    assert re.search(r"for 4 calls .* 4 runs$", cli("cost").stdout)
    with pytest.raises(InputError, match="tag:KEY"):
        client.cost(by="tag:")
    today = bill.calls[-1].at.date()
    assert [
        len(client.list(**only))
        for only in ({"until": today, "since": "1h"}, {"until": "2020-01-01"}, {"status": "failed"})
    ] == [4, 0, 0]
    assert client.cost(since=bill.calls[2].at.replace(year=2999)).calls == []
    assert [
        {group.key: group.calls for group in client.cost(by=by).groups}
        for by in ("day", "model", "flow", "run")
    ] == [
        Counter(call.at.date().isoformat() for call in bill.calls),
        {"gpt-4o-mini": 4},
        {"flow": 4},
        {call.run: 1 for call in bill.calls},
    ]
    paid = client.start(flow({"prompt": "Hi"}, {"approval": "Go?"}), id="w")
    assert (client.cost(status="waiting").total_calls, client.cost(status="running").total_calls) == (0, 0)
    with Client(worker=True):
        eventually(lambda: paid.status().approvals)
    assert [client.cost(status=status).total_runs for status in ("waiting", "running", "completed")] == [
        1,
        0,
        4,
    ]
    assert "not a time" in cli("list", "--since", "01/02/2026", status=2).stderr


@pytest.mark.both_stores
@pytest.mark.long
def test_stats_equal_figures_worked_out_by_hand(client, model):
    for scores in [(10,), (4, 10), (5, 7, 10), (6, 3, 8, 7)]:
        model.script(lambda request, scores=scores: Reply(tagline_answer(*scores)(request), usage=A_CENT))
        client.run(TAGLINE, model="gpt-4o")
    client.run(TAGLINE, max_calls=1)
    (loop,) = client.stats(flow="tagline")
    assert [(row.reached, row.pass_rate, row.mean_gain, row.usd) for row in loop.iterations] == [
        (4, 1 / 4, None, Decimal("0.08")),
        (3, 1 / 3, (6 + 2 + 0) / 3, Decimal("0.06")),
        (2, 1 / 2, (3 + 2) / 2, Decimal("0.04")),
        (1, 0, 0, Decimal("0.02")),
    ]
    assert (
        loop.summary
        == "A cap of 3 would have saved $0.02 (10%), and lost 0 of 3 passes and 0.00 of the mean best score."
    )


@pytest.fixture
def examples(model):
    shutil.copytree(EXAMPLES, "examples")
    model.script("Some text.")
    model.when("Score this essay", {"advice": "None.", "score": 9})
    model.when("The ticket:", {"team": "returns"})
    model.when(
        "strict judge",
        lambda request: {
            "answered": "backpack" not in request.prompt or request.model == "gpt-6-sol",
            "reasoning": "No.",
        },
    )


@pytest.mark.parametrize(
    ("page", "said"),
    [
        ("refine-a-file", "max_iterations"),
        ("bill-customers", "acme"),
        ("choose-a-cap", "A cap of 1 would have saved"),
        ("compare-two-prompts", "few items to tell"),
    ],
)
@pytest.mark.long
def test_the_commands_of_a_how_to_page(page, said, examples, receiver):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/how-to/{page}.md").read_text(), re.S))
    assert said in in_bash(script)
    assert len(receiver.received) == ("--notify" in script)


@pytest.mark.long
def test_the_web_app(cli, examples, model):
    url = f"http://127.0.0.1:{(port := free_port())}/acme"
    cli.spawn(
        command=[
            sys.executable,
            "-m",
            "uvicorn",
            "--app-dir",
            "examples/web",
            "--port",
            str(port),
            "--no-access-log",
            "app:app",
        ]
    )
    put = urllib.request.Request(
        f"{url}/essays/1", b'{"essay": "Tea."}', {"content-type": "application/json"}, method="PUT"
    )
    for _ in range(2):
        eventually(lambda: urllib.request.urlopen(put).read(), OSError, seconds=40)
    assert b'"type":"run_ended"' in urllib.request.urlopen(f"{url}/essays/1/events").read()
    assert (Decimal(json.load(urllib.request.urlopen(f"{url}/bill"))["usd"]) > 0, len(model.requests)) == (
        True,
        2,
    )
