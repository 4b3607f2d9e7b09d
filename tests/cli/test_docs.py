"""The code blocks of the README and the docs run as they are printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rondel._flows.report import validate
from rondel._settings import load_settings
from rondel_worker.embedded import EmbeddedEngine
from support import ROOT, in_bash

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language, pages=PAGES):
    return [
        block
        for page in pages
        for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    ]


@pytest.fixture(autouse=True)
def _tagline(model):
    Path("tagline.yaml").write_text(blocks("yaml")[0])
    model.script("A fine draft. DONE")
    model.when("Score", {"score": 9, "advice": "None."})
    model.when('"answered"', {"answered": True, "reasoning": "Complete."})


def test_the_readmes_commands(cli):
    lines = [
        line for block in blocks("sh", PAGES[:1]) for line in block.splitlines() if line.startswith("rondel ")
    ]
    assert len(lines) >= 5
    for line in lines:
        assert cli(*shlex.split(line, comments=True)[1:]).stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name
)
def test_python_blocks(page, rondel_env, monkeypatch):
    if page.stem == "temporal-plugin":
        monkeypatch.setenv("TEMPORAL_ADDRESS", EmbeddedEngine(load_settings()).ensure_running())
    for block in blocks("python", [page]):
        Path("example.py").write_text(block)
        runner = ["-m", "pytest", "--basetemp=inner"] if "def test_" in block else []
        done = subprocess.run([sys.executable, *runner, "example.py"], capture_output=True, text=True)
        assert (done.returncode, bool(done.stdout)) == (0, True), done.stdout + done.stderr


def test_the_tutorial(rondel_env, model, reader):
    model.script(lambda request: f"Haiku {request.number}")
    in_bash("".join(blocks("sh", [ROOT / "docs/tutorial.md"])))
    assert [reader.status(run).cost.calls for run in ("frost", "frost-6")] == [8, 4]


def test_the_http_example(cli):
    url, _, token = cli.spawn("serve", "--port", 0).stdout.readline().split()[1].partition("/?token=")
    said = in_bash(
        blocks("sh", [ROOT / "docs/http.md"])[0].replace("http://127.0.0.1:8765", url), TOKEN=token
    )
    assert ("event: run_ended" in said, '"text":"A fine draft. DONE"' in said) == (True, True)


def test_config_blocks(config):
    config(blocks("toml", [ROOT / "docs" / "settings.md"])[0])
    assert load_settings().config.aliases == {"fast": "lab/small-1.5"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if heading:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                    page.name
                )


def test_yaml_blocks_are_valid():
    assert [validate(block).errors for block in blocks("yaml")] == [[]] * len(blocks("yaml"))
