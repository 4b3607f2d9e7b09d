"""Flows that Runtype's SDK builds. Only its hosted service runs them, so the right results are from its docs."""

import json
import threading

import pytest
from runtype import FlowBuilder

from rondel import InvalidFlowError
from rondel.testing import Reply

MODEL = "gpt-4o-mini"
FLOWS = {}


def gives(output, *prompts, sent=None):
    """The flow's output, the last message of each request, and fields of the last request."""
    return lambda build: FLOWS.setdefault(build.__name__, (build, output, list(prompts), sent or {}))


def ask(flow, prompt, **more):
    return flow.prompt(name=prompt[:20], model=more.pop("model", MODEL), user_prompt=prompt, **more)


def step(prompt, variable, **config):
    return {
        "type": "prompt",
        "name": variable,
        "config": {"model": MODEL, "userPrompt": prompt, "outputVariable": variable, **config},
    }


def with_loop(flow, **config):
    """The Python SDK has no `loop()`, so the step goes in as data, inside a conditional."""
    return flow.conditional(
        name="Loop", condition="true", true_steps=[{"type": "loop", "name": "Refine", "config": config}]
    )


def answer(request):
    if request.model == "down" or request.prompt == "Fail":
        return Reply.error(500)
    if request.prompt.startswith("Review"):
        return {"verdict": "pass" if request.prompt.count("re:") >= 2 else "fail"}
    return f"re: {request.prompt}"


@gives("re: Hello", "Hello")
def one_prompt(flow):
    return ask(flow, "Hello")


@gives("re: B re: A", "A", "B re: A")
def a_chain(flow):
    return ask(ask(flow, "A", output_variable="a"), "B {{a}}")


@gives("re: tea for 2", "tea for 2")
def inputs(flow):
    return ask(flow, "{{drink}} for {{table.seats}}").with_inputs({"drink": "tea", "table": {"seats": 2}})


@gives("re: Hi a", "Hi a")
def a_record(flow):
    return ask(flow, "Hi {{_record.metadata.name}}").with_record(
        name="r", type="person", metadata={"name": "a"}
    )


@gives("re: Hi", "Hi", sent={"model": "gpt-4.1"})
def a_model_override(flow):
    return ask(flow, "Hi").with_options(
        model_override="gpt-4.1", stream_response=False, step_timeout_ms=9000, flow_timeout_ms=90_000
    )


@gives(
    "re: Hi",
    "Hi",
    sent={"top_p": 0.5, "seed": 7, "temperature": 0.2, "max_tokens": 30, "presence_penalty": 1},
)
def sampling_settings(flow):
    return ask(
        flow, "Hi", top_p=0.5, seed=7, temperature=0.2, max_tokens=30, presence_penalty=1, stream_output=True
    )


@gives("re: Hi", "Hi", sent={"reasoning_effort": "medium"})
def reasoning(flow):
    return ask(flow, "Hi", model="gpt-6-luna", reasoning=True)


EARLIER = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
WHOLE = {
    "messages": [{"role": "system", "content": "Be brief."}, *EARLIER, {"role": "user", "content": "More"}]
}


@gives("re: More", "More", sent=WHOLE)
def previous_messages_in_a_list(flow):
    return ask(flow, "More", system_prompt="Be brief.", previous_messages=EARLIER)


@gives("re: More", "More", sent=WHOLE)
def previous_messages_in_a_variable(flow):
    return ask(flow, "More", system_prompt="Be brief.", previous_messages="messages").with_messages(EARLIER)


@gives("re: Hi b", "Hi b")
def a_variable_is_set(flow):
    return ask(flow.set_variable(name="Set", variable_name="who", value={"name": "b"}), "Hi {{who.name}}")


@gives("re: Fix", "Review x", "Fix")
def a_conditional_reads_json(flow):
    flow = ask(flow, "Review x", response_format="json", output_variable="review")
    return flow.conditional(
        name="If",
        condition="review.verdict === 'pass'",
        true_steps=[step("Ship", "out")],
        false_steps=[step("Fix", "out")],
    )


@gives("re: C", "A", "C")
def steps_are_disabled_and_skipped(flow):
    flow = ask(ask(flow, "A", output_variable="a"), "Never", enabled=False)
    return ask(ask(flow, "Never either").when("a === 'other'"), "C", when="a.length > 0")


@gives("re: re: x", "x", "Review re: x", "re: x", "Review re: re: x")
def a_loop_passes(flow):
    body = [step("{{draft}}", "draft"), step("Review {{draft}}", "review", responseFormat="json")]
    flow = with_loop(flow, steps=body, until="review.verdict === 'pass'", maxIterations=5).with_inputs(
        {"draft": "x"}
    )
    return flow.set_variable(name="Result", variable_name="result", value="{{draft}}")


@gives("re: Round 3", "Round 1", "Round 2", "Round 3")
def a_loop_reaches_its_cap(flow):
    return with_loop(
        flow, steps=[step("Round {{n}}", "text")], until="false", maxIterations=3, iterationVariable="n"
    )


@gives("re: After", "Fail", "Fail", "After")
def a_failure_is_passed_over_after_a_retry(flow):
    handling = {"onError": "fallback", "fallbacks": [{"type": "retry"}]}
    return ask(
        with_loop(flow, steps=[step("Fail", "x", errorHandling=handling)], until="true", maxIterations=1),
        "After",
    )


@gives(None, "Fail", "Fail", "Fail")
def retries_run_out(flow):
    return ask(flow, "Fail", error_handling="retry")


@gives("re: Hi", "Hi", "Hi", sent={"model": "gpt-4.1"})
def a_fallback_model_answers(flow):
    return ask(
        flow,
        "Hi",
        model="down",
        error_handling={"onError": "fallback", "fallbacks": [{"type": "model", "model": "gpt-4.1"}]},
    )


@gives("re: Sorry.", "Fail", "Sorry.")
def a_fallback_message_stands_in(flow):
    handling = {"onError": "fallback", "fallbacks": [{"type": "message", "message": "Sorry."}]}
    return ask(ask(flow, "Fail", output_variable="reply", error_handling=handling), "{{reply}}")


def built(name):
    return FLOWS[name][0](FlowBuilder().create_flow(name=name)).build()


@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_runs_as_the_docs_say(name, client, model):
    _, output, prompts, sent = FLOWS[name]
    model.script(answer)
    assert [each.message for each in client.validate(built(name)).warnings if each.code == "NO_EFFECT"] == []
    assert client.run(built(name)).output == output
    assert [request.prompt for request in model.requests] == prompts
    assert {field: model.requests[-1].body.get(field) for field in sent} == sent


@pytest.mark.parametrize("name", [name for name, (_, _, prompts, _) in FLOWS.items() if len(prompts) > 1])
def test_a_flow_saved_as_json_survives_a_kill(name, cli, model, reader):
    _, output, prompts, _ = FLOWS[name]
    middle = len(prompts) // 2 + 1
    model.script(*[answer] * (middle - 1), Reply("held", hold=threading.Event()), answer)
    command = ("run", cli.file(json.dumps(built(name).model_dump(mode="json")), "flow.json"), "--id", "run")
    running = cli.spawn(*command)
    model.wait_for(middle)
    running.kill()
    running.wait()
    assert cli.json(*command, status=(0, 1, 3))["output"] == output
    assert [request.prompt for request in model.requests] == prompts[:middle] + prompts[middle - 1 :]


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda flow: ask(flow, "Hi", tools={"toolIds": ["builtin:search"]}), "hosted `tools`"),
        (lambda flow: flow.use_existing_flow("flow_1"), "Runtype hosts"),
        (lambda flow: flow.send_stream(name="Say", message="Hi"), "cannot be `send-stream`"),
    ],
)
def test_what_only_the_hosted_service_has_is_refused(build, said, client):
    with pytest.raises(InvalidFlowError, match=said):
        client.run(build(FlowBuilder().create_flow(name="f")).build())
