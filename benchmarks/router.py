"""`make bench-router`: the router on one core with fake workers, and a batch job's memory."""

import argparse
import asyncio
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from pathlib import Path
from statistics import median

import aiohttp
import grpc
import psutil

from benchmarks.support.fake_worker import fake_workers
from benchmarks.support.processes import RunningServer, peak_bytes, running
from benchmarks.support.transfer import linked
from phasesplit import AsyncClient
from phasesplit.client.requests import build_request
from phasesplit.core.events import Job, Token
from phasesplit.core.sampling import SamplingParams
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.batch.entries import count_entries, read_entries
from phasesplit_app.batch.results import Results
from phasesplit_app.batch.sender import Sender

STREAMS, STEP_S, OUTPUT_TOKENS = 280, 0.025, 600
_MESSAGES = [{"role": "user", "content": "What is the capital of France, and why there?"}]
_TTFT_SAMPLES = 300

Stream = Callable[[int], AsyncIterator[int]]
"""Requests this many tokens and yields counts of chunks. It skips parsing, to save CPU."""


async def _measure(name: str, stream: Stream, router: RunningServer, link_s: float) -> None:
    async def ttft_s() -> float:
        await asyncio.sleep(0.01)
        began_s = time.perf_counter()
        async with aclosing(stream(1)) as chunks:
            await anext(chunks)
            elapsed_s = time.perf_counter() - began_s
            async for _ in chunks:
                pass
        return elapsed_s

    async def read_all() -> int:
        return sum([count async for count in stream(OUTPUT_TOKENS)])

    whole_s = median([await ttft_s() for _ in range(_TTFT_SAMPLES)])
    process = psutil.Process(router.pid)
    began_s, cpu_began_s = time.perf_counter(), sum(process.cpu_times()[:2])
    chunks = sum(await asyncio.gather(*(read_all() for _ in range(STREAMS))))
    elapsed_s, cpu_s = time.perf_counter() - began_s, sum(process.cpu_times()[:2]) - cpu_began_s
    tokens = STREAMS * OUTPUT_TOKENS
    print(
        f"| {name} | {tokens / elapsed_s:,.0f} | {tokens / chunks:.2f} | {cpu_s / elapsed_s:.0%} | "
        f"{whole_s * 1e3:.2f} ms | {(whole_s - link_s) * 1e3:.2f} ms |"
    )


async def measure_front_ends(router: RunningServer, link_s: float) -> None:
    async def over_grpc(tokens: int) -> AsyncIterator[int]:
        call = generate(build_request(_MESSAGES, {"max_tokens": tokens}).SerializeToString())
        await call.read()
        while message := await call.read():
            yield message[0] >> 3 == 2  # Field 2 of the message is a chunk.

    async def over_http(tokens: int) -> AsyncIterator[int]:
        body = {"messages": _MESSAGES, "max_tokens": tokens, "stream": True}
        async with session.post(f"http://{router.http}/v1/chat/completions", json=body) as reply:
            async for data in reply.content.iter_any():
                yield data.count(b'"delta"')

    print("| Front end | Tokens/s | Tokens/chunk | Core used | Idle TTFT | Added by the router |")
    async with grpc.aio.insecure_channel(router.grpc) as channel:
        generate = channel.unary_stream("/phasesplit.v1.Inference/Generate")
        await _measure("gRPC", over_grpc, router, link_s)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await _measure("HTTP", over_http, router, link_s)


async def measure_costs(router: RunningServer, workers: int) -> None:
    """Measure router CPU time per request and per report. The planner's warning uses these."""
    process = psutil.Process(router.pid)

    async def cpu_s(streams: int, requests: int, prompt: str, tokens: int) -> float:
        async def ask(stream: int) -> None:
            for index in range(requests):
                await client.generate(f"{stream} {index} {prompt}", max_tokens=tokens)

        began_s = sum(process.cpu_times()[:2])
        await asyncio.gather(*map(ask, range(streams)))
        return (sum(process.cpu_times()[:2]) - began_s) / streams / requests

    async with AsyncClient(router.grpc) as client:
        request_s = await cpu_s(16, 100, "word " * 2040, 2)
        # With about one stream on each decode worker, every token comes in a report of its own.
        token_s = await cpu_s(min(workers // 2, 50), 1, "word", 200) / 200
    print(
        f"Among {workers} workers, a prompt of 2,048 tokens takes {request_s * 1e3:.1f} ms of CPU, "
        f"and a report with one token {token_s * 1e3:.2f} ms"
    )


def _link_round_trip_s(address: str) -> float:
    samples_s = []
    with linked(address) as link:
        for attempt_id in range(_TTFT_SAMPLES):
            time.sleep(0.01)
            began_s = time.perf_counter()
            link.send(Job(attempt_id, [1] * 40, [], SamplingParams(1)))
            link.wait_for(Token, attempt_id)
            samples_s.append(time.perf_counter() - began_s)
    return median(samples_s)


def _batch_peak_bytes(address: str, lines: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source, body = Path(folder, "in"), {"prompt": "a few words " * 300, "max_tokens": 2}
        with source.open("w") as file:
            for index in range(lines):
                record = {"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}
                print(json.dumps(record), file=file)
        count_entries(source, [""])
        with Results(Path(folder, "out")) as results:
            asyncio.run(
                Sender(address, CallerAccess(), 256).send(read_entries(source, ""), results)
            )
    assert (results.done, results.failed) == (lines, 0)
    return peak_bytes(os.getpid())


def measure_batch_memory(router: RunningServer) -> None:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        small, large = pool.map(_batch_peak_bytes, [router.http] * 2, (1000, 10_000))
    print(
        f"A batch's peak memory: {small / 1e6:.0f} MB for 1,000 lines of 3.7 kB, and "
        f"{large / small:.2f} times that for 10,000"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    model, cpus = parser.parse_args().model, os.sched_getaffinity(0)
    with fake_workers(model, STEP_S, min(cpus)) as (prefill, decode):
        os.sched_setaffinity(0, {max(cpus)})  # The router inherits this.
        pools = ("--prefill", prefill, "--decode", decode, "--no-log-requests")
        link_s = _link_round_trip_s(prefill)
        with running("router", model, *pools) as router:
            os.sched_setaffinity(0, {min(cpus)})
            asyncio.run(measure_front_ends(router, link_s))
            measure_batch_memory(router)
    for workers in (40, 400):
        with fake_workers(model, 4 * STEP_S, min(cpus), workers) as addresses:
            os.sched_setaffinity(0, {max(cpus)})
            pools = ("--prefill", ",".join(addresses[::2]), "--decode", ",".join(addresses[1::2]))
            with running("router", model, *pools, "--no-log-requests") as router:
                os.sched_setaffinity(0, {min(cpus)})
                asyncio.run(measure_costs(router, workers))


if __name__ == "__main__":
    main()
