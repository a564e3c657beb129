"""A worker that speaks the router's protocol but computes nothing, to benchmark the router."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from phasesplit.core.step_cost import StepCostModel
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from phasesplit.v1.worker_pb2 import Report, WorkerMessage

_WORD_IDS = range(1000, 1064)


class _FakeWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, model: str, step_s: float) -> None:
        fingerprint = read_config(source.locate(model)).fingerprint()
        sizes = {"total_blocks": 10**6, "max_sequences": 10**4, "max_model_len": 8192}
        self._hello = worker_pb2.Hello(
            fingerprint=fingerprint, warm_up_cost_model=StepCostModel(), **sizes
        )
        self._step_s = step_s

    async def Link(self, commands: object, context: Any) -> None:
        await context.write(WorkerMessage(hello=self._hello))
        positions: dict[int, Iterator[int]] = {}
        lengths: dict[int, int] = {}
        writing, sent_s = asyncio.Lock(), 0.0

        def add_token(report: Report, attempt_id: int) -> None:
            token = report.events.add(attempt_id=attempt_id).token
            token.position = next(positions[attempt_id])
            token.sampled.token_id = _WORD_IDS[token.position % len(_WORD_IDS)]
            if token.position + 1 == lengths[attempt_id]:
                token.finish_reason = "length"
                del positions[attempt_id]

        async def send(report: Report) -> None:
            nonlocal sent_s
            async with writing:
                if report.events or time.monotonic() - sent_s > 0.5:
                    sent_s = time.monotonic()
                    await context.write(WorkerMessage(report=report))

        async def step() -> None:
            due_s = time.monotonic()
            while True:
                due_s += self._step_s
                await asyncio.sleep(due_s - time.monotonic())
                report = Report()
                for attempt_id in list(positions):
                    add_token(report, attempt_id)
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
                        report.events.add(attempt_id=attempt_id, kv_received_bytes=1)
                    lengths[attempt_id] = job.options.max_tokens
                    positions[attempt_id] = iter(range(lengths[attempt_id]))
                    add_token(report, attempt_id)
                    if job.prefill_only:
                        positions.pop(attempt_id, None)
                await send(report)
        finally:
            stepping.cancel()


def _serve(
    model: str, step_s: float, cpu: int, count: int, ports: "multiprocessing.SimpleQueue[int]"
) -> None:
    async def serve() -> None:
        server = grpc.aio.server()
        worker_pb2_grpc.add_WorkerServicer_to_server(_FakeWorker(model, step_s), server)
        for _ in range(count):
            ports.put(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        await server.wait_for_termination()

    os.sched_setaffinity(0, {cpu})
    asyncio.run(serve())


@contextmanager
def fake_workers(model: str, step_s: float, cpu: int, count: int = 2) -> Iterator[list[str]]:
    """Yield the workers' addresses. Each sends a first token at once, then one every `step_s`."""
    spawn = multiprocessing.get_context("spawn")
    ports: multiprocessing.SimpleQueue[int] = spawn.SimpleQueue()
    process = spawn.Process(target=_serve, args=(model, step_s, cpu, count, ports), daemon=True)
    process.start()
    try:
        yield [f"127.0.0.1:{ports.get()}" for _ in range(count)]
    finally:
        process.terminate()
