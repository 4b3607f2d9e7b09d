"""The examples of `optimize`, and its how-to, as they are printed."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import EXAMPLES, ROOT, in_bash


@pytest.mark.long
def test_the_how_to_speeds_the_example_up(model, reader):
    def answer(request):
        old, new = (
            "[(word, words.count(word)) for word in set(words)]",
            "__import__('collections').Counter(words).items()",
        )
        edit = Reply(tool_calls=[("edit_file", {"path": "words.py", "old": old, "new": new})])
        return "Counted in one pass." if request.messages[-1]["role"] == "tool" else edit

    shutil.copytree(EXAMPLES, "examples")
    model.script(answer)
    page = (ROOT / "docs/how-to/speed-up-a-project.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    said = in_bash(script.replace("--max-usd 1", "--max-usd 1 || test $? = 3"), RONDEL_MODEL="gpt-4o-mini")
    run = reader.status("fast")
    assert (run.stop_reason, run.output["score"] < run.output["start_score"]) == ("stalled", True)
    assert "Counted in one pass." in said
    assert "Counter" in Path("project/words.py").read_text()


def test_the_prompt_is_tuned_on_the_cases_and_scored_on_those_held_out(model, client):
    folder = EXAMPLES / "better-prompt"
    teams = dict(csv.reader((folder / "cases.csv").read_text().splitlines()[1:]))
    model.script(lambda request: teams[request.prompt] if "One word" in request.system else "billing")
    model.when("These instructions", "One word.")
    run = client.run(folder / "better-prompt.yaml", model="gpt-4o-mini")
    held_out = run.output["held_out"]
    assert (run.output["value"], run.output["improved"], held_out["score"], run.warnings) == (
        "One word.",
        True,
        1,
        [],
    )
    assert held_out["start_score"] < 0.5 < held_out["low"]
