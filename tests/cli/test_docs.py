"""The code blocks of the README and the docs run as they are printed, and their runs end as they should."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from providers.batch_desk import MODELS, BatchDesk, config_for

from git_repositories import make_repository
from rondel.testing import Reply
from rondel_client.submit.validation import validate
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings
from support import ROOT, free_port, in_bash

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

# A failed run is returned, not raised, so an example exits with 0 whatever becomes of its run.
# These are the stop reasons of each page's runs, oldest first. An example that is a test checks its own.
PYTHON_ENDINGS = {
    "README.md": ["passed"],
    "agents.md": ["passed"],
    "client.md": ["passed"],
    "dialects.md": ["passed"],
    "durable-functions.md": ["finished"],
    "flows.md": ["finished"],
    "from-agent-framework.md": ["passed"],
    "from-praisonai.md": ["passed"],
    "optimize.md": ["finished"],
    "python-flows.md": ["passed"],
    "deployment.md": ["passed"],
}
YAML_ENDINGS = {
    "README.md": ["passed"],
    "batches.md": ["finished"],
    "dialects.md": ["finished", "max_iterations"],
    "flows.md": ["finished", "passed"],
    "long-runs.md": ["stalled"],
    "models.md": ["finished"],
    "optimize.md": ["finished"],
    "repositories.md": ["passed"],
    "shell.md": ["finished"],
}
YAML_VARIABLES = {
    "README.md": [{"product": "a kettle"}],
    "dialects.md": [{"phrases": ["Good morning", "Good night"], "LANGUAGE": "French"}, {}],
    "models.md": [{"scan": str(ROOT / "docs/page.png")}],
}


def blocks(language, pages=PAGES):
    return [
        block
        for page in pages
        for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    ]


def for_each_page_with(language):
    pages = [page for page in PAGES if blocks(language, [page])]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def endings(reader):
    """Each run's stop reason, oldest first, or else what went wrong in it."""

    def ending(run):
        if run.error:
            return run.error.message
        return f"{run.items.failed} failed items" if run.items and run.items.failed else run.stop_reason

    return [ending(run) for run in reversed(reader.runs())]


def run_python(block):
    Path("example.py").write_text(block)
    runner = ["-m", "pytest", "--basetemp=inner"] if "def test_" in block else []
    done = subprocess.run([sys.executable, *runner, "example.py"], capture_output=True, text=True)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stdout + done.stderr


@pytest.fixture(autouse=True)
def _tagline(model):
    Path("tagline.yaml").write_text(blocks("yaml")[0])
    model.script("A fine draft. DONE")
    model.when("this invoice", {"total": 12.5, "currency": "EUR"})
    model.when("Score", {"score": 9, "advice": "None."})
    model.when('"answered"', {"answered": True, "reasoning": "Complete."})


def test_the_readmes_commands(cli, reader):
    lines = [
        line for block in blocks("sh", PAGES[:1]) for line in block.splitlines() if line.startswith("rondel ")
    ]
    assert len(lines) >= 5
    for line in lines:
        assert cli(*shlex.split(line, comments=True)[1:]).stdout
    assert endings(reader) == ["passed"]


@for_each_page_with("python")
@pytest.mark.long
def test_python_blocks(page, reader, monkeypatch):
    if page.stem == "deployment":
        monkeypatch.setenv("TEMPORAL_ADDRESS", EmbeddedEngine(load_settings()).ensure_running())
    for block in blocks("python", [page]):
        run_python(block)
    assert endings(reader) == PYTHON_ENDINGS[page.name]


@pytest.mark.long
def test_the_readmes_writer_sees_its_draft_and_the_critique(model, rondel_env):
    model.script("First draft.", "Too long.", "Second draft.", "DONE")
    run_python(blocks("python", PAGES[:1])[0])
    _, task, draft, critique = model.requests[2].messages
    assert (task["content"], draft) == (
        "A kettle that boils one cup",
        {"role": "assistant", "content": "First draft."},
    )
    assert critique["content"].endswith("Too long.")


@pytest.mark.long
def test_an_example_whose_run_fails_is_noticed(model, reader):
    model.script(Reply.error(401))
    run_python(blocks("python", PAGES[:1])[0])
    assert ["answered 401" in ending for ending in endings(reader)] == [True]


@for_each_page_with("yaml")
@pytest.mark.long
def test_yaml_blocks(page, client, reader):
    make_repository()
    Path("scans").mkdir()
    shutil.copy(ROOT / "docs/page.png", "scans")
    flows = blocks("yaml", [page])
    for flow, variables in zip(flows, YAML_VARIABLES.get(page.name, [{}] * len(flows)), strict=True):
        assert validate(flow).errors == []
        assert client.run(flow, "green tea", variables=variables, model="gpt-4o-mini").output
    assert endings(reader) == YAML_ENDINGS[page.name]


@pytest.mark.long
def test_the_tutorial(rondel_env, model, reader):
    model.script(lambda request: f"Haiku {request.number}")
    in_bash("".join(blocks("sh", [ROOT / "docs/tutorial.md"])))
    assert [reader.status(run).cost.calls for run in ("frost", "frost-6")] == [8, 4]
    assert endings(reader) == ["finished", "finished"]


@pytest.mark.long
def test_the_how_to_that_deploys_a_web_app_while_its_function_waits(rondel_env, model, reader):
    Path("examples").symlink_to(ROOT / "examples")
    script = "".join(blocks("sh", [ROOT / "docs/how-to/serve-a-durable-function.md"]))
    said = in_bash(f"trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n{script}", PORT=str(free_port()))
    assert '"result":"Sent to all readers."' in said
    assert [each.read_text() for each in Path().glob("sent-*.txt")] == ["Tea is good."]
    assert (endings(reader), len(model.requests)) == (["finished"], 3)


@pytest.mark.long
def test_the_how_to_that_works_through_a_plan(rondel_env, model, reader):
    shutil.copytree(ROOT / "examples/fix-tests", "examples/fix-tests")
    median = "def median(values):\n    from statistics import median\n    return median(values)\n"
    writes = [
        ("write_file", {"path": "median.py", "content": median + more})
        for more in ("", "from statistics import mean\n")
    ]
    model.script(*(each for write in writes for each in (Reply(tool_calls=[write]), "Done.")))
    script = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to/work-through-a-plan.md").read_text(), re.S)
    )
    identity = {
        f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
    }
    assert "2 commits on the branch rondel/night" in in_bash(f"exec 2>&1\n{script}", **identity)
    assert Path("stats/PLAN.md").read_text().count("[x]") == 2


@pytest.mark.long
def test_the_how_to_that_summarises_a_folder(rondel_env, config, reader):
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(ROOT / "examples", "examples")
    with BatchDesk() as desk:
        config(config_for(desk.url))
        desk.script("A fine text.")
        script = "".join(blocks("sh", [ROOT / "docs/how-to/summarise-a-folder.md"])).replace("07:00", "8h")
        assert "if these are typical" in in_bash(f"exec 2>&1\n{script}", RONDEL_MODEL=MODELS["responses"])
    count = len(list(Path("docs").rglob("*.md")))
    assert (len(desk.requests), len(desk.batched) >= count - 10) == (2 * count, True)
    assert (endings(reader), Path("summaries.csv").read_text().count("A fine text.")) == (
        ["finished"] * 2,
        2 * count,
    )


@pytest.mark.long
def test_the_http_example(cli, reader):
    url, _, token = cli.spawn("serve", "--port", 0).stdout.readline().split()[1].partition("/?token=")
    said = in_bash(blocks("sh", [ROOT / "docs/web.md"])[1].replace("http://127.0.0.1:8765", url), TOKEN=token)
    assert ("event: run_ended" in said, '"text":"A fine draft. DONE"' in said) == (True, True)
    assert endings(reader) == ["finished"]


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
