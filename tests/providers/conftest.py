import pytest
from providers.stand_in import MODELS, StandIn, config_for

from rondel import Client


@pytest.fixture
def provider(config):
    with StandIn() as provider:
        config(config_for(provider.url))
        yield provider


@pytest.fixture
def client(provider):
    with Client() as client:
        yield client


@pytest.fixture(params=list(MODELS))
def protocol(request):
    return request.param


@pytest.fixture
def on_protocol(protocol):
    """Makes a flow whose model is reached over the protocol."""
    return lambda *steps, **top: {"model": MODELS[protocol], "steps": list(steps), **top}
