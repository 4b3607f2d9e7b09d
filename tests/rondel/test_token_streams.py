import asyncio
import threading

from rondel import Agent
from rondel.testing import Reply


def test_pieces_come_before_the_reply_ends(model, engine):
    model.script(Reply("first half, second half", hold=(seen := threading.Event())))

    async def main():
        pieces = []
        async for update in (stream := Agent("gpt-4o-mini").run("Hi", stream="tokens")):
            pieces.append(update.text)
            seen.set()
        return pieces, await stream.get_final_response()

    pieces, response = asyncio.run(main())
    assert len(pieces) > 1 and "".join(pieces) == response.text == "first half, second half"


def test_a_retried_attempts_text_is_withdrawn(model, engine):
    model.script(Reply("a false start", hold=(seen := threading.Event()), breaks="midway"), "the answer")

    async def main():
        updates = []
        async for update in Agent("gpt-4o-mini").run("Hi", stream="tokens"):
            updates.append(update)
            seen.set()
        return updates

    updates, shown = asyncio.run(main()), ""
    for update in updates:
        shown = shown.removesuffix(update.withdrawn) + update.text
    assert (shown, [update.withdrawn for update in updates if update.withdrawn]) == ("the answer", ["a fals"])
    assert [update.ends_reply for update in updates].count(True) == 1
