"""A web app whose job is a durable function: it drafts a newsletter, asks an editor, and sends it.

    pip install fastapi uvicorn
    uvicorn --app-dir examples/newsletter app:app

It has no log-in. In your own app, check who may approve.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import openai
from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse

import rondel

SECTIONS = ("news", "a tip", "a question for readers")


@rondel.function
def send(text: str) -> None:
    # A mail service would be given the key, and would drop a repeat. Here it names a file.
    Path(f"sent-{rondel.idempotency_key()}.txt").write_text(text)


async def write(model: openai.AsyncOpenAI, section: str, topic: str) -> str:
    reply = await model.responses.create(
        model="gpt-6-luna", input=f"In two sentences, {section} about {topic}."
    )
    return reply.output_text


@rondel.durable(budget={"usd": 1})
async def newsletter(topic: str) -> str:
    model = openai.AsyncOpenAI()
    parts = await asyncio.gather(*(write(model, section, topic) for section in SECTIONS))
    answer = await rondel.approval_async("Send this?", edit="\n\n".join(parts), timeout="2d")
    if not answer.approved:
        return "Not sent."
    send(answer.text)
    return "Sent."


client = rondel.AsyncClient(worker=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(rondel.InputError)
async def refuse(request: Request, error: rondel.InputError) -> JSONResponse:
    return JSONResponse({"error": error.message}, 404 if isinstance(error, rondel.RunNotFoundError) else 409)


@app.put("/issues/{name}", status_code=202)
async def start(name: str, topic: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    """The caller names the issue, so a request that is sent twice is one run."""
    return {"id": (await client.start(newsletter, topic, id=f"issue-{name}")).id}


@app.get("/issues/{name}")
async def progress(name: str) -> dict[str, object]:
    run = await (await client.get(f"issue-{name}")).status()
    drafts = [each.draft for each in run.approvals]
    return {
        "state": run.waiting_for or run.status,
        "calls": run.turns,
        "drafts": drafts,
        "result": run.output,
    }


@app.post("/issues/{name}/approval")
async def approve(name: str, text: Annotated[str | None, Body(embed=True)] = None) -> dict[str, object]:
    await (await client.get(f"issue-{name}")).approve(text=text, by="editor")
    return await progress(name)
