"""A web app that starts a run for each request, streams its progress and bills each customer.

    pip install fastapi uvicorn
    uvicorn --app-dir examples/web app:app

It has no log-in. In your own app, take the customer from the session and not from the path.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from rondel import AsyncClient, AsyncRun, InputError, RunNotFoundError, RunStatus

FLOW = Path(__file__).parent.parent / "essay.yaml"
client = AsyncClient(worker=True)  # Leave `worker` out if `rondel worker` runs elsewhere.


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


async def run_of(customer: str, job: str) -> AsyncRun:
    try:
        return await client.get(f"{customer}:{job}")
    except RunNotFoundError:
        raise HTTPException(404) from None


@app.put("/{customer}/essays/{job}", status_code=202)
async def start(customer: str, job: str, essay: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    """The caller names the job, so a request that is sent twice is one run, paid for once."""
    try:
        run = await client.start(
            FLOW, essay, id=f"{customer}:{job}", tags={"customer": customer}, max_usd=0.25
        )
    except InputError as error:
        raise HTTPException(409 if error.code == "RUN_ID_TAKEN" else 422, error.message) from None
    return {"id": run.id}


@app.get("/{customer}/essays/{job}")
async def status(customer: str, job: str) -> RunStatus:
    return await (await run_of(customer, job)).status()


@app.get("/{customer}/essays/{job}/events")
async def events(customer: str, job: str, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    run = await run_of(customer, job)
    lines = (
        f"id: {event.seq}\ndata: {event.model_dump_json()}\n\n"
        async for event in run.follow(after=last_event_id)
    )
    return StreamingResponse(lines, media_type="text/event-stream")


@app.get("/{customer}/bill")
async def bill(customer: str) -> dict[str, str | None]:
    usd = (await client.cost(tags={"customer": customer})).usd
    return {"usd": None if usd is None else f"{usd:f}"}
