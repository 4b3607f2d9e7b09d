"""Errors that nobody foresaw. Each ends as a failed step that can be resumed, and the bill stays true."""

import collections
import inspect
import json
import random
import sys
import threading
from pathlib import Path

import pytest

import rondel
import rondel_activities
import rondel_workflows
from rondel import Client
from rondel.testing import Reply
from support import flow, sized

HUGE_NUMBER = "1" + "0" * 400


@rondel.function
def shout(text: str) -> str:
    """The text in capitals."""
    return text.upper()


@pytest.mark.parametrize(
    ("step", "reply"),
    [
        (
            {"schema": {"type": "object", "properties": {"price": {"type": "number", "multipleOf": 0.01}}}},
            Reply(f'{{"price": {HUGE_NUMBER}}}'),
        ),
        (
            {"tools": ["shout"]},
            Reply(delta={"tool_calls": [{"id": "a", "extra": float("nan"), "function": {"name": "shout"}}]}),
        ),
    ],
    ids=["a number too large for its schema", "NaN in a tool call"],
)
def test_a_paid_reply_that_cannot_be_read_is_billed_once_and_fails_its_step(
    rondel_client, model, step, reply
):
    model.script(reply)
    run = rondel_client.start(flow({"id": "ask", "prompt": "x", "retries": 0, **step}))
    ended = run.result(timeout=20)
    assert ended.status == "failed"
    assert ended.error.step == "ask"
    assert [call.state for call in run.cost().calls] == ["answered"] * len(model.requests)
    assert len(model.requests) == 1
    assert ended.cost.usd > 0
    assert run.transcript()[0].text


def test_a_schema_that_refers_to_something_that_is_no_schema_is_refused(client):
    schema = {"type": "object", "properties": {"a": {"$ref": "#/parts/a"}}, "parts": {"a": {"type": "str"}}}
    report = client.validate(flow({"prompt": "x", "schema": schema}))
    assert not report.valid
    assert "str" in report.errors[0].message


def test_a_reply_with_a_chunk_of_the_wrong_shape_is_billed_once_and_kept(client, model):
    model.script(Reply("a draft", delta={"tool_calls": ["not an object"]}))
    run = client.get(client.run(flow({"prompt": "x"})).id)
    assert run.status().status == "failed"
    assert [call.output_tokens for call in run.cost().calls] == [model.requests[0].usage["completion_tokens"]]
    assert len(model.requests) == 1
    assert run.transcript()[0].text.startswith("a draft")


class Saboteur:
    """Counts the calls of a package's functions in threads started from now on, and raises in one of them."""

    def __init__(self, package, victim=None):
        self._folder, self._victim = str(Path(package.__file__).parent), victim
        self.calls = collections.Counter()
        self.armed = self.has_struck = False

    def __enter__(self):
        threading.settrace(self._trace)
        return self

    def __exit__(self, *exception):
        threading.settrace(None)
        self._victim = None

    def _trace(self, frame, event, argument):
        code = frame.f_code
        if not (self.armed and code.co_filename.startswith(self._folder)) or _is_resumed(frame):
            return
        place = f"{Path(code.co_filename).stem}.{code.co_qualname}"
        self.calls[place] += 1
        if (place, self.calls[place]) == self._victim:
            self.has_struck = True
            raise ZeroDivisionError("planted")


def _is_resumed(frame):
    suspends = frame.f_code.co_flags & (
        inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    )
    return suspends and frame.f_lineno != frame.f_code.co_firstlineno


EVERY_ACTIVITY = flow(
    {
        "id": "rows",
        "for_each": {"over": [1, 2], "steps": [{"prompt": "item {{ item }}"}]},
        "on_error": "continue",
    },
    {"id": "count", "set": "rows.length"},
    {"id": "loud", "call": "shout", "with": {"text": "{{ rows[0] or rows[1] }}"}},
    {
        "id": "refine",
        "repeat": {
            "until": "review.score > 5",
            "steps": [{"id": "review", "prompt": "rate {{ loud }}", "schema": {"score": "integer"}}],
        },
    },
    {"id": "research", "prompt": "look {{ count }}", "tools": ["shout"]},
    {"id": "last", "prompt": "last {{ research }} {{ refine.score }}"},
    budget={"usd": 1},
)


TAKING_BYTES_OFF_THE_WIRE = (
    *(f"stream.ReplyStream.{name}" for name in ("__init__", "read", "_chunks", "_patience")),
    *("transport._Body", "native_transport._Body", "transport._as_httpx_errors", "stream._put_off"),
    "transport._keep_key_from_other_hosts",
)
SENDING = (
    *("transport.Endpoint._send", "transport._mark_as_rondels", "http_clients.hook_"),
    *("native_transport.NativeTransport", "native_transport._body_of", "transport._as_httpx_errors"),
)
# A planted exception falls on a function's first line. In these, that is before any handler of Rondel's can see it.
OUTSIDE_AN_ACTIVITY = (
    *("in_flight.WorkInFlight.close", "activities.Activities.definitions", "boundary.define_activity"),
    *("concurrency.create_task", "invoking.in_thread.<locals>.run"),
)
# An error here is taken for the tool's own, and goes to the model as its answer.
INSIDE_A_TOOL = ("invoking._call", "watching.watching")


def _answer(request):
    if request.prompt.startswith("look"):
        return Reply(tool_calls=[("shout", {"text": "tool"})])
    return {"score": 9} if request.prompt.startswith("rate") else f"after {request.prompt}"


def _run_to_its_end(model, saboteur):
    """The last step's key is refused once, so that every run is also resumed, and recalls its results."""
    model.requests.clear()
    model.script(_answer)
    model.when("last", Reply.error(401), _answer)
    with saboteur, Client(worker=True) as client:
        client.run(flow({"set": "1"}))
        saboteur.armed = True  # Until now the worker was starting.
        run = client.start(EVERY_ACTIVITY)
        failures = 0
        while (ended := run.result(timeout=40)).status == "failed":
            failures += 1
            assert failures <= 2, ended.error
            client.resume(run.id)
        saboteur.armed = False
        # A reply that cannot be read is the fault of its item. Any other error must stop the run, not leave a null.
        assert all("Reading the reply raised" in item.error for item in run.items() if item.failed)
        return ended, run.cost().calls


def _draw_victims(package, model, seed, count):
    clean = Saboteur(package)
    ended, _ = _run_to_its_end(model, clean)
    assert ended.output == "after last after TOOL 9"
    pick = random.Random(seed)
    places = sorted(
        place for place in clean.calls if not place.startswith(OUTSIDE_AN_ACTIVITY + INSIDE_A_TOOL)
    )
    return [
        (place, pick.randint(1, clean.calls[place])) for place in pick.sample(places, min(count, len(places)))
    ]


@pytest.mark.timeout(sized(240, 3000))
@pytest.mark.parametrize(
    "package", [rondel_activities, rondel_workflows], ids=lambda package: package.__name__
)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.long
def test_an_exception_at_any_point_loses_no_run_and_no_answer(rondel_env, model, package, seed):
    strikes = 0
    for victim in _draw_victims(package, model, seed, sized(8 if package is rondel_activities else 3, 1000)):
        print(victim, file=sys.stderr)
        saboteur = Saboteur(package, victim)
        ended, ledger = _run_to_its_end(model, saboteur)
        strikes += saboteur.has_struck
        answered = [request for request in model.requests if request.usage]
        # These are also called once the answer is in, and then it must be kept, even if its count is lost.
        reads_a_chunk = victim[0].endswith((".is_finished", "._take", "._require_within_limit"))
        was_cut = reads_a_chunk and any(call.state == "unconfirmed" for call in ledger)
        if (victim[0].startswith(TAKING_BYTES_OFF_THE_WIRE) or was_cut) and saboteur.has_struck:
            # No answer has reached Rondel, so that one request is on the bill as unconfirmed, and is sent again.
            unsent = len(ledger) - len(model.requests)
            assert unsent == 0 or (unsent == 1 and victim[0].startswith(SENDING)), victim
            assert sum(call.state == "unconfirmed" for call in ledger) <= 1, victim
            assert ended.output == "after last after TOOL 9", victim
            continue
        prompts = [json.dumps(request.messages) for request in answered]
        assert ended.output == "after last after TOOL 9", victim
        assert len(set(prompts)) == len(prompts), victim
        for call, request in zip(
            (each for each in ledger if each.state == "answered"), answered, strict=True
        ):
            counted = (request.usage["prompt_tokens"], request.usage["completion_tokens"])
            is_unpriced = reads_a_chunk and call.usd is None and ended.cost.usd is None
            assert (call.input_tokens, call.output_tokens) == counted or is_unpriced, victim
        # While a request is being sent, Rondel cannot tell whether it has left.
        unsure = [call.state for call in ledger if call.state not in ("answered", "refused")]
        assert unsure == [] or (unsure == ["unconfirmed"] and victim[0].startswith(SENDING)), victim
    assert strikes
