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

    model.script(answer)
    script = following("speed-up-a-project.md")
    said = in_bash(script.replace("--max-usd 1", "--max-usd 1 || test $? = 3"), RONDEL_MODEL="gpt-4o-mini")
    run = reader.status("fast")
    assert (run.stop_reason, run.output["score"] < run.output["start_score"]) == ("stalled", True)
    assert "Counted in one pass." in said
    assert "Counter" in Path("project/words.py").read_text()


def following(name):
    shutil.copytree(EXAMPLES, "examples")
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to" / name).read_text(), re.S))


@pytest.mark.long
def test_the_how_to_that_checks_a_judge(model, reader):
    rows = list(csv.DictReader((EXAMPLES / "check-a-judge/labelled.csv").read_text().splitlines()))
    good = [row["reply"] for row in rows if row["good"] == "yes"]
    model.script(
        lambda request: {
            "answered": request.body["model"] != "gpt-4.1" or any(each in request.prompt for each in good)
        }
    )
    assert "6 better, 0 worse" in in_bash(following("check-a-judge.md"), RONDEL_MODEL="gpt-4o-mini")
    assert [reader.status(run).items.mean_score for run in ("one", "other")] == [0.5, 1]


@pytest.mark.long
def test_the_how_to_that_tunes_a_prompt(model, reader):
    folder = EXAMPLES / "better-prompt"
    teams = dict(csv.reader((folder / "cases.csv").read_text().splitlines()[1:]))
    model.script(lambda request: teams[request.prompt] if "One word" in request.system else "billing")
    model.when("These instructions", "One word.")
    assert "kept" in in_bash(following("tune-a-prompt.md"), RONDEL_MODEL="gpt-4o-mini")
    run = reader.status("tuned")
    held_out = run.output["held_out"]
    assert (run.output["value"], run.output["improved"], held_out["score"], run.warnings) == (
        "One word.",
        True,
        1,
        [],
    )
    assert held_out["start_score"] < 0.5 < held_out["low"]
