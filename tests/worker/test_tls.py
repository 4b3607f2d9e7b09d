"""Temporal behind a gateway that, like Temporal Cloud, wants TLS and either a client certificate or an API key."""

from pathlib import Path

import grpc
import pytest
import trustme

from rondel._portal import Portal
from support import ONE_PROMPT, echo, eventually

pytestmark = pytest.mark.team

KEY = "temporal-key-1234567890"


@pytest.fixture
def gateway(temporal, monkeypatch):
    authority, portal, servers = trustme.CA(), Portal(), []
    ours, theirs = authority.issue_cert("temporal.test"), authority.issue_cert("client.test")
    authority.cert_pem.write_to_path("ca.pem")
    theirs.cert_chain_pems[0].write_to_path("client.pem")
    theirs.private_key_pem.write_to_path("client.key")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")

    async def start(mutual):
        upstream = grpc.aio.insecure_channel(temporal.address)

        class Forwarder(grpc.GenericRpcHandler):
            def service(self, call):
                async def forward(request, context):
                    if not mutual and ("authorization", f"Bearer {KEY}") not in call.invocation_metadata:
                        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized.")
                    try:
                        return await upstream.unary_unary(call.method)(
                            request, timeout=context.time_remaining()
                        )
                    except grpc.aio.AioRpcError as error:
                        await context.abort(error.code(), error.details())

                return grpc.unary_unary_rpc_method_handler(forward)

        servers.append(server := grpc.aio.server(handlers=[Forwarder()]))
        pair = (ours.private_key_pem.bytes(), ours.cert_chain_pems[0].bytes())
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), mutual)
        )
        await server.start()
        return f"127.0.0.1:{port}"

    yield lambda mutual: portal.call(start(mutual))
    for server in servers:
        portal.call(server.stop(0))
    portal.close()


@pytest.mark.long
def test_mutual_tls(cli, model, gateway):
    model.script(echo)
    trusting = cli.but(TEMPORAL_ADDRESS=gateway(mutual=True), TEMPORAL_TLS_SERVER_CA_CERT_PATH="ca.pem")
    known = trusting.but(
        TEMPORAL_TLS_CLIENT_CERT_PATH="client.pem", TEMPORAL_TLS_CLIENT_KEY_PATH="client.key"
    )
    assert known("run", cli.file(ONE_PROMPT)).stdout == "Hello\n"
    assert "TEMPORAL_TLS" in trusting("start", "flow.yaml", status=1).stderr
    assert (
        "gone.key"
        in known.but(TEMPORAL_TLS_CLIENT_KEY_PATH="gone.key")("start", "flow.yaml", status=2).stderr
    )


@pytest.mark.long
def test_an_api_key_from_the_environment_or_a_profile(cli, model, gateway):
    model.script(echo)
    address = gateway(mutual=False)
    keyed = cli.but(TEMPORAL_ADDRESS=address, TEMPORAL_API_KEY=KEY)
    assert "UnknownIssuer" in keyed("start", cli.file(ONE_PROMPT), status=1).stderr
    refused = keyed.but(TEMPORAL_TLS_SERVER_CA_CERT_PATH="ca.pem", TEMPORAL_API_KEY="wrong-key-1234567890")
    said = refused("start", "flow.yaml", status=1).stderr
    assert "unauthorized" in said and "wrong-key" not in said, said

    Path("temporal.toml").write_text(
        f'[profile.cloud]\naddress = "{address}"\napi_key = "{KEY}"\ntls.server_ca_cert_path = "ca.pem"\n'
    )
    by_profile = cli.but(TEMPORAL_ADDRESS="", TEMPORAL_PROFILE="cloud", TEMPORAL_CONFIG_FILE="temporal.toml")
    assert by_profile("run", "flow.yaml").stdout == "Hello\n"
    assert address in by_profile("doctor").stdout


@pytest.mark.long
def test_a_worker_with_a_wrong_api_key_does_not_wait(cli, gateway):
    refused = cli.but(
        TEMPORAL_ADDRESS=gateway(mutual=False),
        TEMPORAL_TLS_SERVER_CA_CERT_PATH="ca.pem",
        TEMPORAL_API_KEY="wrong-key-1234567890",
    )
    worker = refused.spawn("worker")
    eventually(lambda: worker.poll() is not None or "Trying again" in worker.log.read_text())
    assert "Trying again" not in worker.log.read_text()
    assert "unauthorized" in worker.log.read_text()
