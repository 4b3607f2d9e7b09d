"""What the server refuses."""

import sys
from pathlib import Path

import httpx2
import pytest
from providers import odd_mcp_server

from formats.dialects.samples import ZEN_BASH
from support import ONE_PROMPT, echo, eventually, flow


def code_of(reply):
    error = reply.json()["error"]
    return error["problems"][0]["code"] if error["problems"] else error["code"]


def test_only_healthz_is_open_and_the_cookie_opens_only_the_page(api):
    routes = [
        (method, path.replace("{id}", "r"))
        for path, methods in api.get("/v1/openapi.json").json()["paths"].items()
        for method in methods
        if path != "/healthz"
    ] + [("get", "/v1/openapi.json"), ("get", "/help/example"), ("post", "/help/markdown")]
    with httpx2.Client(base_url=api.base_url) as browser:
        assert browser.get("/healthz").json() == {"ok": True, "troubles": []}
        for path in ("/", "/page/app.js", "/?token=wrong", "/?token=é", "/v1/runs?token=the-token"):
            assert browser.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        page = browser.get("/?token=the-token")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert "the-token" not in page.headers["set-cookie"]
        assert (page.status_code, browser.get("/").status_code, browser.get("/page/app.js").status_code) == (
            200,
        ) * 3
        assert {browser.request(method, path).status_code for method, path in routes} == {401}
    assert api.get("/page/..%2Fpage.py").status_code == 404


def test_host_and_origin(serve):
    api = serve(aliases=["Rondel.Example"])
    own = f"127.0.0.1:{api.base_url.port}"
    for headers, status in [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rondel.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": f"http://{own}"}, 200),
        ({"Origin": "https://rondel.example"}, 200),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert api.get("/v1/runs", headers=headers).status_code == status, headers


def test_a_sent_flow_reaches_no_file_and_no_code(api, model, client):
    Path("secret.yaml").write_text("steps: [{prompt: SECRET}]")
    Path("planted.py").write_text("open('imported', 'w')\nflow = None")
    model.script(echo)
    client.run(ONE_PROMPT, id="own")
    shell = flow({"shell": "touch ran"})
    for sent, code in [
        ("secret.yaml", "INVALID_VALUE"),
        ("planted.py:flow", "INVALID_VALUE"),
        (flow({"flow": "secret.yaml"}), "FILES_NOT_ALLOWED"),
        (flow({"flow": flow({"flow": "secret.yaml"})}), "FILES_NOT_ALLOWED"),
        (
            flow({"for_each": {"file": "secret.yaml", "steps": [{"prompt": "{{ item }}"}]}}),
            "FILES_NOT_ALLOWED",
        ),
        (flow({"call": "planted.flow"}), "FUNCTION_NOT_FOUND"),
        (shell, "SHELL_NOT_ALLOWED"),
        (flow({"flow": shell}), "SHELL_NOT_ALLOWED"),
        (ZEN_BASH, "SHELL_NOT_ALLOWED"),
        (flow({"prompt": "Read", "tools": ["read_file"]}), "SHELL_NOT_ALLOWED"),
        (flow({"call": "read_file", "with": {"path": "secret.yaml"}}), "SHELL_NOT_ALLOWED"),
    ]:
        replies = [
            api.post(path, json={"flow": sent})
            for path in ("/v1/runs", "/v1/runs/own/fork", "/v1/flows/validate")
        ]
        assert [code_of(reply) for reply in replies[:2]] == [code] * 2, sent
        assert code in replies[2].text
        assert not any("SECRET" in reply.text for reply in replies)
    assert (Path("imported").exists(), Path("ran").exists(), len(model.requests)) == (False, False, 1)

    assert client.run(flow({"shell": "exit 1", "as_text": True}), id="shell").status == "failed"
    assert [code_of(api.post(f"/v1/runs/shell/{action}")) for action in ("fork", "resume")] == [
        "SHELL_NOT_ALLOWED"
    ] * 2


def test_allow_shell_allows_it(serve):
    api = serve(allow_shell=True)
    api.post("/v1/runs", json={"flow": flow({"shell": "echo hi", "as_text": True}), "id": "r"})
    assert api.get("/v1/runs/r/wait").json()["output"] == "hi"


@pytest.mark.parametrize(
    "greedy",
    [
        "{% set n = namespace(s='x') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for a in range(1000) %}{% for b in range(500) %}" + "x" * 100_000 + "{% endfor %}{% endfor %}",
        "{% set n = namespace(s=[1]) %}{% for _ in range(40) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
    ],
    ids=["doubling", "repeating", "nesting"],
)
@pytest.mark.long
def test_a_greedy_template_fails_its_own_run_and_no_other(api, model, greedy):
    model.script(echo)
    outputs = []
    for name, prompt in (("greedy", greedy), ("modest", "{% for n in [1, 2] %}{{ n * 2 }}é{% endfor %}")):
        api.post("/v1/runs", json={"flow": flow({"prompt": prompt}), "id": name})
        run = api.get(f"/v1/runs/{name}/wait").json()
        outputs.append(run["output"] or run["error"]["code"])
    assert outputs == ["LIMIT_EXCEEDED", "2é4é"]


def test_only_the_mcp_servers_that_the_operator_allowed(serve, config, model):
    table = f'command = "{sys.executable}"\nargs = ["{odd_mcp_server.__file__}"]\n'
    config(f"[mcp.open]\n{table}[mcp.private]\n{table}")
    model.script("done")
    api = serve(allow_mcp=["open"])
    refused = api.post("/v1/runs", json={"flow": flow({"prompt": "Go", "tools": ["mcp:private/note"]})})
    assert (code_of(refused), Path("pids.log").exists()) == ("MCP_NOT_ALLOWED", False)
    started = api.post("/v1/runs", json={"flow": flow({"prompt": "Go", "tools": ["mcp:open/note"]})}).json()
    assert eventually(lambda: api.get(f"/v1/runs/{started['id']}").json()["output"]) == "done"
