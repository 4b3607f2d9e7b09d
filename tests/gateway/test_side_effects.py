"""A durable function's replay is right, or it stops before a side effect that differs."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import rondel
from rondel import AgentFlow, InputError, Task
from rondel.testing import Reply, crash_at

pytestmark = pytest.mark.usefixtures("engine")
CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Write."}]}
effects = []


@pytest.fixture(autouse=True)
def _replies_in_a_shuffled_order(model):
    effects.clear()
    chance = random.Random(1)
    model.script(lambda request: Reply(f"reply {request.number}", delay=chance.uniform(0, 0.2)))


@rondel.function
def post(text):
    effects.append(text)
    return text


def ask(prompt="Write."):
    messages = [{"role": "user", "content": prompt}]
    return (
        openai.OpenAI()
        .chat.completions.create(model="gpt-4o-mini", messages=messages)
        .choices[0]
        .message.content
    )


async def write(client, pause=0):
    await asyncio.sleep(pause)
    return (await client.chat.completions.create(**CHAT)).choices[0].message.content


def test_each_task_gets_its_own_reply_whatever_the_order_of_asking(model):
    passes = []

    @rondel.durable
    async def job():
        client, pauses = openai.AsyncOpenAI(), [n / 50 for n in range(6)]
        pauses = reversed(pauses) if passes else pauses
        passes.append(await asyncio.gather(*(write(client, pause) for pause in pauses)))
        return post(passes[-1][0])

    with crash_at("post"):
        run = job.start()
    assert passes[0] == passes[1]
    assert (effects, len(model.requests)) == ([run.output], 6)


def test_replies_come_back_in_the_order_in_which_they_first_came(model):
    passes = []

    @rondel.durable
    async def job():
        client = openai.AsyncOpenAI()
        passes.append([await each for each in asyncio.as_completed([write(client) for _ in range(8)])])
        return post(passes[-1][0])

    with crash_at("post"):
        run = job.start()
    assert passes[0] == passes[1] != sorted(passes[0])
    assert effects == [run.output]


def test_each_job_of_a_pool_gets_its_own_reply(model):
    passes = []

    @rondel.durable
    def job():
        with ThreadPoolExecutor(6) as pool:
            passes.append(list(pool.map(lambda _: post(ask()), range(6))))

    with crash_at(12):
        job.start()
    assert sorted(effects) == sorted(passes[-1]) == [f"reply {n}" for n in range(1, 7)]


@pytest.mark.both_stores
@pytest.mark.long
def test_a_changed_prompt_stops_before_a_second_post_until_that_is_allowed(model, client):
    prompt, broken = "Write.", True

    @rondel.durable
    def job():
        post("intro")
        text = post(ask(prompt))
        post("outro")
        assert not broken
        return text

    job.start(run_id="j")
    prompt, broken = "Write better.", False
    for _ in range(2):
        error = job.start(run_id="j").error
        assert error.code == "REPLAY_DIFFERS"
        assert "about to call `post('reply 2')`, but the record has `post('reply 1')`" in error.message
    assert effects == ["intro", "reply 1", "outro"]
    assert client.get("j").resume(allow_differing=True).output == "reply 2"
    assert (effects, len(model.requests)) == (["intro", "reply 1", "outro", "reply 2"], 2)


def test_a_function_that_was_running_at_the_crash_is_repeated_only_with_the_same_arguments():
    texts = iter(["first", "second"])
    with crash_at("post", recorded=False):
        run = rondel.durable(lambda: post(next(texts))).start()
    assert (run.error.code, effects) == ("REPLAY_DIFFERS", ["first"])

    keys = []
    charge = rondel.function(lambda: keys.append(rondel.idempotency_key()), name="charge")
    with crash_at("charge", recorded=False):
        assert rondel.durable(lambda: charge()).start().status == "completed"
    assert keys == keys[:1] * 2


class Invoice:
    def __init__(self, name):
        self.name = name


def settle(name):
    effects.append(name)
    Path("inbox", name).unlink()
    return f"paid {name}"


@rondel.function
def pay(invoice):
    return settle(invoice.name)


@rondel.function
def pay_by(work):
    return work()


@rondel.function
def pay_first_of(names):
    return settle(next(names))


def with_a_closure(name):
    @rondel.function
    def pay_it():
        return settle(name)

    return pay_it()


@pytest.mark.parametrize(
    "way",
    [
        lambda name: pay(Invoice(name)),
        lambda name: pay_by(lambda: settle(name)),
        lambda name: pay_first_of(each for each in [name]),
        with_a_closure,
    ],
    ids=["object", "closure as an argument", "generator", "closure"],
)
def test_no_invoice_gets_the_result_of_another(way):
    Path("inbox").mkdir()
    for name in "abcd":
        Path("inbox", name).touch()
    with crash_at(2):
        run = rondel.durable(lambda: [way(each.name) for each in sorted(Path("inbox").iterdir())]).start()
    assert (run.error.code, effects) == ("REPLAY_DIFFERS", ["a", "b"])


class Till:
    def __init__(self):
        self.client, self.count = openai.OpenAI(), 0

    @rondel.function
    def pay_next(self, queue, done):
        effects.append((invoice := queue.pop(0)).name)
        self.count += 1
        done[invoice.name] = self.count


def test_what_a_function_changed_in_its_arguments_is_changed_again_by_its_replay():
    @rondel.durable
    def job():
        till, queue, done = Till(), [Invoice(name) for name in "abc"], {}
        while queue:
            till.pay_next(queue, done)
        return done

    with crash_at(1), crash_at(2):
        assert job.start().output == {"a": 1, "b": 2, "c": 3}
    assert effects == ["a", "b", "c"]


class DeclinedError(Exception):
    def __init__(self, card):
        super().__init__(f"{card} was declined")
        self.card = card


@rondel.function
def charge(card):
    effects.append((card, rondel.idempotency_key()))
    if not Path("bank is up").exists():
        raise DeclinedError(card)


def test_an_exception_that_was_handled_is_replayed_so_the_fallback_is_the_only_effect():
    @rondel.durable
    def job():
        try:
            return charge("visa")
        except DeclinedError as error:
            Path("bank is up").touch()
            return post(f"invoice for {error.card}")

    with crash_at("post"):
        assert job.start().output == "invoice for visa"
    assert [effects[0][0], *effects[1:]] == ["visa", "invoice for visa"]


def test_a_call_whose_exception_failed_the_run_is_made_again_with_the_same_key():
    @rondel.durable
    def job():
        try:
            charge("visa")
        finally:
            post("tried")

    assert job.start(run_id="j").error.code == "FUNCTION_FAILED"
    Path("bank is up").touch()
    assert job.start(run_id="j").status == "completed"
    assert effects == [effects[0], "tried", effects[0]]


def test_an_effect_that_a_later_pass_leaves_out_is_reported():
    names = ["a", "b"]

    @rondel.durable
    def job():
        while names:
            post(names.pop())

    with crash_at(2):
        assert "the code called `post('b')`. This time it did not" in job.start().warnings[0]


def test_a_reply_that_crashes_the_code_is_asked_for_again_by_drop_last_a_fork_or_a_retry(model, client):
    job = rondel.durable(lambda: [ask("Name?"), int(ask("Number?"))])
    model.when("Name?", "tea")
    model.when("Number?", "many", "7", "8", "few", "9")
    assert job.start(run_id="j").error.code == job.start(run_id="j").error.code == "FUNCTION_FAILED"
    assert client.get("j").fork(drop_last=1).result().output == ["tea", 7]
    run = client.get("j").resume(drop_last=1)
    assert (run.output, run.cost.calls, len(model.requests)) == (["tea", 8], 3, 4)
    with pytest.raises(InputError, match="has ended"):
        client.get("j").resume(drop_last=1)
    run = AgentFlow([Task(handler=lambda ctx: [ask("Name?"), int(ask("Number?"))], max_retries=1)]).start()
    assert (run.output, run.cost.calls) == (["tea", 9], 3)


@rondel.function
def take_first(todo, done):
    done.append(todo.pop(0))
    return done[-1], Counter(a=1)


def test_a_replay_gives_the_callers_own_objects_and_a_counter_that_counts():
    seen = []

    @rondel.durable
    def job():
        invoices, done = [{"id": 1}, {"id": 2}], []
        first, counts = take_first(list(invoices), done=done) if seen else take_first(list(invoices), done)
        first["paid"] = True
        counts.update(["a"])
        seen.append((invoices, done, counts))
        post("end")

    with crash_at("post"):
        assert job.start().warnings == []
    assert seen == [([{"id": 1, "paid": True}, {"id": 2}], [{"id": 1, "paid": True}], {"a": 2})] * 2


@rondel.function
async def deliver_by_the_usual_way():
    effects.append("usual")
    await asyncio.sleep(5 if len(effects) == 1 else 0)


@pytest.mark.parametrize("slow", ["function", "cancelled call", "client's timeout"])
@pytest.mark.long
def test_what_the_code_gave_up_is_given_up_again(model, slow):
    model.script(lambda _: Reply("late", delay=0.8))

    @rondel.durable
    async def job():
        client = openai.AsyncOpenAI(timeout=0.5 if slow == "client's timeout" else 9, max_retries=0)
        work = deliver_by_the_usual_way() if slow == "function" else client.chat.completions.create(**CHAT)
        try:
            await asyncio.wait_for(work, 9 if slow == "client's timeout" else 0.5)
        except (TimeoutError, openai.APITimeoutError):
            return post("fallback")
        return "the first way"

    with crash_at("post"):
        run = job.start()
    assert (run.output, run.warnings) == ("fallback", [])
    assert (effects, len(model.requests)) == (
        (["usual", "fallback"], 0) if slow == "function" else (["fallback"], 1)
    )
