"""Measures KV transfer between two real workers, with plain TCP and bare gRPC as baselines."""

import multiprocessing
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import grpc

from phasesplit.core.events import Command, Ended, EndReason, Event, Job, KvReceived, Token
from phasesplit.core.host.machine import keep_freed_memory
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.kv_transfer.frames import FRAME_BYTES
from phasesplit.rpc.channels import CHANNEL_OPTIONS, open_kv_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.rpc.link_commands import CommandEncoder
from phasesplit.rpc.protocol_version import LINK_METADATA
from phasesplit.rpc.worker_messages import decode_packed_tokens, decode_report
from phasesplit.v1.worker_pb2 import Commands, Report
from phasesplit.v1.worker_pb2_grpc import WorkerStub

Wanted = TypeVar("Wanted", bound=Event)


class Link:
    """A blocking connection that sends commands to a worker, as a router would."""

    def __init__(self, address: str, channel: grpc.Channel) -> None:
        self.address = address
        self.positions: dict[int, int] = {}
        """The position of the last token received, by attempt id."""
        self._outbox: SimpleQueue[Commands] = SimpleQueue()
        self._outbox.put(Commands())
        self._encoder = CommandEncoder()
        call = WorkerStub(channel).Link(iter(self._outbox.get, None), metadata=LINK_METADATA)
        self._events = (event for each in call for event in _events_of(each.report))

    def send(self, *commands: Command) -> None:
        self._outbox.put(self._encoder.encode(commands))

    def wait_for(self, kind: type[Wanted], attempt_id: int = 1) -> Wanted:
        while True:
            event = next(self._events)
            assert not isinstance(event, Ended) or event.reason == EndReason.FINISHED, event
            if isinstance(event, Token):
                self.positions[event.attempt_id] = event.position
            if isinstance(event, kind) and event.attempt_id == attempt_id:
                return event


def _events_of(report: Report) -> Iterator[Event]:
    for attempt_id, position, token_id in decode_packed_tokens(report):
        yield Token(attempt_id, position, SampledToken(token_id), None)
    yield from decode_report(report).events


@contextmanager
def linked(address: str) -> Iterator[Link]:
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        yield Link(address, channel)


class HandOff:
    """Prefills one prompt, then transfers its KV repeatedly, so that only transfer is timed."""

    def __init__(self, prefill: Link, decode: Link, prompt_tokens: int) -> None:
        self._decode = decode
        prompt, sampling = [1] * prompt_tokens, SamplingParams(max_tokens=1)
        prefill.send(Job(1, prompt, [], sampling, prefill_only=True))
        prefill.wait_for(Token)
        self.job = Job(1, prompt, [], sampling, kv_source=prefill.address)
        self.kv_bytes = self.once()  # Also opens the connections and touches the pool's pages.

    def once(self) -> int:
        self._decode.send(self.job)
        kv_bytes = self._decode.wait_for(KvReceived).kv_bytes
        self._decode.wait_for(Ended)
        return kv_bytes

    def bytes_per_s(self, total_bytes: int) -> float:
        """Time from each command to the report that the KV is verified and stored."""
        moved_bytes, began_s = 0, time.perf_counter()
        while moved_bytes < total_bytes:
            moved_bytes += self.once()
        return moved_bytes / (time.perf_counter() - began_s)


def tcp_bytes_per_s(total_bytes: int, buffer_bytes: int) -> float:
    """Send one buffer repeatedly to another process. A small buffer stays in the CPU's cache."""
    repeats, buffer = total_bytes // buffer_bytes, memoryview(bytearray(b"x" * buffer_bytes))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spawn = multiprocessing.get_context("spawn")
        sender = spawn.Process(target=_send, args=(listener.getsockname(), buffer_bytes, repeats))
        sender.start()
        with listener.accept()[0] as connection:
            began_s = time.perf_counter()
            for _ in range(repeats):
                assert connection.recv_into(buffer, 0, socket.MSG_WAITALL) == buffer_bytes
            elapsed_s = time.perf_counter() - began_s
        sender.join()
    return repeats * buffer_bytes / elapsed_s


def _send(address: tuple[str, int], buffer_bytes: int, repeats: int) -> None:
    buffer = b"x" * buffer_bytes
    with socket.create_connection(address) as connection:
        for _ in range(repeats):
            connection.sendall(buffer)


def grpc_bytes_per_s(total_bytes: int) -> float:
    """Stream one frame repeatedly and discard it, which measures gRPC with no KV work."""
    keep_freed_memory()
    frames, spawn = total_bytes // FRAME_BYTES, multiprocessing.get_context("spawn")
    ports: multiprocessing.SimpleQueue[int] = spawn.SimpleQueue()
    server = spawn.Process(target=_stream, args=(frames, ports))
    server.start()
    try:
        with open_kv_channel(f"127.0.0.1:{ports.get()}", WorkerAccess()) as channel:
            began_s = time.perf_counter()
            moved_bytes = sum(map(len, channel.unary_stream("/bare/Stream")(b"")))
            return moved_bytes / (time.perf_counter() - began_s)
    finally:
        server.terminate()
        server.join()


def _stream(frames: int, ports: "multiprocessing.SimpleQueue[int]") -> None:
    keep_freed_memory()
    method = grpc.unary_stream_rpc_method_handler(lambda *_: iter([b"x" * FRAME_BYTES] * frames))
    handler = grpc.method_handlers_generic_handler("bare", {"Stream": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()
