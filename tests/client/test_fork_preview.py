"""A fork does what its preview said."""

import pytest

from rondel import InputError
from rondel.testing import Reply
from support import flow


@pytest.fixture(autouse=True)
def _priced(model):
    model.script(
        lambda request: Reply(f"reply {request.number}", usage={"prompt_tokens": 9, "completion_tokens": 9})
    )


def loop(prompt="Turn {{ iteration }}", **more):
    return {"id": "loop", "repeat": {"times": 3, "steps": [{"prompt": prompt}], **more}}


def previewed_and_made(client, run, **options):
    preview, fork = (
        client.get(run.id).fork(dry_run=True, **options),
        client.get(run.id).fork(**options).result(),
    )
    reused = sum(turn.reused for turn in client.get(fork.id).transcript())
    assert preview.reused_turns <= reused <= preview.most_reused_turns
    assert bool(preview.paid_from) == bool(fork.cost.calls)
    return preview, fork


def test_a_prompt_that_reads_the_runs_id_is_not_promised(client):
    preview, fork = previewed_and_made(client, client.run(flow(loop("Turn of {{ run.id }}"))))
    assert (preview.reused_turns, fork.cost.calls) == (0, 3)


def test_a_loops_own_budget_is_named(client):
    preview, fork = previewed_and_made(client, client.run(flow(loop(budget={"calls": 1}))))
    assert "within the budget of `loop` (calls: 1)" in preview.explanation
    assert fork.cost.calls == 1


def test_a_lower_cap_pays_for_what_follows_the_loop(client):
    run = client.run(flow(loop(), {"id": "after", "prompt": "Sum up {{ loop }}"}))
    preview, fork = previewed_and_made(client, run, max_iterations=2)
    assert (preview.reused_turns, preview.paid_from, fork.cost.calls) == (2, ["after"], 1)


def test_a_lower_cap_with_nothing_after_it_only_ends_sooner(client):
    preview, _ = previewed_and_made(client, client.run(flow(loop())), max_iterations=2)
    assert preview.explanation.endswith("It would pay for nothing, and end sooner than the original did.")


def test_a_fork_of_a_fork_says_what_its_turns_first_cost(client):
    run = client.run(flow(loop()))
    preview, fork = previewed_and_made(client, client.get(run.id).fork().result())
    assert preview.reused_usd == fork.cost.reused_usd == run.cost.usd > 0


def test_a_step_that_was_removed_is_noticed(client):
    asking = {"id": "ask", "prompt": "On {{ topic }}"}
    run = client.run(flow({"id": "topic", "set": "'tea'"}, asking, inputs={"topic": "coffee"}))
    preview, fork = previewed_and_made(client, run, flow=flow(asking, inputs={"topic": "coffee"}))
    assert (preview.reused_turns, fork.cost.calls) == (0, 1)


def test_a_forks_id_is_refused_for_another_choice_of_what_to_redo(client):
    original = client.get(client.run(flow(loop())).id)
    assert original.fork(id="f", after_iteration=2).result().cost.calls == 1
    assert original.fork(id="f", after_iteration=2).id == "f"
    with pytest.raises(InputError, match="what to do again"):
        original.fork(id="f", after_iteration=1)
