"""Conversations that outgrow their model's context."""

import random
import re
import string
import threading
from pathlib import Path

import pytest
from providers.stand_in import MODELS

import rondel
from rondel import Client
from rondel.testing import Reply

TASK, SYSTEM = "Read every page, and report.", "You are thorough."


def is_summary(request):
    return "Write the summary now" in request.prompt


def pages_in(request):
    return [int(number) for number in re.findall(r"page (\d+):", str(request.messages))]


def reading(pages, summary=None):
    """A model that reads the page after the last that it can see, so one that loses its place starts again."""

    def answer(request):
        last = max(pages_in(request), default=0)
        if is_summary(request):
            return summary(request) if summary else f"Read up to page {last}: all well."
        call = ("read_file", {"path": f"{last + 1}.txt"})
        return "report" if last == pages else Reply(tool_calls=[call], delta={"reasoning_content": "Next."})

    return answer


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book").mkdir()
    for number in range(1, 301):
        (tmp_path / f"book/{number}.txt").write_text(f"page {number}: " + "words and more " * 60)

    def flow(model=MODELS["chat"], **more):
        step = {"id": "read", "system": SYSTEM, "prompt": TASK, "tools": ["read_file"], "workspace": "book"}
        return {"model": model, "steps": [{**step, "max_tool_rounds": 400, "compact": True, **more}]}

    return flow


@pytest.mark.parametrize("pages", [45, pytest.param(300, marks=pytest.mark.long)])
@pytest.mark.long
def test_an_agent_outlasts_a_context_that_nobody_told_it_of(pages, book, protocol, provider, client):
    provider.context = 8000
    provider.script(reading(pages))
    status = client.run(book(MODELS[protocol]))
    assert (status.output, provider.refused, len(provider.too_long)) == ("report", [], 1)
    assert all(TASK in str(request.messages) for request in provider.requests)
    assert all(request.system == SYSTEM for request in provider.requests if not is_summary(request))
    summaries = [request for request in provider.requests if is_summary(request)]
    assert 1 <= len(summaries) <= pages / 8
    assert all("all well" in request.prompt for request in summaries[1:])
    summarised = {page for request in summaries for page in pages_in(request)}
    assert summarised | set(pages_in(provider.requests[-1])) == set(range(1, pages + 1))
    turns = client.get(status.id).transcript()
    assert sum(bool(turn.tool_calls) for turn in turns) == pages
    assert sum(turn.note == "summary" for turn in turns) == len(summaries)
    assert client.get(status.id).cost().usd == pytest.approx(provider.usd)
    print(f"{protocol}: {pages} rounds, {len(summaries)} summaries")


@pytest.mark.long
@pytest.mark.parametrize("moment", [-1, 0, 1])
def test_a_kill_before_during_or_after_a_summary_changes_no_request(moment, book, provider, client, cli):
    provider.context = 8000
    provider.script(answer := reading(45))
    client.run(book())
    clean = [request.messages for request in provider.requests]
    held = [number for number, request in enumerate(provider.requests) if is_summary(request)][-1] + moment
    provider.requests.clear()
    provider.script(
        lambda request: Reply("x", hold=threading.Event()) if request.number == held + 1 else answer(request)
    )
    running = cli.spawn("run", cli.file(book()), "--id", "job")
    provider.wait_for(held + 1)
    running.kill()
    running.wait()
    assert client.resume("job").output == "report"
    assert [request.messages for request in provider.requests] == clean[: held + 1] + clean[held:]


BAD = [
    Reply(""),
    Reply("Cut", "length"),
    Reply(delta={"refusal": "No."}),
    Reply(tool_calls=[("read_file", {})]),
]


def test_bad_summaries_are_billed_and_bounded_and_lose_nothing(book, provider, client):
    bad = list(BAD)
    provider.script(
        reading(16, lambda request: bad.pop(0) if bad else f"page {max(pages_in(request), default=0)}:")
    )
    failed = client.run(book(compact={"tokens": 4000}))
    assert failed.error.code == "COMPACTION_FAILED"
    assert [turn.note for turn in client.get(failed.id).transcript()].count("bad_summary") == 3
    assert client.resume(failed.id).output == "report"
    turns = client.get(failed.id).transcript()
    assert sum(bool(turn.tool_calls) for turn in turns if turn.note is None) == 16
    assert client.get(failed.id).cost().usd == pytest.approx(provider.usd)


NOTES = "Read up to page {}: all well. " + "The pages list made-up words, and none of them matters. " * 4


def write_varied_pages(count):
    pick = random.Random(0)
    for number in range(1, count + 1):
        words = ("".join(pick.choices(string.ascii_lowercase, k=5)) for _ in range(150))
        Path(f"book/{number}.txt").write_text(f"page {number}: {' '.join(words)}")


def summarising(*first):
    """Gives these replies in place of summaries, and then real ones."""
    replies = list(first)
    return lambda request: replies.pop(0) if replies else NOTES.format(max(pages_in(request), default=0))


def test_a_refusal_in_words_is_no_summary_even_of_repetitive_pages(book, provider, client):
    refusals = (
        "I'm sorry, but I can't help with that.",
        "抱歉，我无法协助处理该请求。",
        "Dabei kann ich leider nicht helfen.",
    )
    provider.script(reading(14, summarising(*refusals)))
    failed = client.run(book(compact={"tokens": 4000}))
    assert failed.status == "failed"
    assert (failed.error.code, "was refused" in failed.error.message) == ("COMPACTION_FAILED", True)

    honest = "Up to page {}: the user said sorry, and I can't find any errors."
    provider.script(reading(14, lambda request: honest.format(max(pages_in(request)))))
    assert client.resume(failed.id).output == "report"
    assert [turn.note for turn in client.get(failed.id).transcript()].count("bad_summary") == 3


def test_a_sentence_in_any_language_is_too_short_for_varied_pages(book, provider, client):
    write_varied_pages(14)
    in_finnish = "Valitettavasti en voi auttaa tämän pyynnön kanssa."
    provider.script(reading(14, summarising("OK.", in_finnish)))
    status = client.run(book(compact={"tokens": 4000}))
    assert status.output == "report"
    assert [turn.note for turn in client.get(status.id).transcript()].count("bad_summary") == 2
    assert not any(in_finnish in str(request.messages) for request in provider.requests)


def test_a_model_that_copies_out_a_long_piece_is_shown_a_shorter_one(book, provider, client):
    summarised = set()

    def summary(request):
        pages = pages_in(request)
        if len(pages) > 5:
            return Reply(request.prompt, "length")
        summarised.update(pages)
        return f"page {max(pages)}:"

    provider.script(reading(16, summary))
    status = client.run(book(compact={"tokens": 4000}))
    assert status.output == "report"
    assert "bad_summary" in {turn.note for turn in client.get(status.id).transcript()}
    assert summarised | set(pages_in(provider.requests[-1])) == set(range(1, 17))


def test_summaries_that_do_not_help_end_the_run(book, provider, client):
    provider.context = 4000
    provider.script(reading(60, lambda request: f"page {max(pages_in(request))}: " + "long " * 2200))
    failed = client.run(book(compact={"tokens": 4000}))
    assert failed.error.code == "CONTEXT_OVERFLOW"
    assert len(provider.requests) < 30


@pytest.mark.long
def test_an_overflow_names_its_cure_and_a_summary_too_long_to_ask_for_is_made_in_pieces(
    book, provider, client, cli
):
    provider.context = 12_000
    provider.script(reading(50))
    failed = client.run(book(compact=False))
    assert f"rondel resume {failed.id} --compact" in failed.error.message
    read = len(pages_in(provider.requests[-1]))
    provider.context, before = 4000, len(provider.requests)
    assert cli.json("resume", failed.id, "--compact")["output"] == "report"
    pieces = [request for request in provider.requests[before:] if is_summary(request)]
    assert {page for request in pieces for page in pages_in(request)} >= set(range(1, read))
    assert len(provider.too_long) == 2
    assert sum(bool(turn.tool_calls) for turn in client.get(failed.id).transcript()) == 50


@pytest.mark.long
def test_a_steer_outlives_summaries_and_a_fork_pays_for_none_again(book, provider):
    answer, steered = reading(30), threading.Event()
    provider.script(answer, Reply(tool_calls=[("read_file", {"path": "2.txt"})], hold=steered), answer)
    with Client(worker=True, allow_shell=True) as client:
        job = client.start(book(compact={"tokens": 4000, "model": MODELS["messages"]}))
        provider.wait_for(2)
        job.steer("Skip the footnotes.")
        steered.set()
        assert job.result().output == "report"
        assert {request.protocol for request in provider.requests if is_summary(request)} == {"messages"}
        assert "Skip the footnotes." in str(provider.requests[-1].messages) and 1 not in pages_in(
            provider.requests[-1]
        )
        sent = len(provider.requests)
        assert job.fork().result().output == "report"
    assert len(provider.requests) == sent


def test_cached_tokens_count_once_toward_the_limit(book, provider, client, protocol):
    def summaries_under(limit):
        usage = {
            "prompt_tokens": 305_003,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 305_000},
        }
        calls = [Reply(tool_calls=[("read_file", {"path": f"{n}.txt"})], usage=usage) for n in (1, 2, 3)]
        provider.requests.clear()
        provider.script(*calls, "report")
        provider.when("Write the summary now", "Read some.")
        client.run(book(MODELS[protocol], compact={"tokens": limit}))
        return sum(map(is_summary, provider.requests))

    assert summaries_under(500_000) == 0 < summaries_under(320_000)


def chatter(request):
    return "In short, they differ." if is_summary(request) else f"turn {request.number} " + "and so on " * 80


def test_a_talk_shares_one_summary(provider, client):
    provider.context = 3000
    provider.script(chatter)
    parties = [{"name": name, "instructions": f"You are {name}."} for name in ("Ada", "Bo")]
    talk = {"topic": "Tea or coffee?", "parties": parties, "max_rounds": 20, "compact": {"tokens": 3000}}
    status = client.run(
        {"model": MODELS["chat"], "steps": [{"id": "t", "talk": talk}], "output": "t.transcript.length"}
    )
    assert (status.output, provider.too_long) == (40, [])
    assert all("Tea or coffee?" in str(request.messages) for request in provider.requests)
    assert 3 <= sum(map(is_summary, provider.requests)) <= 8


def test_a_thread_is_summarised(provider, client):
    provider.context = 3000
    provider.script(chatter)
    step = {"prompt": "Round {{ iteration }}", "thread": "work", "compact": True}
    status = client.run({"model": MODELS["chat"], "steps": [{"repeat": {"times": 30, "steps": [step]}}]})
    assert (status.status, len(provider.too_long), provider.requests[-1].prompt) == (
        "completed",
        1,
        "Round 30",
    )


@pytest.mark.long
def test_a_session_keeps_its_summary_from_run_to_run(provider, engine):
    provider.context = 1500
    provider.script(chatter)
    agent = rondel.Agent(MODELS["chat"], compact={"tokens": 1500})
    session = agent.create_session()
    replies = [agent.start(f"Question {n}", session=session).text for n in range(12)]
    assert all(reply.startswith("turn") for reply in replies) and not provider.too_long
    assert 1 <= sum(map(is_summary, provider.requests)) <= 4
    assert provider.requests[-1].prompt == "Question 11"
