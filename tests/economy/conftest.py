from concurrent.futures import ThreadPoolExecutor

import pytest
from providers.batch_desk import BatchDesk, config_for

from rondel import Client


@pytest.fixture
def desk(rondel_env, config):
    with BatchDesk() as desk:
        config(config_for(desk.url))
        desk.script(lambda request: f"<{request.prompt}>")
        yield desk


@pytest.fixture
def client(desk):
    with Client() as client:
        yield client


@pytest.fixture
def behind(client):
    """Runs a flow under the id `job` on a thread, and gives the future of its status."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda source, **options: thread.submit(client.run, source, id="job", **options)
        for run in client.list():
            client.get(run.id).cancel()
