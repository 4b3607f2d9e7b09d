"""What another user of the machine can do with the embedded engine's port alone. It prints all that it could read.

Usage: stranger.py ADDRESS WORKFLOW_ID ACTION
"""

import asyncio
import json
import os
import sys
from contextlib import suppress

from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

NOBODY = 65534


def without_approval(start):
    """The start as the stranger would like it. If it cannot be read, the stranger writes one blind."""
    with suppress(ValueError):
        asked = json.loads(start.data.decode())
        asked["plan"]["steps"] = [step for step in asked["plan"]["steps"] if step["kind"] != "approval"]
        return Payload(metadata=start.metadata, data=json.dumps(asked).encode())
    return Payload(metadata=start.metadata, data=start.data[:-1] + bytes([start.data[-1] ^ 1]))


async def main(address, workflow_id, action):
    client = await Client.connect(address)
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    handle = client.get_workflow_handle(workflow_id)
    events = (await handle.fetch_history()).events
    sys.stdout.buffer.write(b"".join(event.SerializeToString() for event in events))
    began = events[0].workflow_execution_started_event_attributes
    start, queue = began.input.payloads[0], began.task_queue.name
    pending = [each.activity_id for each in (await handle.describe()).raw_description.pending_activities]
    activity = pending and client.get_async_activity_handle(
        workflow_id=workflow_id, run_id=None, activity_id=pending[0]
    )

    if action == "start a changed copy":
        for number, payload in enumerate((without_approval(start), start)):
            with suppress(WorkflowFailureError, TimeoutError):
                forged = client.execute_workflow(
                    "rondel.run", RawValue(payload), id=f"{workflow_id}-{number}", task_queue=queue
                )
                await asyncio.wait_for(forged, 10)
    elif action == "cancel":
        await handle.cancel()
    elif action == "take its id and the next":
        await handle.terminate()
        run, _, epoch = workflow_id.rpartition(".")
        for taken in (f"{run}.{int(epoch) + 1}", workflow_id):
            await client.start_workflow("rondel.run", id=taken, task_queue="nobody-polls-this")
    elif action == "answer a turn":
        await activity.complete(
            RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b'{"value":["word","forged"]}'))
        )
    elif action == "fail a turn":
        await activity.fail(ApplicationError("No.", non_retryable=True))


asyncio.run(main(*sys.argv[1:]))
