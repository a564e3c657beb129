"""`make bench-router`: the router before fake workers, and a batch job's memory."""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import uvloop

from benchmarks.support.callers import grpc_streams, http_streams
from benchmarks.support.fake_worker import Steps, fake_workers
from benchmarks.support.processes import RunningServer, peak_bytes, running
from benchmarks.support.transfer import linked
from phasesplit import AsyncClient
from phasesplit.core.events import Job, Token
from phasesplit.core.host.machine import allow_many_files
from phasesplit.core.sampling import SamplingParams
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.batch.entries import count_entries, read_entries
from phasesplit_app.batch.results import Results
from phasesplit_app.batch.sender import Sender
from router.link.client import RemoteScheduler
from router.scheduler import Submission
from router.scheduling.crashes import CRASH_RESET_TOKENS
from router.scheduling.request import Request

STEP_S = 0.025
REPORT_TOKENS, REPLY_TOKENS = 64, 600
"""Each fake worker has this many streams, so each of its reports has this many tokens."""
_SCHEDULER_WORKERS = (8, 32, 64)
_STEPS = Steps(STEP_S, REPORT_TOKENS)
_RELAY_STEPS = Steps(STEP_S / 2, REPORT_TOKENS, waits_until_full=True)
_TTFT_SAMPLES = 300
_APIS = {"gRPC": partial(grpc_streams, connections=32), "HTTP": http_streams}


@contextmanager
def router_before_fake_workers(
    model: str, workers: int, frontends: int, steps: Steps = _STEPS, is_split: bool = False
) -> Iterator[RunningServer]:
    """The router's processes share one core. The workers and the callers share another."""
    cpus = os.sched_getaffinity(0)
    with fake_workers(model, steps, min(cpus), workers) as addresses:
        pools = ("--mixed", ",".join(addresses))
        if is_split:
            pools = ("--prefill", ",".join(addresses[::2]), "--decode", ",".join(addresses[1::2]))
        flags = ("--frontends", str(frontends), "--no-log-requests")
        try:
            os.sched_setaffinity(0, {max(cpus)})  # The router inherits this.
            with running("router", model, *pools, *flags) as router:
                os.sched_setaffinity(0, {min(cpus)})
                yield router
        finally:
            os.sched_setaffinity(0, cpus)


def _processes(router: RunningServer) -> dict[str, psutil.Process]:
    """The scheduler and the front ends by name, or else the one process."""
    parent = psutil.Process(router.pid)
    children = {child.cmdline()[-1]: child for child in parent.children()}
    return children if "scheduler" in children else {"router": parent}


class CpuMeter:
    def __init__(self, router: RunningServer) -> None:
        self._processes = _processes(router)
        self._began_s = dict.fromkeys(self._processes, 0.0)
        self._began_s = self.used_s()

    def used_s(self) -> dict[str, float]:
        """The CPU time of each process since this was made, with all its threads."""
        processes = self._processes.items()
        return {name: sum(each.cpu_times()[:2]) - self._began_s[name] for name, each in processes}


async def measure_streams(router: RunningServer, api: str, workers: int) -> None:
    """Print a row. The time includes each request's start and end."""

    async def read_all() -> int:
        return sum([count async for count in stream(REPLY_TOKENS)])

    streams, streams_on_each = workers * REPORT_TOKENS, []
    watching = asyncio.create_task(_watch_sharing(router, streams_on_each))
    async with _APIS[api](router) as stream:
        began_s, meter = time.perf_counter(), CpuMeter(router)
        writes = sum(await asyncio.gather(*(read_all() for _ in range(streams))))
        elapsed_s, used_s = time.perf_counter() - began_s, meter.used_s()
    watching.cancel()
    tokens, shown_streams = streams * REPLY_TOKENS, " + ".join(map(str, streams_on_each)) or streams
    serving_s = {name: cpu_s for name, cpu_s in sorted(used_s.items()) if name != "scheduler"}
    total_s = sum(serving_s.values())
    shares = " + ".join(f"{cpu_s / elapsed_s:.0%}" for cpu_s in serving_s.values())
    scheduler = f"{tokens / used_s['scheduler']:,.0f}" if "scheduler" in used_s else ""
    print(
        f"| {len(used_s) - 1} | {api} | {shown_streams} | {streams / STEP_S:,.0f} | "
        f"{tokens / elapsed_s:,.0f} | "
        f"{tokens / writes:.2f} | {shares} | {tokens / total_s:,.0f} | {scheduler} |",
        flush=True,
    )


async def _watch_sharing(router: RunningServer, fullest: list[int]) -> None:
    """Keep each front end's number of streams in `fullest`, from when there were the most."""
    while True:
        await asyncio.sleep(2)
        async with aiohttp.request("GET", f"http://{router.http}/metrics") as reply:
            found = re.findall(r"^phasesplit_frontend_requests\S+ (\d+)", await reply.text(), re.M)
        fullest[:] = max(fullest, list(map(int, found)), key=sum)


def measure_front_ends(model: str, workers: int, counts: Sequence[int]) -> None:
    print(
        "| Front ends | API | Streams | Offered tokens/s | Served | Tokens per write | "
        "Share of the core | Tokens per CPU-second | The scheduler's |"
    )
    for frontends in counts:
        with router_before_fake_workers(model, workers, frontends) as router:
            for api in _APIS:
                uvloop.run(measure_streams(router, api, workers))


async def measure_relay(router: RunningServer, workers: int, window_s: float = 6) -> None:
    """Stand in for front ends, since real ones would need several more cores for this load."""
    (path,) = {each.laddr for each in _processes(router)["scheduler"].net_connections("unix")} - {
        ""
    }
    links = [RemoteScheduler(f"stand-in-{index}", path, False) for index in range(2)]
    requests = [Request([1] * 40, SamplingParams(8000)) for _ in range(workers * REPORT_TOKENS)]
    async with links[0].connected(), links[1].connected():
        for index in range(workers):
            batch = requests[index * REPORT_TOKENS : (index + 1) * REPORT_TOKENS]
            await links[index % 2].submit(Submission(b"", batch))
        while not all(len(request.tokens) > CRASH_RESET_TOKENS for request in requests):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        before = sum(len(request.tokens) for request in requests)
        began_s, meter = time.perf_counter(), CpuMeter(router)
        await asyncio.sleep(window_s)
        elapsed_s, cpu_s = time.perf_counter() - began_s, meter.used_s()["scheduler"]
        tokens = sum(len(request.tokens) for request in requests) - before
        for index, request in enumerate(requests):
            links[index // REPORT_TOKENS % 2].cancel(request)
    print(
        f"| {workers} | {len(requests) / _RELAY_STEPS.step_s:,.0f} | {tokens / elapsed_s:,.0f} | "
        f"{cpu_s / elapsed_s:.0%} | {tokens / cpu_s:,.0f} |",
        flush=True,
    )


def measure_scheduler(model: str) -> None:
    print("| Workers | Offered tokens/s | Relayed | Share of the core | Tokens per CPU-second |")
    for workers in _SCHEDULER_WORKERS:
        with router_before_fake_workers(model, workers, 1, _RELAY_STEPS) as router:
            uvloop.run(measure_relay(router, workers))


async def _idle_ttft_s(router: RunningServer, api: str) -> float:
    async def ttft_s() -> float:
        await asyncio.sleep(0.01)
        began_s = time.perf_counter()
        async with aclosing(stream(1)) as chunks:
            await anext(chunks)
            elapsed_s = time.perf_counter() - began_s
            async for _ in chunks:
                pass
        return elapsed_s

    async with _APIS[api](router) as stream:
        return median([await ttft_s() for _ in range(_TTFT_SAMPLES)])


def measure_ttft(model: str) -> None:
    with fake_workers(model, _STEPS, min(os.sched_getaffinity(0)), 1) as (address,):
        link_s = _link_round_trip_s(address)
    print("| Front ends | API | Idle TTFT | Added by the router |")
    for frontends in (0, 1):
        with router_before_fake_workers(model, 2, frontends, is_split=True) as router:
            for api in _APIS:
                ttft_s = uvloop.run(_idle_ttft_s(router, api))
                added_s = ttft_s - link_s
                print(f"| {frontends} | {api} | {ttft_s * 1e3:.2f} ms | {added_s * 1e3:.2f} ms |")


async def _measure_costs(router: RunningServer, workers: int) -> None:
    async def cpu_s(streams: int, requests: int, prompt: str, tokens: int) -> dict[str, float]:
        async def ask(stream: int) -> None:
            for index in range(requests):
                await client.generate(f"{stream} {index} {prompt}", max_tokens=tokens)

        meter = CpuMeter(router)
        await asyncio.gather(*map(ask, range(streams)))
        return {name: used_s / streams / requests for name, used_s in meter.used_s().items()}

    async with AsyncClient(router.grpc) as client:
        request_s = await cpu_s(16, 50, "word " * 2040, 2)
        # With about one stream on each decode worker, every token comes in a report of its own.
        stream_s = await cpu_s(min(workers // 2, 50), 1, "word", 100)
    for name in sorted(request_s):
        report_ms = stream_s[name] / 100 * 1e3
        print(f"| {workers} | {name} | {request_s[name] * 1e3:.1f} ms | {report_ms:.2f} ms |")


def measure_costs(model: str) -> None:
    """CPU time for each request and each report. The planner's projection uses these."""
    print("| Workers | Process | A prompt of 2,048 tokens | A report with one token |")
    steps = Steps(4 * STEP_S)
    for workers, frontends in itertools.product((40, 400), (0, 1)):
        with router_before_fake_workers(model, workers, frontends, steps, True) as router:
            uvloop.run(_measure_costs(router, workers))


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


def measure_batch_memory(model: str) -> None:
    spawn = multiprocessing.get_context("spawn")
    with router_before_fake_workers(model, 2, 0, Steps(STEP_S), is_split=True) as router:
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            small, large = pool.map(_batch_peak_bytes, [router.http] * 2, (1000, 10_000))
    print(
        f"A batch's peak memory: {small / 1e6:.0f} MB for 1,000 lines of 3.7 kB, and "
        f"{large / small:.2f} times that for 10,000"
    )


SECTIONS = {
    "light": partial(measure_front_ends, workers=2, counts=(0, 1)),
    "heavy": partial(measure_front_ends, workers=16, counts=(0, 1)),
    "sharing": partial(measure_front_ends, workers=16, counts=(2,)),
    "scheduler": measure_scheduler,
    "ttft": measure_ttft,
    "costs": measure_costs,
    "batch": measure_batch_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", choices=SECTIONS, action="append")
    arguments = parser.parse_args()
    allow_many_files()
    for name in arguments.only or SECTIONS:
        SECTIONS[name](arguments.model)


if __name__ == "__main__":
    main()
