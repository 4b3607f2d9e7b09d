"""`rondel watch`: printing a run's replies while the model writes them."""

from __future__ import annotations

import asyncio
import json

from rondel_client.display import wording
from rondel_client.display.terminal import say
from rondel_client.models import Event
from rondel_client.service import Service
from rondel_core.text import printable


async def show_live(service: Service, run_id: str, *, as_json: bool) -> None:
    keeping_in_step = asyncio.create_task(service.following.wait(run_id))
    screen = _Screen(service, run_id)
    try:
        async for event in service.following.events(run_id):
            print(json.dumps(event.model_dump(mode="json")), flush=True) if as_json else screen.show(event)
    finally:
        keeping_in_step.cancel()


class _Screen:
    """Prints a run's events as text, streaming one reply at a time.

    Other replies that arrive meanwhile are held back. Each is printed when it ends, or when its turn to
    stream comes.
    """

    def __init__(self, service: Service, run_id: str) -> None:
        self._queries, self._run_id = service.queries, run_id
        self._streaming: str | None = None
        self._waiting: dict[str | None, str] = {}

    def show(self, event: Event) -> None:
        path, ours = event.path, event.path is not None and event.path == self._streaming
        if event.type == "text":
            text = self._waiting.pop(path, "") + event.data["text"]
            if self._streaming not in (None, path):
                self._waiting[path] = text
                return
            _write(text if ours else f"── {path}\n{text}")
            self._streaming = path
        elif event.type in ("text_withdrawn", "turn_ended", "attempt_failed", "step_ended"):
            self._waiting.pop(path, None)
            if ours:
                _write(
                    "\n\n"
                    if event.type == "turn_ended"
                    else "\n[That attempt was cut short, and its text is withdrawn.]\n\n"
                )
                self._streaming = None
            elif event.type == "turn_ended":
                for turn in self._queries.transcript(self._run_id, event.data["n"] - 1, 1):
                    _write(
                        ("\n" if self._streaming is not None else "")
                        + f"── {path}{' (steer)' if turn.model is None else ''}\n{wording.turn_text(turn)}\n\n"
                    )
        elif (
            event.type == "batch_submitted" and (status := self._queries.status(self._run_id)).waiting_reason
        ):
            if any(batch.id == event.data["id"] and batch.is_open for batch in status.batches):
                say(status.waiting_reason)
        elif event.type == "approval_requested":
            say(f"Approval needed: {event.data['text']} Answer with: rondel approve {self._run_id}")


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)
