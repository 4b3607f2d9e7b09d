"""Workers that start, or take up or let go of a run, while a server is away."""

import asyncio

import httpx2
import pytest

from rondel_client.queries.operations import Queries
from rondel_core.errors import UnavailableError
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Runner
from support import ONE_PROMPT, echo, eventually, free_port

pytestmark = pytest.mark.team


@pytest.mark.parametrize("server", ["postgres", "temporal"])
@pytest.mark.long
def test_a_worker_that_starts_in_an_outage_says_why_and_waits(cli, client, model, server, request):
    model.script(echo)
    run = client.start(ONE_PROMPT)

    def start_a_worker():
        worker = cli.spawn("worker", "--monitor", port := free_port())
        eventually(lambda: "Trying again" in worker.log.read_text() or worker.poll() is not None)
        assert (worker.poll(), "cannot be used" in worker.log.read_text()) == (None, True)
        health = httpx2.get(f"http://127.0.0.1:{port}/healthz", timeout=60)
        assert (health.status_code, "It is starting" in health.text) == (503, True)

    request.getfixturevalue(server).crash(start_a_worker)
    assert run.result(timeout=90).output == "Hello"


@pytest.mark.long
def test_a_worker_with_a_wrong_address_gives_up(cli):
    lost = cli.but(TEMPORAL_ADDRESS=f"127.0.0.1:{free_port()}", RONDEL_START_SECONDS="0")
    assert "Check TEMPORAL_ADDRESS" in lost("worker", status=1).stderr


def test_a_queue_taken_up_while_temporal_is_away_is_served_when_it_returns(client, model, temporal, caplog):
    model.script(echo)
    run = client.start(ONE_PROMPT)

    async def main():
        runner, loop = Runner(load_settings()), asyncio.get_running_loop()

        def serve():
            asyncio.run_coroutine_threadsafe(runner.serve(), loop).result()
            eventually(lambda: "waiting for Temporal" in caplog.text, seconds=40)

        try:
            await runner.host()
            await asyncio.to_thread(temporal.crash, serve)
            return await asyncio.to_thread(run.result, timeout=90)
        finally:
            await runner.close()

    assert asyncio.run(main()).output == "Hello"


def test_a_resume_outlasts_an_outage_that_comes_as_it_takes_the_run(client, model, postgres, monkeypatch):
    model.script(echo)
    run, has_a_worker, outages = client.start(ONE_PROMPT), Queries.has_a_worker, [postgres.crash]

    def at_the_worst_moment(*arguments):
        if outages:
            outages.pop()(lambda: has_a_worker(*arguments))
        return has_a_worker(*arguments)

    monkeypatch.setattr(Queries, "has_a_worker", at_the_worst_moment)
    assert (run.resume().output, outages) == ("Hello", [])


def test_queues_joined_and_left_while_the_store_is_away_are_put_right(postgres, reader, rondel_env):
    async def main():
        runner, loop = Runner(load_settings()), asyncio.get_running_loop()

        async def change_queues():
            await host.leave("old", "no-run")
            with pytest.raises(UnavailableError):
                await host.serve("new", allow_shell=False)

        try:
            host = await runner.host()
            await host.serve("old", allow_shell=False)
            await asyncio.to_thread(
                postgres.crash, lambda: asyncio.run_coroutine_threadsafe(change_queues(), loop).result()
            )
            await asyncio.to_thread(eventually, lambda: reader.is_served("new"), UnavailableError)
            assert not reader.is_served("old")
        finally:
            await runner.close()

    asyncio.run(main())
