"""The client and the proxy variables, against a mock HTTP proxy on loopback."""

import asyncio

import pytest

from phasesplit import AsyncClient, Client
from tests.support.cluster import run


@pytest.fixture
def proxy(server, monkeypatch):
    """Yield a proxy's URL and the request lines that it gets. Every tunnel leads to `server`."""
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    requests = []

    async def copy(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
        finally:
            writer.close()

    async def tunnel(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[0])
        from_server, to_server = await asyncio.open_connection(*server.address.split(":"))
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        copies = (copy(reader, to_server), copy(from_server, writer))
        await asyncio.gather(*copies, return_exceptions=True)

    listener = run(asyncio.start_server(tunnel, "127.0.0.1", 0))
    yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", requests
    listener.get_loop().call_soon_threadsafe(listener.close)


# 0.0.0.0 does not count as loopback, but a direct connection to it stays on this machine.
@pytest.mark.parametrize(
    ("host", "variable", "exempt", "is_proxied"),
    [
        ("0.0.0.0", "grpc_proxy", "", True),
        ("0.0.0.0", "grpc_proxy", "0.0.0.0", False),
        ("0.0.0.0", "https_proxy", "", False),
        ("0.0.0.0", "http_proxy", "", False),
        ("127.0.0.1", "grpc_proxy", "", False),
        ("dns:///127.0.0.1", "grpc_proxy", "", False),
    ],
)
def test_only_grpc_proxy_is_used_and_never_for_loopback(
    server, tiny, proxy, monkeypatch, host, variable, exempt, is_proxied
):
    url, requests = proxy
    monkeypatch.setenv(variable, url)
    monkeypatch.setenv("no_grpc_proxy", exempt)
    address = server.address.replace("127.0.0.1", host)
    options = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}

    async def ask():
        async with AsyncClient(address) as client:
            return await client.generate([5, 6, 7], **options)

    with Client(address) as client:
        replies = [client.generate([5, 6, 7], **options), run(ask())]

    assert [reply.token_ids for reply in replies] == [tiny.greedy([5, 6, 7], 3)] * 2
    assert [line.split()[:2] for line in requests] == [["CONNECT", address]] * 2 * is_proxied
