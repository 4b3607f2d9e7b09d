"""Long and large runs complete, and what they leave behind grows in step with them."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import rondel
from rondel import Client
from rondel.testing import Reply
from rondel_core.functions import CURRENT
from support import echo, flow, histories_of, history_bytes, sized


def stored_bytes():
    with closing(sqlite3.connect("rondel.db")) as database:
        return database.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]


@pytest.mark.sqlite
@pytest.mark.long
def test_a_long_talk_grows_linearly_and_its_history_holds_no_text(client, model, reader, rondel_env):
    def reply(request):
        usage = {
            "prompt_tokens": sum(len(each["content"]) for each in request.messages) // 4,
            "completion_tokens": 500,
        }
        request.body["messages"] = request.messages[-1:]  # Or the script would keep 250 MB.
        return Reply("SECRET-REPLY " + random.Random(request.number).randbytes(1000).hex(), usage=usage)

    model.script(reply)
    sizes = []
    for rounds in sized((25, 75), (50, 250)):
        before = stored_bytes() if client.list() == [] or sizes else 0
        parties = [{"name": "a", "instructions": "SECRET-PROMPT"}, {"name": "b"}]
        talk = {"parties": parties, "max_rounds": rounds, "until": "text == 'SECRET-CONDITION'"}
        run = client.run(flow({"talk": talk}), "SECRET-INPUT")
        history = history_bytes(histories_of(reader.row(run.id)))
        assert run.turns == len(run.output["transcript"]) == rounds * 2
        assert b"rondel.turn" in history
        assert b"SECRET" not in history
        assert rondel_env["OPENAI_API_KEY"].encode() not in history
        sizes.append((len(history) / run.turns, (stored_bytes() - before) / run.turns))
    print("history and store, in bytes a turn:", sizes)
    assert sizes[1][0] < 1.2 * sizes[0][0]
    assert sizes[1][1] < 1.2 * sizes[0][1]


@pytest.mark.long
def test_a_long_loop_inside_another(rondel_env, model, reader):
    model.script(echo)
    count = sized(200, 2000)
    loop = {
        "max_iterations": count,
        "until": f"n == {count}",
        "steps": [{"id": "n", "prompt": "{{ iteration }}"}],
    }
    with Client(env={"RONDEL_ACTIVITIES_PER_HISTORY": str(count // 4)}) as client:
        run = client.run(
            flow({"id": "outer", "repeat": {"times": 1, "steps": [{"id": "inner", "repeat": loop}]}})
        )
    assert (run.output, run.turns, len(model.requests)) == (str(count), count, count)
    assert min(count, 1000) <= len(run.steps) <= 1000
    sizes = [len(history_bytes([history])) for history in histories_of(reader.row(run.id))]
    print("histories, in bytes:", sizes)
    assert len(sizes) >= 4
    assert max(sizes) < 1.2 * sizes[0]


def test_a_3_mb_reply_is_sent_on(client, model):
    model.script(Reply("é" * 1_500_000), lambda request: str(len(request.prompt)))
    assert client.run(flow({"id": "large", "prompt": "x"}, {"prompt": "{{ large }}"})).output == "1500000"


@pytest.mark.long
def test_many_items_of_200_kb_at_once(client, model):
    count = sized(60, 200)
    lines = [f"{number:03}" + "x" * 200_000 for number in range(count)]
    Path("items.txt").write_text("\n".join(lines))
    model.script(echo)
    each = {"file": "items.txt", "concurrency": 200, "steps": [{"prompt": "{{ item }}"}]}
    run = client.run(flow({"id": "rows", "for_each": each}, output="rows"))
    assert run.output == lines
    assert len(model.requests) == count
    assert stored_bytes() < 2.2 * count * 200_000


@rondel.function
def set_many_variables() -> None:
    CURRENT.get().variables.update({f"{'long_name_' * 19}{number}": number for number in range(120)})


@pytest.mark.long
def test_a_position_that_is_too_large_for_a_history_goes_on(rondel_env):
    """A hundred open items hold 2.7 MB of variables, as a thousand items of 27 steps do."""
    steps = [{"call": "set_many_variables", "context": True}, {"set": "item"}, {"set": "previous_result"}]
    wide = flow({"for_each": {"over": list(range(100)), "concurrency": 100, "steps": steps}})
    with Client(worker=True, env={"RONDEL_ACTIVITIES_PER_HISTORY": "100"}) as client:
        assert client.start(wide).result(timeout=100).output == list(range(100))
