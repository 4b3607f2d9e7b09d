"""A result that is reported as a success is the right one."""

import json
import threading
from pathlib import Path

import pytest

import rondel
from rondel import Agent, AgentFlow, Client, InputError
from rondel.testing import Reply
from support import ONE_PROMPT, echo, eventually, flow

TWINS = """
from rondel import AgentFlow, repeat

def to(name):
    return lambda ctx: name

a = AgentFlow([repeat(to("a"), max_iterations=1)])
b = AgentFlow([repeat(to("b"), max_iterations=1)])
"""
PUBLISHING = flow({"id": "sent", "set": "'published'", "when": "publish"}, inputs=["publish"])


def to(name):
    return lambda ctx: name


def drafts(*texts):
    return flow({"repeat": {"times": len(texts), "steps": [{"set": "input[iteration - 1]"}]}}), texts


def each_of(name, items):
    return {"id": name, "for_each": {"over": items, "steps": [{"set": "item"}]}}


def asking(client, **options):
    run = client.start(flow({"id": "ok", "approval": "Go?"}, {"set": "ok.comment"}), **options)
    return run, eventually(lambda: run.status().approvals)[0].id


# Flows of one shape


def test_of_two_flows_of_one_shape_the_named_one_runs_and_is_forked(cli):
    cli.file(TWINS, "twins.py")
    assert cli("run", "twins.py:a", "--id", "r").stdout == "a\n"
    assert cli.json("fork", "r", "--after-iteration", 0)["output"] == "a"


def test_a_worker_runs_each_of_two_flows_of_one_shape_with_its_own_functions(cli, client):
    cli.file(TWINS, "served_twins.py")
    runs = [client.start(f"served_twins.py:{name}") for name in "ab"]
    cli.worker("--app", "served_twins.py")
    assert [run.result().output for run in runs] == ["a", "b"]


@pytest.mark.filterwarnings("ignore:The original ran")
def test_a_fork_runs_its_originals_functions_and_not_those_of_a_later_flow_of_that_shape(engine):
    runs = [AgentFlow([rondel.repeat(to(name), max_iterations=1)]).submit() for name in "ab"]
    assert [run.result().output for run in runs] == ["a", "b"]
    assert [run.fork(after_iteration=0).result().output for run in runs] == ["a", "b"]


# Scores


@pytest.mark.parametrize(
    ("score", "loss"),
    [("-loss", "null"), ("-loss", "0 / 0"), ("0 - loss", "''"), ("-Math.abs(loss)", "null")],
)
def test_a_missing_number_gives_no_score(client, loss, score):
    steps = [{"id": "loss", "set": f"[0.5, {loss}, 0.2][iteration - 1]"}]
    run = client.run(flow({"repeat": {"times": 3, "score": score, "steps": steps}}))
    assert run.loops[0].scores == [-0.5, None, -0.2]
    assert run.output == 0.2


def test_blank_text_that_is_joined_inside_a_score_is_still_text(client):
    run = client.run(
        flow({"repeat": {"times": 1, "score": "('x' + ' ' + 'y').length", "steps": [{"set": "1"}]}})
    )
    assert run.loops[0].scores == [3]


# Sessions


def test_a_script_that_is_run_again_with_a_fresh_session_goes_on_with_its_conversation(engine, model):
    model.script(lambda request: f"reply {request.number}")
    for turns in (2, 3):
        agent = Agent("gpt-4o-mini")
        session = agent.create_session()
        for number in range(turns):
            agent.start(f"ask {number}", session=session, run_id=f"job-{number}")
    sent = [message["content"] for message in model.requests[-1].messages]
    assert sent == ["ask 0", "reply 1", "ask 1", "reply 2", "ask 2"]


def test_a_run_is_not_replayed_into_another_named_session(engine, model):
    model.script("x")
    agent = Agent("gpt-4o-mini")
    agent.start("Hi", session=agent.create_session("first"), run_id="job")
    with pytest.raises(InputError, match="the session `first`"):
        agent.start("Hi", session=agent.create_session("second"), run_id="job")


# Secrets


def read_by_a_model(model, text):
    Path("settings.txt").write_text(text)
    model.script(Reply(tool_calls=[("read_file", {"path": "settings.txt"})]), echo)
    with Client() as client:
        return client.run(flow({"prompt": "Read it", "tools": ["read_file"]})).output


def test_a_password_that_is_an_ordinary_word_leaves_files_and_output_alone(rondel_env, model, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    text = "postgresql://postgres@localhost/shop"
    assert read_by_a_model(model, text) == text
    with Client() as client:
        assert client.run(flow({"shell": "cat settings.txt", "as_text": True})).output == text


def test_a_true_secret_in_a_file_does_not_reach_the_model(rondel_env, model, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "x9Kq-27vTz-mm41")
    assert read_by_a_model(model, "password: x9Kq-27vTz-mm41") == "password: [redacted]"


def test_a_command_does_not_get_a_webhooks_secret(config, monkeypatch):
    config('[notify.shop]\nurl_env = "SHOP_HOOK"\nsecret_env = "SHOP_SIGNING"\n')
    monkeypatch.setenv("SHOP_SIGNING", "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz")
    monkeypatch.setenv("SHOP_TOKEN", "the-users-own-t0ken-4")
    command = 'echo "${SHOP_SIGNING:+signing} ${SHOP_TOKEN:+token}"'
    with Client() as client:
        assert client.run(flow({"shell": command, "as_text": True})).output.split() == ["token"]


# Diffs


def changes_between(client, old, new):
    diff = client.get(client.run(*drafts(old, new)).id).diff(1, 2)
    return [(change.kind, change.text) for change in diff.changes if change.kind != "same"]


def test_one_changed_word_is_one_word_though_it_comes_again_later(client):
    clause = "The tenant {} keep the garden tidy and the gutters clear of leaves. "
    old, new = clause.format("should") * 7, clause.format("must") + clause.format("should") * 6
    assert changes_between(client, old, new) == [("removed", "should"), ("added", "must")]


@pytest.mark.timeout(100)
def test_long_indented_json_is_compared_in_reasonable_time(client):
    old = json.dumps([{"id": number, "tags": ["a", "b"], "ok": True} for number in range(440)], indent=2)
    assert changes_between(client, old, old.replace(": 220,", ": -1,")) == [
        ("removed", "220,"),
        ("added", "-1,"),
    ]


# Files of items


def from_file(data, **keys):
    Path("rows.csv").write_bytes(data)
    return flow({"for_each": {"file": "rows.csv", "steps": [{"set": "item"}], **keys}})


def test_semicolons_do_not_split_a_table_of_one_column(client):
    reviews = ["Boils fast; looks good", "Loud; leaks", "Cheap; works"]
    run = client.run(from_file("\n".join(["review", *reviews]).encode()))
    assert run.output == [{"review": review} for review in reviews]


@pytest.mark.parametrize(("cell", "encoding"), [("naïve résumé", "cp1252"), ("ケトル", "shift_jis")])
def test_a_code_page_is_read_rightly_with_a_note_that_names_the_key(client, recwarn, cell, encoding):
    assert client.run(from_file(f"review\n{cell}\n".encode(encoding))).output == [{"review": cell}]
    assert "set `encoding`" in str(recwarn.pop(UserWarning).message)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stated_encoding_and_delimiter_are_obeyed_without_a_note(client):
    source = from_file("a:b\nÇay:ığ\n".encode("cp1254"), encoding="cp1254", delimiter=":")
    assert client.run(source).output == [{"a": "Çay", "b": "ığ"}]


def test_an_unknown_encoding_is_an_error_in_the_flow(client):
    assert not client.validate(from_file(b"a\n1\n", encoding="klingon")).valid


def test_each_for_each_has_its_own_counts(cli, client):
    run = client.run(flow(each_of("five", [1, 2, 3, 4, 5]), each_of("three", [1, 2, 3])))
    assert "five: 5 items: 5 done; three: 3 items: 3 done" in cli("status", run.id).stdout
    assert [(loop.items.passed, loop.items.total) for loop in run.loops] == [(5, 5), (3, 3)]


# Approvals and steers


@pytest.mark.both_stores
def test_a_second_rejection_with_another_comment_is_told_that_it_came_too_late(rondel_client):
    run, request = asking(rondel_client)
    run.reject(request=request, comment="Too long", by="ada")
    for named in (request, None):
        with pytest.raises(InputError, match=r"too late.*rejected by ada"):
            run.reject(request=named, comment="Wrong price", by="sam")
    assert run.result().output == "Too long"


def test_the_same_answer_can_be_sent_again(rondel_client):
    run, request = asking(rondel_client)
    for _ in range(2):
        run.reject(request=request, comment="Too long")
    assert run.result().output == "Too long"


@pytest.mark.both_stores
def test_a_steer_during_the_last_turn_is_shown_as_waiting_and_then_as_not_used(cli, rondel_client, model):
    release = threading.Event()
    model.script(Reply("the last words", hold=release))
    run = rondel_client.start(ONE_PROMPT)
    model.wait_for(1)
    run.steer("Be brief")
    assert '"Be brief" is waiting' in cli("status", run.id).stdout
    release.set()
    assert [steer.state for steer in run.result().steers] == ["not_used"]


@pytest.mark.parametrize(
    ("written", "sent"), [("@edit.md", "Cut the last line."), ("@sam please check", "@sam please check")]
)
def test_a_comment_and_a_steer_read_a_file_only_if_it_exists(cli, rondel_client, written, sent):
    cli.file("Cut the last line.", "edit.md")
    run, _ = asking(rondel_client)
    cli("steer", run.id, written)
    cli("approve", run.id, "--comment", written)
    assert run.result().output == sent
    assert [steer.text for steer in run.status().steers] == [sent]


# Types of inputs


def test_validate_warns_of_an_untyped_input_that_is_used_as_a_condition(client):
    assert [each.code for each in client.validate(PUBLISHING).warnings] == ["UNTYPED_INPUT"]
    assert client.validate(PUBLISHING | {"types": {"publish": "boolean"}}).warnings == []


def test_var_is_read_as_the_declared_type(cli):
    types = {"publish": "boolean", "count": "integer", "zip": "string", "tags": ["string"]}
    source = cli.file(flow({"set": "[publish, count, zip, tags]"}, inputs=list(types), types=types))
    given = ("--var=publish=false", "--var=count=3", "--var=zip=10115", '--var=tags=["a"]')
    assert cli.json("run", source, *given)["output"] == [False, 3, "10115", ["a"]]


@pytest.mark.parametrize(("given", "output"), [("false", None), ("No", None), ("true", "published")])
def test_a_step_runs_only_if_its_boolean_input_is_true(client, given, output):
    typed = PUBLISHING | {"types": {"publish": "boolean"}}
    assert client.run(typed, variables={"publish": given}).output == output


def test_a_value_of_the_wrong_type_starts_nothing(client):
    with pytest.raises(InputError, match='`publish` takes true or false, but got "maybe"'):
        client.run(PUBLISHING | {"types": {"publish": "boolean"}}, variables={"publish": "maybe"})
    assert client.list() == []


# Ids


def test_changing_a_run_takes_four_characters_of_a_generated_id(cli, client):
    run = client.start(ONE_PROMPT)
    assert run.id in cli("cancel", run.id[:3], status=2).stderr
    assert cli.json("status", run.id[:2])["ended_at"] is None
    assert cli.json("cancel", run.id[:4])["status"] == "cancelled"


# Deletion


@pytest.mark.sqlite
def test_delete_takes_a_runs_todos_and_background_tasks_along(engine, client, model):
    calls = [
        ("todos_add", {"titles": ["PRIVATE todo"]}),
        ("background_start_task", {"agent_name": "researcher", "input": "PRIVATE task"}),
    ]
    model.script(Reply(tool_calls=calls), Reply(tool_calls=[("background_wait", {})]), "Finished")
    model.when("You research", "PRIVATE result")
    agent = rondel.create_harness_agent(
        background_agents=[Agent(name="researcher", instructions="You research.")]
    )
    session = agent.create_session()
    client.get(agent.start("Delegate", session=session).run_id).delete()
    assert session.todos == []
    assert [run.deleted for run in client.list()] == [True, True]
    assert not any(b"PRIVATE" in file.read_bytes() for file in Path().glob("rondel.db*"))


# Markers

UNTIL_DONE = {"max_iterations": 2, "until": {"marker": "DONE"}, "steps": [{"prompt": "Work"}]}
TALK_UNTIL_DONE = {"max_rounds": 1, "until": {"marker": "DONE"}, "parties": [{"name": "a"}, {"name": "b"}]}
WHY = "2 replies held the marker without passing: in the last, it is part of a sentence"


@pytest.mark.parametrize("step", [{"repeat": UNTIL_DONE}, {"talk": TALK_UNTIL_DONE}], ids=["repeat", "talk"])
def test_a_loop_at_its_cap_says_why_its_marker_did_not_pass(client, model, step):
    model.script("I think we are DONE here.")
    assert WHY in client.run(flow(step)).explanation


def test_an_item_at_its_cap_says_why_its_marker_did_not_pass(client, model):
    model.script("I think we are DONE here.")
    run = client.run(flow({"for_each": {"over": [1], "steps": [{"repeat": UNTIL_DONE}]}}))
    assert WHY in client.get(run.id).items()[0].error


def test_an_agent_at_its_cap_says_why_its_marker_did_not_pass(engine, client, model):
    model.script("I think we are DONE here.")
    agent = rondel.LoopAgent(Agent("gpt-4o-mini"), rondel.CompletionMarkerLoopEvaluator("DONE"), 2)
    assert WHY in client.get(agent.start("Work").run_id).status().explanation


@pytest.mark.parametrize("replies", [("More to do.",), ("Not DONE", "DONE")], ids=["never said", "passed"])
def test_nothing_is_said_of_a_marker_that_was_never_given_or_passed_in_the_end(client, model, replies):
    model.script(*replies)
    assert "marker" not in client.run(flow({"repeat": UNTIL_DONE})).explanation


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ({"times": 1}, "max_iterations"),
        ({"until": "true"}, "max_iterations"),
        ({"until": "true", "mends": "first"}, "passed"),
    ],
)
def test_an_item_that_missed_its_check_passes_only_if_a_later_loop_mends_it(client, later, reason):
    missed = {"id": "first", "repeat": {"max_iterations": 1, "until": "false", "steps": [{"set": "1"}]}}
    steps = [missed, {"repeat": later | {"steps": [{"set": "2"}]}}]
    run = client.run(flow({"for_each": {"over": [1], "steps": steps}}))
    assert client.get(run.id).items()[0].stop_reason == reason


def test_an_item_that_is_null_because_its_step_failed_has_failed(client, model):
    model.script(Reply.error(400, "too odd"))
    run = client.run(flow({"for_each": {"over": [1], "steps": [{"prompt": "x", "on_error": "continue"}]}}))
    assert run.items.failed == 1
    assert "too odd" in client.get(run.id).items()[0].error
