"""What a fork says it will do, and how it gets past whatever stopped its original."""

import pytest

from rondel import InputError
from rondel.testing import Reply
from support import TAGLINE, echo, eventually, flow, tagline_answer

ROWS = flow({"id": "rows", "for_each": {"over": list("abcde"), "steps": [{"prompt": "{{ item }}"}]}})


def polishing(name="polish", **budget):
    loop = {"times": 4, "budget": budget, "steps": [{"prompt": "{{ iteration }}", "max_tokens": 10}]}
    return {"id": name, "repeat": loop}


def prompts(model):
    return [request.prompt for request in model.requests]


@pytest.mark.both_stores
def test_a_dry_run_counts_the_items_to_reuse_and_to_pay_for_and_starts_nothing(client, model):
    model.script(echo)
    original = client.run(ROWS, limit=2)
    preview = client.get(original.id).fork(dry_run=True)
    assert (preview.items_reused, preview.items_to_do) == (2, 3)
    assert preview.reused_usd == original.cost.usd
    assert preview.paid_from == ["rows[3]", "rows[4]", "rows[5]"]
    assert "had a limit of 2 items" in preview.warnings[0]
    assert [run.id for run in client.list()] == [original.id]
    assert prompts(model) == ["a", "b"]


def test_a_fork_that_lifts_a_limit_says_so(client, model):
    model.script(echo)
    original = client.get(client.run(ROWS, limit=2).id)
    with pytest.warns(UserWarning, match="pays for all the rest"):
        original.fork().result()


@pytest.mark.parametrize(
    ("started", "options"),
    [
        ({}, {}),
        ({}, {"max_iterations": 5}),
        ({}, {"after_iteration": 2}),
        ({}, {"flow": TAGLINE.replace("Rate {{ draft }}", "Rate {{ draft }} again")}),
        ({"max_calls": 3}, {"max_calls": 20}),
    ],
    ids=["unchanged", "higher cap", "fork point", "edited", "higher budget"],
)
@pytest.mark.long
def test_a_dry_run_foretells_the_fork(client, model, started, options):
    model.script(tagline_answer(1, 5, 2, 7, 3))
    original = client.get(client.run(TAGLINE, **started).id)
    preview, fork = original.fork(dry_run=True, **options), original.fork(**options)
    fork.result()
    turns = fork.transcript()
    first_paid = [turn.path for turn in turns if not turn.reused][:1]
    assert preview.reused_turns == sum(turn.reused for turn in turns)
    assert [path.split("/")[0] for path in preview.paid_from] == [path.split("/")[0] for path in first_paid]


def test_a_rejection_that_ended_the_original_is_asked_again(rondel_client, model):
    model.script(echo)
    original = rondel_client.start(
        flow({"prompt": "draft"}, {"id": "ok", "approval": "Go?", "required": True}, {"prompt": "publish"})
    )
    eventually(lambda: original.status().approvals)
    original.reject()
    original.result()
    fork = original.fork(detach=True)
    eventually(lambda: (status := fork.status()).approvals or status.ended_at)
    assert fork.status().waiting_for == "approval"
    fork.approve()
    fork.result()
    assert prompts(model) == ["draft", "publish"]
    assert original.fork(dry_run=True).paid_from == ["ok"]


def test_a_fork_raises_a_loops_own_limit_on_calls(client, model):
    model.script(echo)
    original = client.get(client.run(flow(polishing(calls=2))).id)
    assert original.fork(loop_max_calls=10).result().stop_reason == "finished"
    assert prompts(model) == ["1", "2", "3", "4"]


def test_a_fork_raises_a_loops_own_limit_in_dollars(client, model):
    model.script(Reply("x", usage={"prompt_tokens": 10, "completion_tokens": 10}))
    original = client.run(flow(polishing(usd=0.0003)) | {"model": "gpt-4o"})
    assert original.stop_reason == "budget"
    assert client.get(original.id).fork(loop_max_usd=1).result().stop_reason == "finished"


def test_a_raised_loop_limit_still_binds(client, model):
    model.script(echo)
    original = client.get(client.run(flow(polishing(calls=1))).id)
    assert original.fork(loop_max_calls=2).result().cost.calls == 2


def test_with_two_budgeted_loops_a_fork_must_name_one(client, model):
    model.script(echo)
    original = client.get(client.run(flow(polishing("one", calls=1), polishing("two", calls=1))).id)
    with pytest.raises(InputError, match="one, two"):
        original.fork(loop_max_calls=10)
    fork = original.fork(loop="two", loop_max_calls=10).result()
    assert {loop.id: loop.stop_reason for loop in fork.loops} == {"one": "budget", "two": "finished"}


@pytest.mark.long
def test_the_command_names_the_flag_that_goes_on_and_shows_a_dry_run(cli, model):
    model.script(echo)
    stopped = cli("run", cli.file(flow(polishing(calls=2))), "--id", "r", status=3)
    assert "rondel fork r --loop-max-usd N (or --loop-max-calls N)" in stopped.stderr
    assert "would reuse 2 turns" in cli("fork", "r", "--loop-max-calls", 9, "--dry-run").stdout
    assert cli("fork", "r", "--loop-max-calls", 9).stdout == "4\n"


def test_a_dry_run_refuses_a_model_that_the_forks_budget_cannot_hold(client, model):
    model.script("x")
    run = client.get(client.run(flow({"prompt": "a"})).id)
    with pytest.raises(InputError, match="no known price"):
        run.fork(dry_run=True, model="home-made", max_usd=1)
