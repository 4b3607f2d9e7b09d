"""Answers and steers that come twice, or too late."""

import threading

import pytest

from rondel import InputError
from rondel.testing import Reply
from support import ONE_PROMPT, eventually, flow


def asking(client, **options):
    run = client.start(flow({"id": "ok", "approval": "Go?"}, {"set": "ok.comment"}), **options)
    return run, eventually(lambda: run.status().approvals)[0].id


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
@pytest.mark.long
def test_a_comment_and_a_steer_read_a_file_only_if_it_exists(cli, rondel_client, written, sent):
    cli.file("Cut the last line.", "edit.md")
    run, _ = asking(rondel_client)
    cli("steer", run.id, written)
    cli("approve", run.id, "--comment", written)
    assert run.result().output == sent
    assert [steer.text for steer in run.status().steers] == [sent]
