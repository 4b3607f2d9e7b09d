"""Servers that cut a long prompt to fit their context, and answer with status 200."""

import json
import re

from providers.stand_in import MODELS

from rondel.testing import Reply

PROSE = "The kettle boils one cup of water, and then it turns itself off. "


def counted(tokens, text="fine", **more):
    return Reply(text, usage={"prompt_tokens": tokens, "completion_tokens": 5, **more})


def ollama(context, dropped):
    """It drops the oldest messages until the rest fit, and counts what it kept. `dropped` gets those requests."""

    def answer(request):
        sizes = [len(message["content"]) // 4 + 4 for message in request.messages]
        while sum(sizes) > context and sizes[1:]:
            del sizes[0]
        tokens = sum(sizes) if sum(sizes) <= context else context // 2
        is_whole = len(sizes) == len(request.messages) and sum(sizes) <= context
        dropped.extend([] if is_whole else [request])
        if "Write the summary now" in request.prompt:
            text = "Each round was about a kettle that boils one cup."
        else:
            text = f"{'whole' if is_whole else 'partial'} {PROSE * 12}"
        choices = [{"message": {"content": text}, "finish_reason": "stop"}]
        usage = {"prompt_tokens": tokens, "completion_tokens": len(text) // 4}
        return Reply(body={"system_fingerprint": "fp_ollama", "choices": choices, "usage": usage})

    return answer


def rounds(times, prompt="Round {{ iteration }}", **more):
    step = {"prompt": prompt, "thread": "work", **more}
    return {
        "model": MODELS["chat"],
        "steps": [{"repeat": {"times": times, "collect": True, "steps": [step]}}],
    }


def test_a_count_far_below_the_prompt_fails_the_step_and_is_billed(client, provider, on_protocol):
    provider.script(counted(2050))
    run = client.run(on_protocol({"prompt": PROSE * 300, "retries": 2}))
    assert (run.status, run.output) == ("failed", None)
    assert (run.error.code, run.cost.calls, run.cost.input_tokens) == ("CONTEXT_OVERFLOW", 1, 2050)
    assert re.search(r"cut the prompt.*2,050.*larger context", run.error.message)
    assert run.cost.usd > 0


def test_the_first_message_that_ollama_drops_is_an_overflow_and_compaction_goes_on(client, provider):
    provider.script(ollama(2048, dropped := []))
    failed = client.run(rounds(14))
    assert (failed.status, len(dropped)) == ("failed", 1)
    assert f"rondel resume {failed.id} --compact" in failed.error.message

    done = client.run(rounds(14, compact=True))
    assert [reply.split()[0] for reply in done.output] == ["whole"] * 14
    notes = [turn.note for turn in client.get(done.id).transcript()]
    assert notes.count("overflow") == 1 and "summary" in notes
    assert done.cost.calls == len(notes)


def test_compaction_starts_on_any_server_whose_count_stays_at_its_context(client, provider):
    def answer(request):
        tokens = sum(len(message["content"]) for message in request.messages) // 4
        is_summary = "Write the summary now" in request.prompt
        return counted(min(tokens, 2048), "All rounds were about a kettle." if is_summary else PROSE * 30)

    provider.script(answer)
    run = client.run(rounds(9, compact=True))
    assert run.status == "completed"
    assert {"overflow", "summary"} <= {turn.note for turn in client.get(run.id).transcript()}


def test_low_counts_that_have_an_innocent_cause_are_believed(client, provider):
    cases = [
        ({"prompt": PROSE * 300}, counted(600, prompt_tokens_details={"cached_tokens": 4000})),
        ({"prompt": PROSE * 300}, counted(12)),
        ({"prompt": ("Total" + " " * 200 + "-" * 200 + "\n") * 300}, counted(1200)),
        ({"prompt": json.dumps(list(range(10)) * 900, separators=(",", ":"))}, "fine"),
        ({"prompt": "Hello"}, counted(1)),
        (
            {"prompt": PROSE * 300, "params": {"truncation": "auto"}, "model": MODELS["responses"]},
            counted(2050),
        ),
    ]
    provider.script(*(reply for _, reply in cases))
    run = client.run({"model": MODELS["chat"], "steps": [step for step, _ in cases]})
    assert (run.status, run.cost.calls) == ("completed", len(cases))

    provider.script(
        lambda request: counted(len(request.prompt) // 4)
    )  # It counts only what it had not cached.
    assert client.run(rounds(4, PROSE * 60)).output == ["fine"] * 4
