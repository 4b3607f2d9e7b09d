"""Twenty identical requests in a `gather`, then a side effect on the first reply, killed at a seeded point."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from rondel.testing import Reply
from support import sized

SCRIPT = """
import asyncio, itertools, os, signal, sys
import openai, rondel

run_id, fatal = sys.argv[1], int(sys.argv[2])
points = itertools.count(1)

def point():
    if next(points) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

@rondel.function
def publish(text):
    point()
    with open(f"{run_id}.posts", "a") as posts:
        print(text, file=posts)
    point()

async def write(client):
    point()
    reply = await client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": run_id}])
    point()
    return reply.choices[0].message.content

@rondel.durable(verbose=False)
async def job():
    client = openai.AsyncOpenAI()
    drafts = await asyncio.gather(*(write(client) for _ in range(20)))
    point()
    publish(drafts[0])
    point()
    return drafts

print(*job.start(run_id=run_id).output, sep="\\n")
"""
BEFORE_THE_EFFECT, AFTER_THE_EFFECT, LAST = 42, 43, 44
# The points around the effect are the telling ones. The first twenty all come before any request.
POINTS = [LAST, AFTER_THE_EFFECT, 30, BEFORE_THE_EFFECT, *random.Random(0).choices(range(19, LAST + 1), k=46)]


@pytest.mark.long
@pytest.mark.parametrize(("seed", "point"), list(enumerate(POINTS))[: sized(4, 50)])
def test_there_is_one_post_and_it_has_the_text_of_the_output(seed, point, rondel_env, model, reader):
    chance = random.Random(seed)
    model.script(lambda request: Reply(f"reply {request.number}", delay=chance.uniform(0, 0.3)))
    Path("job.py").write_text(SCRIPT)
    killed = subprocess.run([sys.executable, "job.py", "r", str(point)], capture_output=True)
    assert killed.returncode == -9, killed.stderr
    recorded = {turn.text for turn in reader.transcript("r")}
    done = subprocess.run([sys.executable, "job.py", "r", "0"], capture_output=True, text=True)
    drafts = done.stdout.splitlines()
    assert (len(set(drafts)), recorded <= set(drafts)) == (20, True), done.stderr
    # Only a kill between the effect and its record may repeat it, and then with the same text.
    assert Path("r.posts").read_text().splitlines() == drafts[:1] * (2 if point == AFTER_THE_EFFECT else 1)
    calls = reader.cost("r").calls
    assert sum(call.state == "answered" for call in calls) == 20 <= len(model.requests) <= len(calls)
