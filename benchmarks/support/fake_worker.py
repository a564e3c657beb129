"""A worker that speaks the router's protocol but computes nothing, to benchmark the router."""

import asyncio
import itertools
import multiprocessing
import os
import random
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc
import uvloop

from phasesplit.core.host.machine import tune_for_many_streams
from phasesplit.core.step_cost import StepCostModel
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.rpc.protocol_version import PROTOCOL_VERSION
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from phasesplit.v1.worker_pb2 import Report, WorkerMessage

_WORD_IDS = range(1000, 1064)
_PACKED_TOKEN = struct.Struct("<3Q")


class Steps(NamedTuple):
    step_s: float
    slots: int = 10**4
    waits_until_full: bool = False
    """Step only with every slot taken, so that a saturated router has no request left to place."""


class _FakeWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, model: str, steps: Steps) -> None:
        fingerprint = read_config(source.locate(model)).fingerprint()
        sizes = {"total_blocks": 10**6, "max_sequences": steps.slots, "max_model_len": 8192}
        self._hello = worker_pb2.Hello(
            protocol_version=PROTOCOL_VERSION,
            fingerprint=fingerprint,
            warm_up_cost_model=StepCostModel(),
            step_tokens=2048,
            **sizes,
        )
        self._steps = steps

    async def Link(self, commands: object, context: Any) -> None:
        await context.write(WorkerMessage(hello=self._hello))
        positions: dict[int, Iterator[int]] = {}
        lengths: dict[int, int] = {}
        writing, sent_s = asyncio.Lock(), 0.0

        def add_tokens(report: Report, attempt_ids: list[int], may_pack: bool = True) -> None:
            """As `encode_report` does, at a fraction of its cost."""
            packed = []
            for attempt_id in attempt_ids:
                position = next(positions[attempt_id])
                token_id = _WORD_IDS[(attempt_id + position) % len(_WORD_IDS)]
                if may_pack and position < lengths[attempt_id] - 1:
                    packed.append(_PACKED_TOKEN.pack(attempt_id, position, token_id))
                    continue
                token = report.events.add(attempt_id=attempt_id).token
                token.position, token.sampled.token_id = position, token_id
                if position + 1 == lengths[attempt_id]:
                    token.finish_reason = "length"
                    del positions[attempt_id]
            report.packed_tokens = b"".join(packed)

        async def send(report: Report) -> None:
            nonlocal sent_s
            async with writing:
                if report.events or report.packed_tokens or time.monotonic() - sent_s > 0.5:
                    sent_s = time.monotonic()
                    load = report.load
                    load.sequences = load.num_decodes = load.num_running_decodes = len(positions)
                    report.cost_model.extend(self._hello.warm_up_cost_model)
                    await context.write(WorkerMessage(report=report))

        async def step() -> None:
            step_s, slots, waits_until_full = self._steps
            due_s = time.monotonic() + random.random() * step_s  # Workers are not in step.
            while True:
                due_s += step_s
                await asyncio.sleep(due_s - time.monotonic())
                report = Report()
                if len(positions) == slots or not waits_until_full:
                    add_tokens(report, list(positions))
                await send(report)

        stepping = asyncio.create_task(step())
        try:
            while message := await context.read():
                report = Report()
                for command in message.commands:
                    attempt_id, job = command.attempt_id, command.job
                    if not command.HasField("job"):
                        positions.pop(attempt_id, None)
                        continue
                    report.events.add(attempt_id=attempt_id, accepted=True)
                    if job.kv_source:
                        report.events.add(attempt_id=attempt_id).kv_received.kv_bytes = 1
                    lengths[attempt_id] = job.options.max_tokens
                    positions[attempt_id] = itertools.count(len(job.generated_ids))
                    add_tokens(report, [attempt_id], may_pack=False)
                    if job.prefill_only:
                        positions.pop(attempt_id, None)
                await send(report)
        finally:
            stepping.cancel()


def _serve(
    model: str,
    steps: Steps,
    cpu: int,
    count: int,
    ports: "multiprocessing.SimpleQueue[int]",
) -> None:
    async def serve() -> None:
        server = grpc.aio.server()
        worker_pb2_grpc.add_WorkerServicer_to_server(_FakeWorker(model, steps), server)
        for _ in range(count):
            ports.put(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        tune_for_many_streams()
        await server.wait_for_termination()

    os.sched_setaffinity(0, {cpu})
    uvloop.run(serve())


@contextmanager
def fake_workers(model: str, steps: Steps, cpu: int, count: int = 2) -> Iterator[list[str]]:
    """Yield the workers' addresses. Each sends a first token at once, then one each step."""
    spawn = multiprocessing.get_context("spawn")
    ports: multiprocessing.SimpleQueue[int] = spawn.SimpleQueue()
    process = spawn.Process(target=_serve, args=(model, steps, cpu, count, ports), daemon=True)
    process.start()
    try:
        yield [f"127.0.0.1:{ports.get()}" for _ in range(count)]
    finally:
        process.terminate()
