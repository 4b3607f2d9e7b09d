"""The way to a provider: proxies, private authorities, timeouts and cancels, and what each puts on the ledger."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import suppress

import httpx2
import pytest
import trustme

from rondel import Client
from rondel._portal import Portal
from rondel.testing import Reply
from rondel_activities.protocols.native_transport import NativeTransport
from support import flow, free_port

ONCE = flow({"prompt": "Hello", "retries": 0})


def outcome(**env):
    with Client(env=env) as client:
        run = client.run(ONCE)
        return run.output or run.error.code, [call.state for call in client.get(run.id).cost().calls]


@pytest.fixture
def listening():
    """Serves connections on loopback, and gives the port."""
    portal, servers = Portal(), []

    def start(serve, **options):
        servers.append(portal.call(asyncio.start_server(serve, "127.0.0.1", 0, **options)))
        return servers[-1].sockets[0].getsockname()[1]

    yield start
    for server in servers:
        portal.loop.call_soon_threadsafe(server.close)
    portal.close()


async def splice(reader, writer, port):
    async def copy(source, sink):
        with suppress(OSError):
            while block := await source.read(65536):
                sink.write(block)
        sink.close()

    from_there, to_there = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(copy(reader, to_there), copy(from_there, writer))


@pytest.fixture
def private_url(model, listening):
    """The scripted model behind TLS, with a certificate from the authority in `ca.pem`."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1", "model.invalid").configure_cert(context)
    model.script("Hi")
    port = listening(lambda reader, writer: splice(reader, writer, httpx2.URL(model.url).port), ssl=context)
    return f"https://127.0.0.1:{port}/v1"


def test_a_private_authority_is_trusted_only_when_it_is_named(private_url, model, monkeypatch):
    assert (outcome(OPENAI_BASE_URL=private_url), model.requests) == (
        ("PROVIDER_UNREACHABLE", ["refused"]),
        [],
    )
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert outcome(OPENAI_BASE_URL=private_url) == ("Hi", ["answered"])


def test_a_proxy_carries_the_request_unless_it_is_for_this_machine(private_url, listening, monkeypatch):
    asked, port = [], httpx2.URL(private_url).port

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await splice(reader, writer, port)

    for name, value in {
        "SSL_CERT_FILE": "ca.pem",
        "https_proxy": f"http://127.0.0.1:{listening(tunnel)}",
        "no_proxy": "",
        "NO_PROXY": "",
    }.items():
        monkeypatch.setenv(name, value)
    for url in (private_url, "https://model.invalid/v1"):
        assert outcome(OPENAI_BASE_URL=url) == ("Hi", ["answered"])
    assert asked == [[b"CONNECT", b"model.invalid:443"]]


def test_the_ledger_knows_whether_a_request_was_sent(model):
    assert outcome(OPENAI_BASE_URL=f"http://127.0.0.1:{free_port()}/v1")[1] == ["refused"]
    for breaks in ("before", "midway"):
        model.script(Reply("Half of a reply", breaks=breaks))
        assert outcome() == ("CONNECTION_LOST", ["unconfirmed"])
    assert len(model.requests) == 2


def test_an_untrusted_certificate_is_not_waited_out(private_url):
    with Client(env={"OPENAI_BASE_URL": private_url}) as client:
        run = client.run(flow({"prompt": "Hello"}))
    assert ("set SSL_CERT_FILE" in run.error.message, run.cost.calls) == (True, 3)


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_is_followed_with_its_body(status, model):
    model.script(Reply(body="", status=status, headers={"location": f"{model.url}/chat/completions"}), "Hi")
    assert outcome() == ("Hi", ["answered"])
    assert [request.prompt for request in model.requests] == ["Hello", "Hello"]


def test_an_error_after_a_redirect_says_where_the_request_went(model, client):
    moved = f"{model.url}/chat/completions"
    model.script(Reply(body="", status=307, headers={"location": moved}), Reply.error(405))
    assert f"redirected to {moved}" in client.run(ONCE).error.message


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ('{"id": "x", "choices": [{"mess', "unconfirmed"),
        ("", "unconfirmed"),
        ("<html>Sign in</html>", "refused"),
    ],
)
def test_a_damaged_reply_with_status_200_is_not_called_free(body, state, model):
    model.script(Reply(body=body))
    assert outcome() == ("BAD_RESPONSE", [state])


def test_a_byte_order_mark_costs_a_stream_no_text(model):
    chunks = [{"delta": {"content": "H"}}, {"delta": {"content": "i"}, "finish_reason": "stop"}]
    events = "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in chunks)
    model.script(Reply(body=f"\ufeff{events}data: [DONE]\n\n"))
    assert outcome() == ("Hi", ["answered"])


def test_a_cancel_closes_the_connection(model, rondel_client):
    model.script(Reply("Half of a reply", hold=threading.Event()))
    run, request = rondel_client.start(ONCE), model.wait_for(1)
    run.cancel()
    assert request.closed.wait(60)


async def read_all(url, timeout, received):
    async with (
        httpx2.AsyncClient(transport=NativeTransport(), timeout=timeout) as http,
        http.stream("POST", url) as reply,
    ):
        await asyncio.sleep(0.1)  # A busy worker, which finds the bytes and the break both waiting.
        async for block in reply.aiter_bytes():
            received += block


def test_a_handshake_that_stalls_is_a_timeout_with_nothing_sent():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(httpx2.ConnectTimeout):
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        asyncio.run(read_all(url, httpx2.Timeout(None, connect=0.2), bytearray()))


def test_bytes_that_came_just_before_a_break_are_not_lost(listening):
    async def answer_and_hang_up(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\npaid\r\n")
        writer.close()

    received = bytearray()
    with pytest.raises(httpx2.ReadError):
        asyncio.run(read_all(f"http://127.0.0.1:{listening(answer_and_hang_up)}", None, received))
    assert received == b"paid"
