"""The matrix's programs: one for `exec`, and a durable function. Both make four streamed calls."""

import os
import sys
from pathlib import Path

import anthropic
import openai

import rondel
from rondel_client.submit.programs import open_program

_SCRIPT = """
import sys
from asking import ask
for number in range(4):
    ask(f"{sys.argv[1]} program #{number}", stream=True)
print("done")
"""


@rondel.function
def note_round(case: str, number: int) -> None:
    with Path(f"{case}.calls").open("a") as calls:
        print(number, file=calls)


@rondel.durable
def job(case):
    protocol, draft = os.environ.get("CASE_PROTOCOL", "chat"), ""
    for number in range(4):
        asked, model = (
            [{"role": "user", "content": f"{case} draft #{number} after {draft}"}],
            f"{protocol}/gpt-6-luna",
        )
        if protocol == "messages":
            client = anthropic.Anthropic(**rondel.endpoint(protocol))
            with client.messages.stream(model=model, max_tokens=50, messages=asked) as stream:
                draft = stream.get_final_text()
        elif protocol == "responses":
            with openai.OpenAI(**rondel.endpoint()).responses.stream(model=model, input=asked) as stream:
                draft = stream.get_final_response().output_text
        else:
            with openai.OpenAI(**rondel.endpoint()).chat.completions.stream(
                model=model, messages=asked
            ) as stream:
                draft = stream.get_final_completion().choices[0].message.content
        note_round(case, number)
    return draft


def source_of(kind, run_id):
    if kind == "durable":
        return f"{__file__}:job"
    programs = Path(__file__).parent.parent / "gateway" / "programs"
    return open_program(["env", f"PYTHONPATH={programs}", sys.executable, "-c", _SCRIPT, run_id])
