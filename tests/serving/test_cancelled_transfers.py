"""Either end of a KV stream over gRPC may give up at any point, and nothing is logged."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager

import pytest

from phasesplit.kv_transfer.frames import KvRegion, TransferError
from phasesplit.kv_transfer.grpc_transport import GrpcTransport
from phasesplit.kv_transfer.threads import run_in_thread
from phasesplit.kv_transfer.transport import KvNotHeld, KvRequest
from phasesplit.rpc.channels import open_server
from phasesplit.rpc.credentials import WorkerAccess
from tests.support.cluster import run

REQUEST = KvRequest(1, [KvRegion(0, range(1), range(1), range(1))])
# Frames sent before the end, and turns of the event loop after the last of them.
MOMENTS = list(itertools.product(range(3), range(5)))


@asynccontextmanager
async def fetching(frames, turns, end):
    """Yield the reader of a stream whose sender calls `end` at the given moment."""

    async def source(request, writer):
        for index in range(frames):
            writer.reserve(100)[:] = bytes(100)
            if index:
                await run_in_thread(writer.send, writer.abort)
            else:
                writer.send()  # The first never waits. With no thread, the timing is exact.
        for _ in range(turns):
            await asyncio.sleep(0)
        end()

    server, port = open_server("127.0.0.1", 0, [], None)
    transport = GrpcTransport(server, WorkerAccess())
    transport.serve(source)
    await server.start()
    try:
        async with asyncio.timeout(10), transport.fetch(f"127.0.0.1:{port}", REQUEST) as reader:
            yield reader
    finally:
        await server.stop(1)
        await transport.close()


async def read_to_the_end(reader):
    await run_in_thread(lambda: [reader.read() for _ in itertools.count()], reader.abort)


def test_a_sender_that_gives_up_tells_the_receiver_why(caplog):
    def give_up():
        raise KvNotHeld("the attempt was cancelled")

    async def transfer(frames, turns):
        async with fetching(frames, turns, give_up) as reader:
            with pytest.raises(TransferError, match="the attempt was cancelled"):
                await read_to_the_end(reader)

    for moment in MOMENTS:
        run(transfer(*moment))
    assert caplog.text == ""


@pytest.mark.parametrize("sender_gives_up", [False, True])
def test_a_receiver_that_leaves_causes_no_log_line(caplog, sender_gives_up):
    async def transfer(frames, turns):
        def leave():
            reader.abort()
            time.sleep(0.005)  # gRPC's core learns of it, while the sender's event loop does not.
            if sender_gives_up:
                raise KvNotHeld("the attempt was cancelled")

        async with fetching(frames, turns, leave) as reader:
            with pytest.raises(TransferError):
                await read_to_the_end(reader)

    for moment in MOMENTS:
        run(transfer(*moment))
    assert caplog.text == ""
