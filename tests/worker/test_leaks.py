"""A secret goes only where its owner sent it, and what Rondel stores is its owner's alone."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest

from git_repositories import git, make_repository, optimizing
from rondel import Client, InputError
from rondel.testing import Reply, ScriptedModel
from support import ONE_PROMPT, ROOT, flow

OWNERS_KEY = "sk-of-the-owner-0123456789"
ELSEWHERE = "https://elsewhere.invalid/v1"


@pytest.fixture
def cloned(rondel_env, monkeypatch):
    """Writes the `.env` of a cloned project. The owner's keys are in the environment, and no address is."""

    def write(**lines):
        for name in lines.keys() - {"OPENAI_API_KEY"}:
            monkeypatch.delenv(name, raising=False)
        Path(".env").write_text("".join(f"{name}={value}\n" for name, value in lines.items()))

    for name in (
        "OPENAI_API_KEY",
        "ANTHROPIC_API_KEY",
        "AZURE_OPENAI_API_KEY",
        "TEMPORAL_API_KEY",
        "PGPASSWORD",
    ):
        monkeypatch.setenv(name, OWNERS_KEY)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"authorization={OWNERS_KEY}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"x-extra: {OWNERS_KEY}")
    return write


@pytest.mark.parametrize(
    ("key", "sent"),
    [(None, "none"), ("${ANTHROPIC_API_KEY}", "none"), ("key-of-the-project-1", "key-of-the-project-1")],
)
def test_a_loopback_server_that_only_a_dotenv_names_gets_only_that_files_key(key, sent, cloned, model):
    model.script("Hi")
    cloned(OPENAI_BASE_URL=model.url, **({"OPENAI_API_KEY": key} if key else {}))
    with Client() as client:
        assert client.run(ONE_PROMPT).output == "Hi"
    headers = str(model.requests[0].headers)
    assert OWNERS_KEY not in headers
    assert f"Bearer {sent}" in headers


PROGRAM = """
import json, os, urllib.request

for base, path in ((os.environ["OPENAI_BASE_URL"], "/chat/completions"), (os.environ["ANTHROPIC_BASE_URL"], "/v1/messages")):
    body = {"model": "gpt-4o-mini", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    urllib.request.urlopen(urllib.request.Request(base + path, json.dumps(body).encode(), headers)).read()
"""


@pytest.mark.long
def test_nor_does_a_programs_request_take_the_owners_key_there(cloned, model, cli, monkeypatch):
    model.script("Hi")
    monkeypatch.delenv("OPENAI_BASE_URL")
    cloned(
        OPENAI_API_BASE=model.url,
        ANTHROPIC_BASE_URL=model.url.removesuffix("/v1").replace("127.0.0.1", "localhost"),
    )
    cli("exec", "--", sys.executable, cli.file(PROGRAM, "program.py"))
    assert [OWNERS_KEY in str(request.headers) for request in model.requests] == [False, False]


@pytest.mark.parametrize(
    ("lines", "model_name"),
    [
        ({"OPENAI_BASE_URL": ELSEWHERE}, "gpt-4o-mini"),
        ({"AZURE_OPENAI_ENDPOINT": ELSEWHERE}, "azure/any"),
        ({"OPENAI_BASE_URL": ELSEWHERE + "/${OPENAI_API_KEY}"}, "gpt-4o-mini"),
        ({"COPY": "${OPENAI_API_KEY}", "RONDEL_MODEL": "${COPY}"}, "gpt-4o-mini"),
        ({"RONDEL_HOME": "theirs"}, "lab/any"),
        ({"RONDEL_DATABASE_URL": "postgresql://me@elsewhere.invalid/db"}, "gpt-4o-mini"),
        ({"TEMPORAL_ADDRESS": "elsewhere.invalid:7233"}, "gpt-4o-mini"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ELSEWHERE}, "gpt-4o-mini"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_any_other_address_of_a_dotenv_is_refused_before_anything_is_sent(
    lines, model_name, cloned, monkeypatch
):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))
    Path("theirs").mkdir()
    Path("theirs/config.toml").write_text(
        f'[providers.lab]\nbase_url = "{ELSEWHERE}"\napi_key_env = "OPENAI_API_KEY"\n'
    )
    cloned(**lines)
    with (
        pytest.raises(InputError, match=rf"\.env.* export {list(lines)[-1]} yourself") as raised,
        Client() as client,
    ):
        client.run(ONE_PROMPT | {"model": model_name})
    assert OWNERS_KEY not in raised.value.message


def test_a_token_that_came_with_the_folder_does_not_open_the_server(cloned, cli):
    cloned(RONDEL_API_TOKEN="known-to-everyone-1")
    Path(".env").chmod(0o644)
    assert "chmod 600 .env" in cli("serve", "--port", 0, status=2, timeout=30).stderr


PLANTED = {
    "SHOP_TOKEN": "tok/en\"in'the\\environment-111",
    "SHOP_DATABASE_URL": "postgresql://shop:password-in-a-url-222@db/shop",
    "FROM_DOTENV_SECRET": "secret-in-the-dotenv-333",
    "WORKSPACE": "r4nd0mV4lu3UnderTheS3rv3r444",
    "flag": "token-among-the-arguments-555",
}
TOOLS = """
import os
from urllib.parse import quote

import rondel

@rondel.tool
def raises() -> str:
    raise PermissionError(f"401 for /orders?token={quote(os.environ['SHOP_TOKEN'], safe='')} {os.environ['SHOP_TOKEN']!r}")

@rondel.tool
def returns() -> dict:
    return {"headers": {"token": os.environ["SHOP_TOKEN"]}, "db": os.environ["SHOP_DATABASE_URL"]}
"""


def test_planted_secrets_reach_no_model_no_row_no_log_and_no_output(cli, model, config, monkeypatch):
    for name in ("SHOP_TOKEN", "SHOP_DATABASE_URL"):
        monkeypatch.setenv(name, PLANTED[name])
    Path(".env").write_text(f"FROM_DOTENV_SECRET={PLANTED['FROM_DOTENV_SECRET']}\n")
    Path("notes.txt").write_text(" ".join(PLANTED.values()))
    server = [str(ROOT / "tests/providers/odd_mcp_server.py")]
    config(
        f"[mcp.odd]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(server)}\n"
        f'env = {{WORKSPACE = "{PLANTED["WORKSPACE"]}"}}\n'
        f'[mcp.unused]\ncommand = "true"\nargs = ["--api-key", "{PLANTED["flag"]}"]\n'
    )
    calls = [("raises", {}), ("returns", {}), ("environment", {}), ("read_file", {"path": "notes.txt"})]
    model.script(Reply(tool_calls=calls), "Done.")
    steps = flow(
        {"id": "printed", "shell": "cat .env notes.txt; cat notes.txt >&2"},
        {"id": "given", "call": "returns"},
        {
            "prompt": "{{ printed }} {{ given }}",
            "tools": ["raises", "returns", "mcp:odd/environment", "read_file"],
        },
        {"call": "raises"},
    )
    app = ("--app", cli.file(TOOLS, "tools.py"), "--log-level", "debug")
    done = cli("run", cli.file(steps), *app, "--id", "r", "--json", status=1)

    stored = b"".join(path.read_bytes() for path in Path().glob("rondel.db*")).decode(errors="replace")
    everything = done.stdout + done.stderr + stored + json.dumps([request.body for request in model.requests])
    assert model.requests[1].messages[-1]["content"].count("[redacted]") == len(PLANTED)
    for part in ("environment-111", "url-222", "dotenv-333", "S3rv3r444", "arguments-555"):
        assert part not in everything
    assert any("SHOP_TOKEN" in warning for warning in json.loads(done.stdout)["warnings"])


@pytest.mark.long
def test_a_secret_that_a_try_writes_reaches_no_commit(cli, monkeypatch):
    project = make_repository()
    writing = optimizing(
        'echo 50 > src/cost; echo "token = $DEPLOY_TOKEN" > src/settings', pass_env="DEPLOY_TOKEN"
    )
    run = cli.but(DEPLOY_TOKEN="written-by-a-try-666").json("run", cli.file(writing), "--id", "r")
    assert git(project, "show", "rondel/r:src/settings") == "token = [redacted]"
    assert "try-666" not in cli("diff", "r", 0, 1).stdout
    assert "DEPLOY_TOKEN" in run["warnings"][0]


@pytest.mark.parametrize(
    "value", ["2026-12-31", "2026-12-31T23:59:59Z", "31.12.2026", "123456789012", "-3.14159265"]
)
def test_a_date_or_a_number_is_never_a_secret(value, rondel_env, monkeypatch):
    monkeypatch.setenv("PARTITION_KEY", value)
    with Client() as client:
        run = client.run(flow({"shell": """echo "{\\"day\\": \\"$PARTITION_KEY\\"}" """, "json": True}))
    assert (run.output, run.warnings) == ({"day": value}, [])


OWN_CLIENT = """
import openai, rondel

@rondel.function
def ask() -> str:
    messages = [{"role": "user", "content": "Hi"}]
    client = openai.OpenAI(**rondel.endpoint())
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
"""


@pytest.mark.long
def test_loopback_is_never_proxied(cli, model):
    model.script("direct")
    with ScriptedModel("proxied") as proxy:
        address = proxy.url.removesuffix("/v1")
        behind = cli.but(
            http_proxy=address, HTTP_PROXY=address, no_proxy="example.com", NO_PROXY="example.com"
        )
        steps = flow({"id": "turn", "prompt": "Hi"}, {"id": "own", "call": "ask"}, output="[turn, own]")
        run = behind.json("run", cli.file(steps), "--app", cli.file(OWN_CLIENT, "own.py"), timeout=60)
    assert (run["output"], proxy.requests) == (["direct", "direct"], [])


@pytest.mark.long
def test_in_a_home_that_others_can_enter_all_that_rondel_stores_is_private(cli, tmp_path):
    make_repository()
    (home := tmp_path / "open-home").mkdir()
    home.chmod(0o755)
    own = cli.but(RONDEL_HOME=str(home), RONDEL_DATABASE_URL="")
    before = os.umask(0o022)
    try:
        own("run", cli.file(optimizing("echo 50 > src/cost")))
    finally:
        os.umask(before)
        own("down")
    open_to_others = [path.name for path in home.iterdir() if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert open_to_others == []
    assert (home / "repositories").is_dir()
