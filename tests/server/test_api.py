"""The HTTP API, over a real socket."""

import json
import signal
import threading
from pathlib import Path

import httpx2
import pytest

from formats.dialects.samples import RUNTYPE, runtype_loop, step
from rondel.testing import Reply
from support import ONE_PROMPT, TAGLINE, echo, eventually, flow, tagline_answer


def finished(api, **body):
    started = api.post("/v1/runs", json=body)
    assert started.status_code == 201, started.text
    return api.get(f"/v1/runs/{started.json()['id']}/wait").json()


def events_of(reply):
    return (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))


def error_of(reply):
    assert reply.json()["error"].keys() == {"code", "message", "problems"}
    return reply.status_code, reply.json()["error"]["code"]


def every_page(api, url):
    while url:
        reply = api.get(url)
        yield reply.json()
        url = reply.links.get("next", {}).get("url")


@pytest.mark.both_stores
def test_a_run_reads_as_it_does_in_the_client_page_by_page(api, model, client):
    model.script(tagline_answer(6, 9, 4, 5))
    run = finished(api, flow=TAGLINE, id="é:1", variables={"product": "a mug"}, tags={"team": "a=b"})
    handle = client.get("é:1")
    assert run == handle.status().model_dump(mode="json")
    assert run["explanation"] == (
        "`refine` reached its cap of 4 iterations without passing its check. Iteration 2 is kept as the best, with a score of 9."
    )
    turns = list(every_page(api, "/v1/runs/é:1/transcript?limit=3"))
    assert [len(page) for page in turns] == [3, 3, 2]
    assert [turn for page in turns for turn in page] == [
        turn.model_dump(mode="json") for turn in handle.transcript()
    ]
    assert api.get("/v1/runs/é:1/output").json() == {"output": run["output"]}
    assert [turn["n"] for turn in api.get("/v1/runs/é:1/transcript?last=2").json()] == [7, 8]
    costs = list(every_page(api, "/v1/runs/é:1/cost?limit=4"))
    assert [(len(page["calls"]), page["usd"]) for page in costs] == [(4, run["cost"]["usd"])] * 2
    iterations = handle.iterations()
    assert [(each.score, each.best, each.calls) for each in iterations] == [
        (6, False, 2),
        (9, True, 2),
        (4, False, 2),
        (5, False, 2),
    ]
    assert sum(each.usd for each in iterations) == handle.cost().usd
    assert api.get("/v1/runs/é:1/diff?first=1&second=2").json()["texts"] == ["draft 1", "draft 2"]

    model.script(echo)
    ids = [finished(api, flow=ONE_PROMPT)["id"] for _ in range(4)]
    assert [[each["id"] for each in page] for page in every_page(api, "/v1/runs?limit=2")] == [
        ids[:1:-1],
        ids[1::-1],
        ["é:1"],
    ]
    assert [each["id"] for each in api.get("/v1/runs", params={"tag": "team=a=b"}).json()] == ["é:1"]
    assert error_of(api.get("/v1/runs", params={"flow": "\0"})) == (400, "BAD_INPUT")


def test_a_start_can_be_sent_again(api, model):
    model.script(echo)
    for again in (
        {"json": {"flow": ONE_PROMPT, "id": "r"}},
        {"json": {"flow": ONE_PROMPT}, "headers": {"Idempotency-Key": "a/b"}},
    ):
        first, second = (api.post("/v1/runs", **again) for _ in range(2))
        assert (first.status_code, second.status_code, first.json()["id"]) == (201, 200, second.json()["id"])
        api.get(f"/v1/runs/{first.json()['id']}/wait")
    assert len(model.requests) == 2
    assert error_of(api.post("/v1/runs", json={"flow": TAGLINE, "id": "r"})) == (409, "RUN_ID_TAKEN")


def test_events_go_on_from_the_last_id_and_end_with_204(api, model):
    release = threading.Event()
    model.script(Reply("first half, second half", hold=release))
    api.post("/v1/runs", json={"flow": ONE_PROMPT, "id": "r"})
    seen = []
    with api.stream("GET", "/v1/runs/r/events") as reply:
        for event in events_of(reply):
            seen.append(event)
            if event["type"] == "text":
                break
    with api.stream("GET", "/v1/runs/r/events?live=true&types=text") as reply:
        assert next(events_of(reply)) == seen[-1]
    with api.stream("GET", "/v1/runs/r/events", headers={"Last-Event-ID": str(seen[-1]["seq"])}) as reply:
        release.set()
        seen += events_of(reply)
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert "".join(event["data"].get("text", "") for event in seen) == "first half, second half"
    assert api.get("/v1/runs/r/events", headers={"Last-Event-ID": str(len(seen))}).status_code == 204


def test_every_control(api, model):
    def post(action, run="r", **body):
        return api.post(f"/v1/runs/{run}/{action}", json=body or None)

    model.script(Reply.error(401), echo)
    asking = flow(
        {"id": "ok", "approval": "Go?"}, {"prompt": "{{ ok.approved }} {{ ok.by }} {{ ok.comment }}"}
    )
    api.post("/v1/runs", json={"flow": asking, "id": "r"})
    eventually(lambda: api.get("/v1/runs/r").json()["approvals"])
    assert post("pause").json()["waiting_for"] == "unpause"
    assert error_of(post("delete")) == (409, "RUN_NOT_ENDED")
    post("approve", comment="Fine")
    post("unpause")
    assert api.get("/v1/runs/r/wait").json()["status"] == "failed"
    post("steer", text="Be brief")
    post("resume")
    assert api.get("/v1/runs/r/wait").json()["output"].startswith("true api Fine")
    assert "Be brief" in model.requests[-1].prompt
    assert [call["attempt"] for call in api.get("/v1/runs/r/cost?irregular=true").json()["calls"]] == [1, 2]

    assert post("fork", id="f", flow=flow({"approval": "Again?", "required": True})).status_code == 201
    eventually(lambda: post("reject", "f").is_success)
    assert api.get("/v1/runs/f/wait").json()["stop_reason"] == "rejected"
    api.post("/v1/runs", json={"flow": asking, "id": "c"})
    assert post("cancel", "c").json()["status"] == "cancelled"
    assert error_of(post("steer", "c", text="Late")) == (409, "RUN_ENDED")
    assert "`POST /v1/runs/c/fork`" in post("pause", "c").json()["error"]["message"]
    assert post("fork", "c", tags={"try": "2"}).json()["tags"] == {"try": "2"}
    assert post("delete").json()["deleted"] is True
    assert error_of(post("fork")) == (409, "RUN_DELETED")


def test_errors_have_one_shape_and_start_nothing(api, monkeypatch):
    def start(**options):
        return api.post("/v1/runs", **options)

    as_json = {"Content-Type": "application/json"}
    invalid = start(json={"flow": TAGLINE.replace("keep:", "keeep:")})
    assert (error_of(invalid), invalid.json()["error"]["problems"][0]["line"]) == ((400, "INVALID_FLOW"), 12)
    assert "`varibles`: there is no such field" in start(json={"flow": TAGLINE, "varibles": {}}).text
    assert "Content-Type" in start(content=json.dumps({"flow": TAGLINE})).text
    assert "not JSON" in start(content="{", headers=as_json).text
    assert error_of(start(content="[" * 100_000, headers=as_json)) == (400, "BAD_INPUT")
    assert error_of(start(json={"flow": ONE_PROMPT, "max_usd": 1, "model": "unheard-of"})) == (
        400,
        "UNPRICED_MODEL",
    )
    assert error_of(start(content=b" " * 11_000_000, headers=as_json)) == (413, "LIMIT_EXCEEDED")
    assert error_of(api.post("/v1/flows/validate", content=(b" " * 1_000_000 for _ in range(11)))) == (
        413,
        "LIMIT_EXCEEDED",
    )
    assert error_of(api.get("/v1/runs/nothing/events")) == (404, "RUN_NOT_FOUND")
    assert error_of(api.get("/v1/nothing")) == (404, "NOT_FOUND")
    assert (
        api.get("/v1/runs/nothing").json()["error"]["message"]
        == "No run has that id. `GET /v1/runs` lists the runs."
    )
    assert error_of(api.put("/v1/runs")) == (405, "METHOD_NOT_ALLOWED")
    assert [api.put(path).headers["allow"] for path in ("/v1/runs", "/v1/runs/r", "/v1/prune")] == [
        "GET, POST",
        "GET",
        "POST",
    ]
    assert api.get("/v1/runs").json() == []


def test_what_is_mistyped_is_refused_and_not_passed_over(api, model):
    model.script(echo)
    start = {"flow": ONE_PROMPT, "id": "r", "input": "tea", "max_calls": 5}
    run = api.get(api.post("/v1/runs", json=start).headers["location"] + "/wait").json()
    assert (run["input"], run["budget"]) == ("tea", {"calls": 5})
    assert api.post("/v1/prune?dry_run=true", json={"older_than": "1ms"}).status_code == 400
    assert api.get("/v1/runs/r").json()["deleted"] is False
    for query, said in [
        ("?stauts=failed", "`status`"),
        ("?status=failed&status=waiting", "more than once"),
        ("/r/events?types=turn_endd", "`turn_ended`"),
    ]:
        assert said in api.get(f"/v1/runs{query}").json()["error"]["message"]
    assert api.get("/v1/runs?tag=a=1&tag=b=2").json() == []
    assert [api.post("/v1/runs", json=start | {"max_calls": most}).status_code for most in (5, None, 1)] == [
        200,
        200,
        409,
    ]


def test_a_filtered_stream_comes_to_an_end_and_items_can_be_asked_for_early(api):
    later = flow({"approval": "Go?"}, {"for_each": {"over": [1], "steps": [{"set": "item"}]}})
    api.post("/v1/runs", json={"flow": later, "id": "r"})
    assert api.get("/v1/runs/r/items").json() == []
    eventually(lambda: api.post("/v1/runs/r/approve").status_code == 200)
    last = api.get(path := "/v1/runs/r/events?types=step_started").text.rpartition("id: ")[2].strip()
    assert api.get(path, headers={"Last-Event-ID": last}).status_code == 204


def test_text_that_is_not_unicode_is_taken_wherever_text_is(api, model):
    def post(path, body):
        return api.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})

    odd = "a\ud800\x00b"
    model.script(echo)
    asking = flow(
        {"id": "ok", "approval": "{{ input }}"}, {"prompt": "{{ ok.comment }}"}, inputs={"x": {odd: odd}}
    )
    assert post("/v1/runs", {"flow": asking, "input": odd, "id": "r"}).status_code == 201
    assert post("/v1/runs/r/steer", {"text": odd}).status_code == 200
    eventually(lambda: post("/v1/runs/r/approve", {"comment": odd}).status_code == 200)
    assert api.get("/v1/runs/r/wait").json()["stop_reason"] == "finished"
    assert (
        post("/v1/flows/validate", {odd: 1, "steps": [{"prompt": odd, "id": odd}]}).json()["valid"] is False
    )
    for field in ("id", "model", "tags", "notify", "variables"):
        value = {"tags": {odd: odd}, "notify": [odd], "variables": {odd: odd}}.get(field, odd)
        assert post("/v1/runs", {"flow": ONE_PROMPT, field: value}).status_code == 400, field


@pytest.mark.parametrize("route", ["/v1/flows/validate", "/v1/public/flows/validate"])
def test_a_runtype_flow_gets_that_dialects_codes(api, route):
    twice = step("set-variable", "same", variableName="a", value=1) | {"id": "same"}
    report = api.post(route, json=runtype_loop(twice, twice, runtype_loop()))
    assert (report.status_code, report.json()["valid"]) == (200, False)
    assert {"NESTED_LOOP_UNSUPPORTED", "DUPLICATE_STEP_ID"} <= {
        error["code"] for error in report.json()["errors"]
    }
    for body in (
        {"content": RUNTYPE},
        {"content": TAGLINE.encode("utf-16")},
        {"json": TAGLINE},
        {"json": {"flow": TAGLINE}},
    ):
        assert api.post(route, **body).json()["errors"] == []


@pytest.mark.long
def test_the_command_keeps_its_token_and_its_runs_across_a_restart(cli, model, rondel_home):
    def serve():
        server = cli.spawn("serve", "--port", 0)
        url, _, token = server.stdout.readline().split()[1].partition("/?token=")
        return (
            server,
            token,
            httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60),
        )

    release = threading.Event()
    model.script(Reply("one", hold=release), echo)
    server, token, api = serve()
    assert (api.base_url.host, Path(rondel_home, "api-token").stat().st_mode & 0o777) == ("127.0.0.1", 0o600)
    assert "already in use" in cli("serve", "--port", api.base_url.port, status=2).stderr
    api.post("/v1/runs", json={"flow": flow({"prompt": "one"}, {"prompt": "two"}), "id": "r"})
    model.wait_for(1)
    with api.stream("GET", "/v1/runs/r/events") as stream:
        server.send_signal(signal.SIGINT)
        eventually(lambda: api.get("/healthz").status_code == 503)
        release.set()
        assert "turn_started" in stream.read().decode()
    assert (server.wait(30), "Traceback" in server.log.read_text()) == (0, False)
    _, same, api = serve()
    assert (same, api.get("/v1/runs/r/wait").json()["output"], len(model.requests)) == (token, "two", 2)


def test_a_variable_is_read_as_its_declared_type_or_refused(api):
    typed = flow({"set": "[publish, count]"}, inputs=["publish", "count"])
    typed["types"] = {"publish": "boolean", "count": "integer"}
    assert finished(api, flow=typed, variables={"publish": "false", "count": 3})["output"] == [False, 3]
    wrong = api.post("/v1/runs", json={"flow": typed, "variables": {"publish": True, "count": "many"}})
    assert error_of(wrong) == (400, "WRONG_TYPE")


def test_a_fork_can_be_previewed_and_can_raise_a_loops_budget(api, model):
    model.script(echo)
    loop = {"times": 4, "budget": {"calls": 2}, "steps": [{"prompt": "{{ iteration }}"}]}
    finished(api, flow=flow({"repeat": loop}), id="r")
    preview = api.post("/v1/runs/r/fork", json={"loop_max_calls": 9, "dry_run": True})
    assert preview.status_code == 200
    assert preview.json()["reused_turns"] == 2
    assert [run["id"] for run in api.get("/v1/runs").json()] == ["r"]
    api.post("/v1/runs/r/fork", json={"loop_max_calls": 9, "loop_max_usd": 1, "id": "f"})
    assert api.get("/v1/runs/f/wait").json()["output"] == "4"
    assert [request.prompt for request in model.requests] == ["1", "2", "3", "4"]


@pytest.mark.parametrize("action", ["resume", "fork"])
def test_max_wait_ends_a_wait_and_a_longer_one_sits_it_out(api, model, action):
    model.script(Reply.error(429, retry_after=3600))
    assert finished(api, flow=ONE_PROMPT, id="r", max_wait="1m")["status"] == "failed"
    run = api.post(f"/v1/runs/r/{action}", json={"max_wait": "2h"}).json()["id"]
    waiting = eventually(lambda: (now := api.get(f"/v1/runs/{run}").json())["retry_at"] and now)
    assert waiting["waiting_for"] == "retry"
    api.post(f"/v1/runs/{run}/cancel")


def test_a_max_wait_that_is_no_duration_is_refused(api):
    assert error_of(api.post("/v1/runs", json={"flow": ONE_PROMPT, "max_wait": "soon"})) == (400, "BAD_INPUT")


def test_a_late_answer_to_an_approval_is_a_conflict(api):
    api.post("/v1/runs", json={"flow": flow({"approval": "Go?"}), "id": "r"})
    request = eventually(lambda: api.get("/v1/runs/r").json()["approvals"])[0]["id"]
    api.post("/v1/runs/r/reject", json={"request": request, "comment": "Too long"})
    late = api.post("/v1/runs/r/reject", json={"request": request, "comment": "Wrong price"})
    assert error_of(late) == (409, "ALREADY_ANSWERED")
