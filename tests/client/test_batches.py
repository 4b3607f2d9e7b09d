"""Folders, reuse, scores, comparison and export, as a user meets them."""

import json
from pathlib import Path

import pytest
from openpyxl import load_workbook
from PIL import Image

from rondel import InputError
from rondel.testing import Reply
from support import echo, flow


def batch(*steps, **keys):
    return flow({"id": "rows", "for_each": {"steps": list(steps), "concurrency": 8, **keys}})


def write_documents(count):
    Path("docs").mkdir()
    for number in range(1, count + 1):
        Path(f"docs/{number}.txt").write_text(f"text {number}")


def two_steps(last="Title"):
    return batch(
        {"id": "gist", "prompt": "Gist {{ item.text }}"},
        {"id": "title", "prompt": last + " {{ gist }}"},
        files="docs",
    )


@pytest.mark.both_stores
@pytest.mark.parametrize("count", [6, pytest.param(1000, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
@pytest.mark.long
def test_only_what_changed_is_paid_for(client, model, count):
    model.script(echo)
    write_documents(count)
    first = client.run(two_steps())
    Path("docs/0.txt").write_text("added")
    Path("docs/3.txt").write_text("changed")
    Path("docs/5.txt").unlink()
    (preview,) = client.dry_run(two_steps(), reuse=first.id).batches
    assert (preview.items, preview.new, preview.first["text"]) == (count, 2, "added")
    second = client.run(two_steps(), reuse=first.id)
    assert (second.cost.calls, len(model.requests)) == (4, 2 * count + 4)
    assert second.output == [
        *second.output[:1],
        *first.output[:2],
        second.output[3],
        first.output[3],
        *first.output[5:],
    ]
    assert "changed" in second.output[3]
    paid = [item.usd for item in client.get(first.id).items() if item.index not in (3, 5)]
    assert second.cost.reused_usd == sum(paid) > 0

    client.get(first.id).delete()
    assert "`prompt` of the step `title`" in client.dry_run(two_steps("Name"), reuse=second.id).change
    third = client.run(two_steps("Name"), reuse=second.id)
    turns = client.get(third.id).transcript(prompts=True)
    assert {(turn.step, turn.reused) for turn in turns} == {("gist", True), ("title", False)}
    assert (third.cost.calls, third.cost.reused_usd > second.cost.reused_usd / 3) == (count, True)
    with pytest.raises(InputError, match="deleted"):
        client.run(two_steps(), reuse=first.id)


def test_each_answer_is_reused_once_and_only_for_the_same_model_and_schema(client, model):
    model.script(lambda _: json.dumps({"n": len(model.requests)}))
    ask = {"prompt": "Pick {{ item }}", "schema": {"n": "integer"}}
    first = client.run(batch(ask, over="input", concurrency=1), ["a", "a"])
    assert client.run(batch(ask, over="input", concurrency=1), ["a"] * 3, reuse=first.id).output == [
        {"n": 1},
        {"n": 2},
        {"n": 3},
    ]
    assert client.run(batch(ask, over="input"), ["a"], reuse=first.id, model="other").cost.calls == 1
    assert (
        client.run(batch(ask | {"schema": {"n": "number"}}, over="input"), ["a"], reuse=first.id).cost.calls
        == 1
    )


@pytest.mark.long
def test_threads_judges_and_talks_are_reused_and_a_redo_asks_anew(client, model):
    model.script(echo)
    model.when("Be strict", '{"passed": true, "reason": "fine"}')
    chat = [{"prompt": "One {{ item }}", "thread": "chat"}, {"prompt": "Two", "thread": "chat"}]
    refine = {"repeat": {"steps": chat, "until": {"judge": {"criteria": "Be strict"}}}}
    source = batch(
        refine, {"talk": {"parties": [{"name": "A"}, {"name": "B"}], "max_rounds": 2}}, over="input"
    )
    first = client.run(source, ["x"])
    second = client.run(source, ["x"], reuse=first.id)
    assert (second.output, second.turns, second.cost.calls) == (first.output, first.turns, 0)
    assert second.cost.reused_usd == first.cost.usd
    assert client.get(second.id).fork().result().cost.reused_usd == first.cost.usd
    assert client.get(second.id).fork(redo=[1]).result().cost.calls == first.cost.calls


def test_a_command_runs_again_and_that_is_said(client, model):
    model.script(echo)
    source = batch({"id": "log", "shell": "echo ran >> log"}, {"prompt": "{{ item }}"}, over="input")
    first = client.run(source, ["a"])
    with pytest.warns(UserWarning, match="happen again for every item.*: log"):
        assert client.run(source, ["a"], reuse=first.id).cost.calls == 0
    assert Path("log").read_text() == "ran\nran\n"


def test_a_folders_images_are_attached_as_they_were_when_it_was_submitted(client, cli, model):
    model.script("seen")
    write_documents(1)
    Image.new("RGB", (8, 8), "red").save("docs/2.png")
    source = batch(
        {"prompt": "Read {{ item.text }}", "attach": ["{{ item.path }}"]}, files="docs/*", concurrency=1
    )
    run = client.start(source)
    Image.new("RGB", (8, 8), "blue").save("docs/2.png")
    assert run.resume().output == ["seen", "seen"]
    assert ["image/png" in json.dumps(request.body) for request in model.requests] == [False, True]
    assert client.dry_run(source, reuse=run.id).batches[0].new == 1
    assert client.run(source, reuse=run.id).cost.calls == 1
    assert model.requests[1].body != model.requests[2].body

    with pytest.raises(InputError, match=r"docs/1\.txt` is text"):
        client.run(batch({"prompt": "Read it", "attach": ["{{ item.path }}"]}, files="docs"))
    Path("docs/3.pdf").write_text("%PDF-1.4 cut off")
    with pytest.raises(InputError, match=r"3\.pdf` cannot be attached"):
        client.run(source)
    assert len(model.requests) == 3


@pytest.mark.both_stores
def test_items_are_paged_and_filtered(client, model):
    model.script(lambda request: Reply.error(400) if request.prompt.endswith("1") else "fine")
    source = batch({"id": "say", "prompt": "n{{ item }}"}, over="input", score="item * 2")
    source["steps"][0]["on_error"] = "continue"
    run = client.get(client.run(source, list(range(1, 24))).id)
    whole = run.items()
    assert [item.score for item in whole[:3]] == [None, 4, 6]
    assert run.items(after=9, limit=3) == whole[9:12]
    assert whole[1].usd > 0
    assert [item.index for item in run.items(failed=True)] == [1, 11, 21]
    assert run.items(failed=True, after=1, limit=1) == [whole[10]]


@pytest.mark.long
def test_compare_matches_by_content_or_key_and_lists_what_got_worse(cli, client, model):
    model.script(
        lambda request: "right" if ("new" in request.prompt) != request.prompt.endswith(" 7") else "wrong"
    )
    rows = [{"id": str(n), "note": "a"} for n in range(40)]

    def run(name, wording, items):
        ask = {"id": "answer", "prompt": wording + " {{ item.id }}"}
        client.run(batch(ask, over="input", score="answer == 'right'"), items, id=name)

    run("a", "old", rows)
    run("b", "new", [*reversed(rows[1:]), {"id": "x"}])
    run("c", "new", [row | {"note": "b"} for row in rows[:3]])
    found = client.compare("a", "b")
    assert (found.verdict, found.wins, found.losses, found.unmatched) == ("better", 38, 1, (1, 1))
    assert [(pair.first.index, pair.second.index) for pair in found.worse] == [(8, 33)]
    assert found.score.interval[0] < 37 / 39 <= found.score.interval[1]
    assert client.compare("b", "a").verdict == "worse"
    shown = cli("compare", "a", "b").stdout
    assert "38 better, 1 worse" in shown
    assert '{"id":"7"' in shown.replace(" ", "")
    assert "name the one that stays" in cli("compare", "a", "c", status=2).stderr
    assert "too few items to tell" in cli("compare", "a", "c", "--key", "id").stdout
    with pytest.raises(InputError, match="tells them apart"):
        client.compare("a", "c", key="note")


@pytest.mark.long
def test_export_keeps_the_input_beside_the_fields_and_makes_no_formula(cli, model):
    model.script(json.dumps({"title": "=1+1", "about": {"long": "é" * 40_000, "bell": "\a"}, "n": 3}))
    cli.file("name,zip\n=cmd(),00501\n", "rows.csv")
    path = cli.file(batch({"prompt": "{{ item.name }}", "schema": {"type": "object"}}, file="rows.csv"))
    assert '"zip":"00501"' in cli("run", path, "--dry-run").stdout.replace(" ", "")
    assert (model.requests, cli.json("list")) == ([], [])
    cli("run", path, "--id", "r")
    assert "1 cell had to be cut" in cli("items", "r", "--flatten", "--xlsx", "out.xlsx").stderr
    header, row = load_workbook(cli.folder / "out.xlsx").active.rows
    cells = {name.value: cell for name, cell in zip(header, row, strict=True)}
    assert list(cells)[:5] == ["index", "name", "zip", "output.title", "output.about.long"]
    assert [cells[name].value for name in ("name", "zip", "output.title", "output.n")] == [
        "=cmd()",
        "00501",
        "=1+1",
        3,
    ]
    assert "f" not in {cell.data_type for cell in row}
    assert "1,'=cmd(),00501,'=1+1," in cli("items", "r", "--flatten", "--csv").stdout
    assert "exists" in cli("items", "r", "--xlsx", "out.xlsx", status=2).stderr


def test_a_projection_counts_reused_items_at_what_they_cost(client, model):
    model.script(Reply("Fine", usage={"prompt_tokens": 100, "completion_tokens": 10}))
    source, items = batch({"prompt": "{{ item }}"}, over="input"), list("abcdef")
    first = client.run(source, items, limit=2)
    second = client.run(source, items, limit=3, reuse=first.id)
    forked = client.get(first.id).fork(limit=3).result()
    assert {run.items.projected_usd for run in (first, second, forked)} == {3 * first.cost.usd}


def test_a_flow_that_reads_one_more_column_has_the_same_items(client, model):
    model.script(echo)
    Path("rows.csv").write_text("Ticket ID,Region,Text\n1,north,Late\n2,south,Lost\n")
    first = client.run(batch({"prompt": "{{ item.text }}"}, file="rows.csv") | {"name": "one"})
    wider = batch({"prompt": "{{ item.ticket_id }} {{ item.region }} {{ item.text }}"}, file="rows.csv")
    preview = client.dry_run(wider, reuse=first.id)
    assert (preview.batches[0].new, "`prompt`" in preview.change) == (0, True)
    second = client.run(wider)
    assert [client.compare(first.id, second.id, key=key).matched for key in (None, "ticket id")] == [2, 2]
