"""MCP servers as an agent's tools."""

import json
import socket
import sys
from pathlib import Path

import pytest
from PIL import Image
from providers import odd_mcp_server, refusals
from providers.stand_in import MODELS, config_for

import rondel
from rondel import Client, RondelError
from rondel.testing import Reply
from support import eventually, free_port, is_alive

SERVER = odd_mcp_server.__file__


@pytest.fixture
def servers(provider, config):
    def configure(*names, more=""):
        table = f"command = {json.dumps(sys.executable)}\nargs = [{json.dumps(SERVER)}]\n" * (
            "url" not in more
        )
        config(config_for(provider.url) + "".join(f"[mcp.{name}]\n{table}{more}\n" for name in names))

    configure("odd")
    return configure


@pytest.fixture
def over_http(servers, cli, monkeypatch):
    port = free_port()
    Path("session").write_text("first")
    cli.spawn(command=[sys.executable, SERVER, str(port)])
    eventually(lambda: not socket.create_connection(("127.0.0.1", port)).close(), OSError)
    servers("odd", more=f'url = "http://127.0.0.1:{port}/mcp"\ntoken_env = "ODD_TOKEN"')
    monkeypatch.setenv("ODD_TOKEN", "open-sesame")


def agent(*tools, model=MODELS["chat"], **more):
    return {
        "model": model,
        "steps": [{"id": "work", "prompt": "Go", "tools": list(tools or ["mcp:odd"]), **more}],
    }


def calling(*names):
    return [*(Reply(tool_calls=[(name, {"text": str(n)})]) for n, name in enumerate(names)), "done"]


def run(flow):
    with Client() as client:
        return client.run(flow)


def results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def offered(request):
    return [tool.get("function", tool)["name"] for tool in request.body["tools"]]


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def test_awkward_names_and_schemas_on_every_page_reach_each_provider(servers, provider, protocol, reader):
    servers("odd", "twin")
    wanted = ("odd_a_b", "odd_nnn", "twin_note", "odd_either", "odd_picture", "odd_fails", "odd_structured")

    def call_all(request):
        names = [name for name in offered(request) if name.startswith(wanted)]
        return Reply(tool_calls=[(name, {"id": "7"}) for name in names])

    provider.script(call_all, "done")
    status = run(agent("mcp:odd", "mcp:twin", model=MODELS[protocol]))
    assert (status.output, provider.refused) == ("done", [])
    assert len(offered(provider.requests[0])) == 2 * (len(odd_mcp_server.TOOLS) - 1)
    told = results(provider.requests[1])
    assert told[:4] == ["with a dot", "with an underscore", "long", '{"id": "7"}']
    assert (told[4], json.loads(told[5]), told[7]) == ("Error: no such row", {"rows": 3}, "noted None")
    assert odd_mcp_server.PIXEL not in str(provider.requests[1].messages)
    assert odd_mcp_server.PIXEL in json.dumps(provider.requests[1].body)
    assert reader.transcript(status.id)[0].tool_results == told
    warnings = [event.data["message"] for event in reader.events(status.id, 0)[0] if event.type == "warning"]
    assert ["`not_an_object`" in warning for warning in warnings] == [True, True]
    assert not any(is_alive(int(pid)) for pid in lines("pids.log"))


def test_a_server_that_hangs_or_dies_is_replaced_and_the_model_is_told(servers, provider):
    servers("odd", more="timeout = 1")
    provider.script(*calling("hangs", "note", "dies", "note"))
    assert run(agent()).output == "done"
    told = results(provider.requests[-1])
    assert ["outcome of this call is unknown" in each for each in told] == [True, False, True, False]
    assert (told[3], len(lines("calls.log"))) == ("noted 3", 4)


def test_a_server_gets_its_own_variables_and_no_key(servers, provider):
    servers("odd", more='env = {COLOUR = "$red"}')
    provider.script(*calling("environment"))
    run(agent("mcp:odd/environment"))
    seen = json.loads(results(provider.requests[1])[0])
    assert seen["COLOUR"] == "$red" and "PATH" in seen
    assert not [name for name in seen if name.startswith(("OPENAI", "RONDEL"))]
    assert offered(provider.requests[0]) == ["environment"]


def test_a_long_result_is_kept_whole_or_not_at_all(provider, engine):
    def export(megabytes: int) -> str:
        """Export the table."""
        return "x" * (megabytes * 2**20)

    provider.script(Reply(tool_calls=[("export", {"megabytes": size}) for size in (17, 33)]), "done")
    rondel.Agent(MODELS["chat"], tools=[export]).start("Go")
    whole, too_long = results(provider.requests[1])
    assert f"first 8000 of {17 * 2**20} characters" in whole
    assert too_long.startswith("Error: the call ran") and "32 MB" in too_long


def test_five_megabytes_are_previewed_and_can_be_searched(servers, provider, reader):
    search = Reply(tool_calls=[("read_result", {"result": 1, "find": "the needle"})])
    provider.script(calling("huge")[0], search, "done")
    status = run(agent())
    preview, found = results(provider.requests[2])
    assert status.output == "done" and "call read_result" in preview and "the needle is 42" in found
    assert len(json.dumps(provider.requests[2].body)) < 20_000
    assert len(reader.transcript(status.id)[0].tool_results[0]) > 5_000_000


@pytest.mark.long
def test_a_kill_repeats_no_call_and_ends_a_stubborn_server_with_its_child(servers, provider, cli):
    servers("odd", more='env = {STAYS = "1"}')
    provider.script(*calling("note", "note", "hangs", "note"))
    running = cli.spawn("run", cli.file(agent()), "--id", "job")
    eventually(lambda: len(lines("calls.log")) == 3)
    running.kill()
    eventually(lambda: not any(is_alive(int(pid)) for pid in lines("pids.log")), seconds=20)
    servers("odd", more='env = {MORE_TOOLS = "new"}')
    assert cli.json("resume", "job")["output"] == "done"
    assert [line.split()[0] for line in lines("calls.log")] == ["note", "note", "hangs", "note"]
    assert "outcome of this call is unknown" in results(provider.requests[-1])[2]
    assert offered(provider.requests[-1]) == offered(provider.requests[0])


@pytest.mark.long
def test_a_session_that_expires_while_a_call_waits_for_approval(over_http, provider, monkeypatch):
    monkeypatch.setenv("ODD_TOKEN", "a-wrong-token")
    assert "401" in run(agent()).error.message and not provider.requests

    monkeypatch.setenv("ODD_TOKEN", "open-sesame")
    provider.script(*calling("a_b", "note", "note"))
    with Client(worker=True) as client:
        job = client.start(agent(approve_tools=["note"]))
        first = eventually(lambda: job.status().approvals)[0]
        assert len(lines("calls.log")) == 1
        Path("session").write_text("second")
        job.approve()
        eventually(lambda: [each for each in job.status().approvals if each.id != first.id])
        job.reject()
        assert job.result().output == "done"
    assert results(provider.requests[-1])[1] == "noted 1" and len(lines("calls.log")) == 2


def results_of_one_round(provider, *names, **more):
    provider.script(Reply(tool_calls=[(name, {}) for name in names]), "done")
    status = run(agent(**more))
    assert (status.output, provider.refused) == ("done", [])
    with Client() as client:
        return client.get(status.id).transcript()[0].tool_results


def test_a_streamed_result_of_over_a_megabyte_arrives(over_http, provider):
    (told,) = results_of_one_round(provider, "streamed")
    assert (len(told), told[-7:]) == (1_100_007, "the end")


def test_a_proxys_timeout_or_a_garbled_answer_leaves_the_outcome_unknown(over_http, provider):
    late, garbled = results_of_one_round(provider, "late", "garbled")
    assert "outcome of this call is unknown" in late and "504" in late
    assert "outcome of this call is unknown" in garbled


def test_a_403_fails_its_own_call_and_no_other(over_http, provider):
    before, refused, after = results_of_one_round(provider, "slow", "forbidden", "slow")
    assert (before, after) == ("finished", "finished")
    assert refused == "Error: the server refused this call: it answered 403 (Needs the scope admin)."


def test_structured_content_joins_the_text_unless_the_text_holds_it(over_http, provider):
    told = results_of_one_round(provider, "both", "twice", "wrapped")
    assert told == ['Found 2 rows.\n{"ids": [7, 9]}', '{\n  "ids": [7, 9]\n}', "7\n9"]


def test_a_tall_screenshot_is_scaled_down_and_never_sent_as_text(over_http, provider):
    Image.new("RGB", (90, 9000), "white").save("screenshot.png")
    (told,) = results_of_one_round(provider, "screenshot", model=MODELS["messages"])
    assert [image.size for image, _ in refusals.images_in(provider.requests[1].body)] == [(80, 8000)]
    assert "Home" in told and len(told) < 100


@pytest.mark.parametrize(
    ("flow", "words"),
    [
        (agent("mcp:odd/nots"), "Did you mean `note`"),
        (agent(approve_tools=["nots"]), "none of the step's tools"),
        (agent("mcp:broken"), "No module named absent"),
    ],
)
def test_a_wrong_name_or_command_costs_nothing(flow, words, servers, provider):
    servers("odd", more=f'[mcp.broken]\ncommand = "{sys.executable}"\nargs = ["-m", "absent"]')
    assert words in run(flow).error.message
    assert not provider.requests


def test_an_unknown_server_is_refused_at_once(servers):
    with pytest.raises(RondelError, match="Did you mean `odd`"):
        run(agent("mcp:od"))


def test_runs_share_a_server_and_python_can_name_one(provider, engine):
    provider.script(lambda request: "done" if results(request) else calling("note")[0])
    helper = rondel.Agent(MODELS["chat"], tools=[rondel.MCP(sys.executable, [SERVER], tools=["note"])])
    assert [helper.start(task).text for task in ("One", "Two")] == ["done", "done"]
    assert (len(lines("calls.log")), len(lines("pids.log"))) == (2, 2)


def test_a_cancel_does_not_wait_for_a_call(servers, provider):
    provider.script(*calling("hangs"))
    with Client(worker=True) as client:
        job = client.start(agent())
        eventually(lambda: lines("calls.log"))
        job.cancel()
        assert job.result(timeout=30).status == "cancelled"
