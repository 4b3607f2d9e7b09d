"""Replies that are cut at the user's own `max_tokens`, and verdicts that cannot be read."""

from providers.stand_in import MODELS

from rondel.testing import Reply


def flow(*steps):
    return {"model": MODELS["chat"], "steps": list(steps)}


def judged(**judge):
    return flow({"repeat": {"max_iterations": 1, "until": {"judge": judge}, "steps": [{"prompt": "Write"}]}})


def warnings_of(reader, run):
    return [event.data["message"] for event in reader.events(run.id, 0)[0] if event.type == "warning"]


def test_a_cut_text_is_kept_and_the_run_warns_of_it_once(client, provider, reader):
    provider.script(Reply("half a dra", "length"))
    run = client.run(
        flow({"repeat": {"times": 2, "steps": [{"id": "draft", "prompt": "Write", "max_tokens": 3}]}})
    )
    (warning,) = warnings_of(reader, run)
    assert run.output == "half a dra" and "`draft` was cut at its `max_tokens` of 3" in warning


def test_json_inside_a_cut_reply_is_not_its_value(client, provider):
    provider.script(
        Reply('At first I thought {"score": 9}, but it is {"sco', "length"), Reply('{"score": 2}', "length")
    )
    run = client.run(flow({"prompt": "Score it", "schema": {"score": "integer"}, "max_tokens": 12}))
    assert run.output == {"score": 2}
    assert "cut at `max_tokens`" in provider.requests[1].prompt


def test_a_verdict_inside_a_cut_reply_does_not_pass_and_the_run_says_why(client, provider, reader):
    provider.script("a draft")
    provider.when("strict judge", Reply('A good draft would get {"answered": true}. This one', "length"))
    run = client.run(judged(max_tokens=12))
    assert run.stop_reason == "max_iterations"
    assert ["could not be read in 3 tries" in each for each in warnings_of(reader, run)] == [True]


def test_a_judge_that_is_given_one_token_for_yes_or_no_still_decides(client, provider, reader):
    provider.script("a draft", Reply("Yes", "length"))
    run = client.run(judged(ask="Is it good?", max_tokens=1))
    assert (run.stop_reason, warnings_of(reader, run)) == ("passed", [])
