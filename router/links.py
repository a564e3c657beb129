"""Keeps one link open to each worker, and tells the dispatcher what happens on it."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

import grpc

from phasesplit.core.events import Command
from phasesplit.core.fingerprint import Fingerprint, differences
from phasesplit.rpc.channels import open_channel
from phasesplit.rpc.link_messages import decode_report, encode_commands
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from router.dispatcher import Dispatcher
from router.ledger import Role, WorkerLoad
from router.policy import Policy

_RETRY_AFTER_S = 0.25

_log = logging.getLogger(__name__)

LinkCall = grpc.aio.StreamStreamCall[worker_pb2.Commands, worker_pb2.WorkerMessage]


@dataclass(eq=False)
class Member:
    name: str
    role: Role
    address: str
    state: Literal["connecting", "ready", "refused"] = "connecting"
    refusal: str = ""
    pid: int = 0
    outbox: asyncio.Queue[Command] = field(default_factory=asyncio.Queue)


class Links:
    def __init__(self, fingerprint: Fingerprint, policy: Policy, max_queued: int) -> None:
        self.members: dict[str, Member] = {}
        self.max_model_len = 0
        self.capacity_tokens = 0
        """The most that the pools have ever been able to serve. A restart does not lower it."""
        # A random start keeps a restarted router's attempts apart from its predecessor's.
        self.dispatcher = Dispatcher(
            policy, self._send, time.monotonic, secrets.randbits(62), max_queued
        )
        self._fingerprint = fingerprint
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def set_worker(self, name: str, role: Role, address: str) -> None:
        """Add a worker, or follow a known one to a new address."""
        await self._disconnect(name)
        member = self.members[name] = Member(name, role, address)
        self._tasks[name] = asyncio.create_task(self._stay_linked(member))

    async def close(self) -> None:
        for name in list(self._tasks):
            await self._disconnect(name)

    async def _disconnect(self, name: str) -> None:
        if task := self._tasks.pop(name, None):
            task.cancel()
            await asyncio.wait([task])

    def _send(self, name: str, command: Command) -> None:
        self.members[name].outbox.put_nowait(command)

    async def _stay_linked(self, member: Member) -> None:
        async with open_channel(member.address) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            while True:
                call: LinkCall = stub.Link(wait_for_ready=True)  # type: ignore[call-arg,assignment]
                try:
                    await self._follow(member, call)
                except grpc.aio.AioRpcError as error:
                    if error.code() == grpc.StatusCode.ABORTED:
                        # Taking it back would have the two routers fight over it for ever.
                        self._refuse(member, error.details() or "")
                        return
                    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                        self._refuse(member, "it is not a phasesplit worker")
                finally:
                    call.cancel()
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _follow(self, member: Member, call: LinkCall) -> None:
        messages = aiter(call)
        first = await anext(messages, None)
        if first is None:
            return
        hello = first.hello
        if mismatch := differences(self._fingerprint, hello.fingerprint):
            self._refuse(member, f"it differs from the rest: {mismatch}")
            return
        # The first worker settles what the router's config cannot: weights, dtype and length.
        self._fingerprint, self.max_model_len = dict(hello.fingerprint), hello.max_model_len
        member.state, member.refusal, member.pid = "ready", "", hello.pid
        member.outbox = asyncio.Queue()
        writer = asyncio.create_task(_write_commands(member.outbox, call))
        dispatcher = self.dispatcher
        dispatcher.worker_joined(
            WorkerLoad(
                member.name, member.role, member.address, hello.total_blocks, hello.max_sequences
            )
        )
        self.capacity_tokens = max(self.capacity_tokens, dispatcher.ledger.capacity_tokens)
        try:
            async for message in messages:
                dispatcher.worker_reported(member.name, decode_report(message.report))
        except grpc.aio.AioRpcError as error:
            _log.warning("Lost %s at %s: %s", member.name, member.address, error.details())
            raise
        finally:
            writer.cancel()
            member.state = "connecting"
            dispatcher.worker_left(member.name)

    def _refuse(self, member: Member, reason: str) -> None:
        refusal = f"Cannot use {member.name} at {member.address}: {reason}."
        if refusal != member.refusal:
            _log.warning("%s", refusal)
        member.state, member.refusal = "refused", refusal


async def _write_commands(outbox: asyncio.Queue[Command], call: LinkCall) -> None:
    try:
        await call.write(encode_commands([]))  # Claims the worker.
        while True:
            commands = [await outbox.get()]
            commands += [outbox.get_nowait() for _ in range(outbox.qsize())]
            await call.write(encode_commands(commands))
    except (grpc.RpcError, asyncio.InvalidStateError):
        pass  # The reader meets the same failure, and deals with it.
