"""Rondel inside a worker that a team already runs."""

import asyncio
import dataclasses
import secrets
import threading

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import CancelledError
from temporalio.worker import Replayer, Worker

from rondel.temporal import RondelPlugin
from rondel.testing import Reply
from support import TAGLINE, eventually, tagline_answer
from team_app import Publish

pytestmark = pytest.mark.team


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"reversed"}, data=each.SerializeToString()[::-1])
            for each in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(each.data[::-1]) if each.metadata["encoding"] == b"reversed" else each
            for each in payloads
        ]


CONVERTER = dataclasses.replace(DataConverter.default, payload_codec=Reversing())


@pytest.fixture
def in_their_worker(rondel_env):
    async def main(use):
        temporal = await Client.connect(rondel_env["TEMPORAL_ADDRESS"], data_converter=CONVERTER)
        queue = secrets.token_hex(4)

        def publish(flow=TAGLINE, **options):
            return temporal.start_workflow(
                Publish.run, args=[flow, options], id=secrets.token_hex(4), task_queue=queue
            )

        async with Worker(temporal, task_queue=queue, workflows=[Publish], plugins=[RondelPlugin()]):
            await use(temporal, publish)

    return lambda use: asyncio.run(main(use))


@pytest.mark.long
def test_a_flow_is_a_child_of_their_workflow_and_a_run_like_any_other(in_their_worker, model, reader, client):
    model.script(tagline_answer(5, 10))

    async def use(temporal, publish):
        parent = await publish(variables={"product": "a mug"}, tags={"team": "blue"})
        outcome = await parent.result()
        run = reader.status(outcome.id)
        assert (outcome.output, outcome.stop_reason, outcome.usd) == (
            "draft 2",
            "passed",
            f"{run.cost.usd:f}",
        )
        assert (run.tags, run.turns, model.requests[0].prompt) == ({"team": "blue"}, 4, "Write 1 for a mug")
        assert (
            await temporal.get_workflow_handle(reader.row(run.id).workflow_id).describe()
        ).parent_id == parent.id
        replayer = Replayer(workflows=[Publish], plugins=[RondelPlugin()], data_converter=CONVERTER)
        await replayer.replay_workflow(await parent.fetch_history())

        again = await (await publish(variables={"product": "a mug"}, id=run.id)).result()
        assert (again, len(model.requests)) == (outcome, 4)
        assert (await asyncio.to_thread(lambda: client.start(TAGLINE).result())).output == "draft 2"

    in_their_worker(use)


def test_failures_and_cancels_cross_between_parent_and_child(in_their_worker, model, reader, client):
    async def use(temporal, publish):
        with pytest.raises(WorkflowFailureError) as raised:
            await (await publish(variables={"prodcut": "a mug"})).result()
        assert "Did you mean `product`" in str(raised.value.cause.cause)

        model.script(Reply.error(401), Reply("never ends", hold=threading.Event()))
        failed = await (await publish()).result()
        assert (failed.status, failed.error_code) == ("failed", "AUTHENTICATION_FAILED")

        parent = await publish(id="by-rondel")
        await asyncio.to_thread(model.wait_for, 2)
        await asyncio.to_thread(client.get("by-rondel").cancel)
        assert (await parent.result()).status == "cancelled"

        parent = await publish(id="by-parent")
        request = await asyncio.to_thread(model.wait_for, 3)
        await parent.cancel()
        with pytest.raises(WorkflowFailureError) as raised:
            await parent.result()
        assert isinstance(raised.value.cause, CancelledError)
        await asyncio.to_thread(eventually, request.closed.is_set)
        assert reader.status("by-parent").status == "cancelled"

    in_their_worker(use)
