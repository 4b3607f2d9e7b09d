"""Tunes the prompt of `topics.yaml` with GEPA, and prints the held-out scores as JSON.

with_gepa.py START CALLS, in a folder with `split.json`.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import gepa
import openai
from gepa.adapters.default_adapter.default_adapter import EvaluationResult

client, calls = openai.OpenAI(), []


def ask(messages, **options):
    calls.append(messages)
    return (
        client.chat.completions.create(model="smollm2", messages=messages, **options)
        .choices[0]
        .message.content
    )


def classify(messages):
    return ask(messages, temperature=0, max_tokens=8)


def evaluate(case, reply):
    is_right = [each for each in ("banking", "travel", "food") if each in reply.lower()] == [case["answer"]]
    return EvaluationResult(
        float(is_right), "Right." if is_right else f"Wrong. The topic is {case['answer']}."
    )


def score(prompt, cases):
    replies = (
        classify([{"role": "system", "content": prompt}, {"role": "user", "content": case["input"]}])
        for case in cases
    )
    return fmean(evaluate(case, reply).score for case, reply in zip(cases, replies, strict=True))


start, allowed = sys.argv[1], int(sys.argv[2])
tuning, held_out = (
    [{"input": case["text"], "answer": case["topic"], "additional_context": {}} for case in cases]
    for cases in json.loads(Path("split.json").read_text())
)
with redirect_stdout(sys.stderr):
    result = gepa.optimize(
        {"instructions": start},
        tuning,
        task_lm=classify,
        evaluator=evaluate,
        reflection_lm=lambda prompt: ask([{"role": "user", "content": prompt}], max_tokens=60),
        stop_callbacks=lambda _: len(calls) >= allowed - 2 * len(held_out),
    )
best = result.best_candidate["instructions"]
print(json.dumps({"value": best, "start_score": score(start, held_out), "score": score(best, held_out)}))
