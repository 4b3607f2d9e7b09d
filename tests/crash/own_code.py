"""The matrix's programs: one for `exec`, and two durable functions."""

import asyncio
import os
import sys
from pathlib import Path

import anthropic
import openai

import rondel
from rondel_client.submit.programs import open_program

_SCRIPT = """
import os, sys
from asking import ask
for number in range(4):
    ask(f"{sys.argv[1]} program #{number}", stream=True)
    if os.path.exists("PLAN.md"):
        with open("src/log", "a") as log:
            print(number, file=log)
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


@rondel.function
def publish(case: str, text: str) -> None:
    with Path(f"{case}.calls").open("a") as calls:
        print(text, file=calls)


async def write(client, topic):
    asked = [{"role": "user", "content": topic}]
    async with client.chat.completions.stream(model="gpt-6-luna", messages=asked) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


@rondel.durable(budget={"usd": 5})
async def campaign(case):
    """Its clients are unchanged, so the hook meters them. The matrix approves with another text."""
    client = openai.AsyncOpenAI()
    drafts = await asyncio.gather(*(write(client, f"{case} post #{number}") for number in range(5)))
    answer = await rondel.approval_async("Publish?", edit=drafts[0], timeout="2d")
    if answer.approved:
        await rondel.sleep_async(1)
        publish(case, answer.text)
    return answer.text


def source_of(kind, run_id):
    if not kind.startswith("exec"):
        return f"{__file__}:{'job' if kind == 'durable' else kind}"
    programs = Path(__file__).parent.parent / "gateway" / "programs"
    command = ["env", f"PYTHONPATH={programs}", sys.executable, "-c", _SCRIPT, run_id]
    return open_program(command, repo={"path": run_id} if kind == "exec_repo" else None)
