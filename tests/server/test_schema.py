"""schemathesis against the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import TAGLINE, flow, sized, tagline_answer

CONFIG = """
[dictionaries.runs]
values = ["loop", "batch", "failed"]
[dictionaries.flows]
values = ['{"steps": [{"set": "1"}]}', '{"inputs": {"a": 1}, "steps": [{"approval": "{{ a }} {{ input }}"}]}']
[parameters]
"path.id" = { dictionary = "runs", probability = 0.9 }
"body.flow" = { dictionary = "flows", probability = 0.8 }
"""
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.timeout(1800)
@pytest.mark.long
def test_no_5xx_and_no_breach_of_the_schema(api, client, model):
    model.script(Reply.error(401), tagline_answer(6, 9, 4, 5))
    client.run(TAGLINE, id="failed")
    client.run(TAGLINE, id="loop")
    client.run(flow({"for_each": {"over": [1, 2], "steps": [{"set": "item"}]}}), id="batch")
    Path("schemathesis.toml").write_text(CONFIG)
    examples = sized(None, "100")
    command = [
        *(
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{api.base_url}/v1/openapi.json",
            "--seed",
            "1",
        ),
        *("--header", "Authorization: Bearer the-token", "--checks", CHECKS, "--no-color"),
        *("--max-examples", examples or "4", "--phases", "coverage,fuzzing" if examples else "fuzzing"),
    ]
    # Deleting goes last, or the other routes would have no text left to read.
    for part in ("--exclude-path-regex", "--include-path-regex")[: 2 if examples else 1]:
        done = subprocess.run([*command, part, "delete|prune"], capture_output=True, text=True)
        print(done.stdout[-1500:])
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_error_is_documented_as_json(api):
    document = api.get("/v1/openapi.json").json()
    errors = [
        response
        for path, operations in document["paths"].items()
        for operation in operations.values()
        for status, response in operation["responses"].items()
        if path.startswith("/v1") and int(status) >= 400
    ]
    assert {media_type for response in errors for media_type in response["content"]} == {"application/json"}
    assert document["components"]["schemas"]["ErrorBody"]["required"] == ["error"]
