"""The two clients."""

import asyncio
import inspect
import socket
import subprocess
import sys
import threading

import pytest

from phasesplit import AsyncClient, Client, InvalidRequest, PhasesplitError, Timeout, Unavailable
from tests.support.cluster import eventually, run

GREEDY = {"temperature": 0, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "hello"}]


def test_importing_the_client_loads_nothing_heavy():
    program = "import sys, phasesplit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "numba", "ray", "transformers"} & set(loaded)


def test_the_clients_have_the_same_methods_and_arguments():
    def surface(client):
        methods = inspect.getmembers(client, inspect.isfunction)
        return {
            name: inspect.signature(each).parameters for name, each in methods if name[0] != "_"
        }

    assert surface(Client) == surface(AsyncClient)


def test_the_async_client_gives_the_same_replies(server, tiny):
    async def ask():
        async with AsyncClient(server.address) as client:
            with pytest.raises(InvalidRequest, match="chat takes a list"):
                await client.chat("hello")
            with pytest.raises(InvalidRequest, match="top_p"):
                await client.generate("hello", top_p=2)
            with pytest.raises(Timeout):
                await client.generate("hello", timeout=0)
            chunks = [chunk async for chunk in client.stream(MESSAGES, max_tokens=9, **GREEDY)]
            reply = await client.generate([7], max_tokens=9, **GREEDY)
            return chunks, reply, await client.status()

    chunks, reply, status = run(ask())
    whole = server.client.chat(MESSAGES, max_tokens=9, **GREEDY)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert reply.token_ids == tiny.greedy([7], 9)
    assert [(worker.role, worker.total_blocks) for worker in status.workers] == [
        ("prefill", 256),
        ("decode", 256),
    ]


def test_breaking_out_of_a_loop_cancels_even_if_the_stream_is_kept(split):
    split.gates["decode-0"].close()  # So the request cannot end by itself.
    stream = split.client.stream([5], max_tokens=99, **GREEDY)
    for _ in stream:
        assert split.dispatcher.active
        break
    eventually(lambda: not split.dispatcher.active)
    with pytest.raises(PhasesplitError, match="no reply"):
        _ = stream.reply


def test_breaking_out_of_an_async_loop_cancels(split):
    async def leave(client):
        stream = client.stream([5], max_tokens=99, **GREEDY)
        async for _ in stream:
            assert split.dispatcher.active
            break
        return stream

    split.gates["decode-0"].close()
    client = AsyncClient(split.address)
    kept = run(leave(client))
    eventually(lambda: not split.dispatcher.active)
    run(kept.aclose())
    run(client.close())


def test_closing_a_stream_from_elsewhere_just_ends_the_readers_loop(split):
    async def read_until_closed():
        async with AsyncClient(split.address) as client:
            stream = client.stream([5], max_tokens=99, **GREEDY)
            await anext(stream)
            reader = asyncio.ensure_future(anext(stream, "ended"))
            await asyncio.sleep(0.05)
            await stream.aclose()
            return await reader

    split.gates["decode-0"].close()
    assert run(read_until_closed()) == "ended"
    stream = split.client.stream([5], max_tokens=99, **GREEDY)
    next(stream)
    threading.Timer(0.05, stream.close).start()
    assert list(stream) == []


def test_no_server_is_a_typed_error_that_names_the_address():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with Client(address) as client, pytest.raises(Unavailable, match=address):
            client.generate("hello")
