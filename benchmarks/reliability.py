"""`make bench-reliability`: `serve` under faults, under overload, and over many requests."""

import argparse
import asyncio
import itertools
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from statistics import median, quantiles
from typing import Any

import psutil

from benchmarks.support.processes import RunningServer, running
from phasesplit import AsyncClient, Overloaded, PhasesplitError

_STREAMS, _REQUESTS = 32, 2000
_FAULT_EVERY_S = (15, 25)
_DISTINCT_REQUESTS = 200
_OVERLOAD, _OVERLOAD_S, _MAX_QUEUED = 10, 20, 64
_FORMATS: list[dict[str, Any]] = [
    {},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": [" and the", ".\n"]},
    {"json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 3}},
]


async def _in_streams(count: int, ask: Callable[[int], Awaitable[object]]) -> float:
    """Run `count` requests, _STREAMS at a time, and return the seconds that they took."""

    async def stream() -> None:
        for index in indexes:
            await ask(index)

    indexes, began_s = iter(range(count)), time.monotonic()
    await asyncio.gather(*(stream() for _ in range(_STREAMS)))
    return time.monotonic() - began_s


def _router_of(server: RunningServer) -> psutil.Process | None:
    port = int(server.grpc.rpartition(":")[2])
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
            return psutil.Process(each.pid)
    return None


async def _processes(server: RunningServer, client: AsyncClient) -> dict[str, psutil.Process]:
    """Wait until the router answers, then return its process and those of the ready workers."""
    while True:
        try:
            workers = (await client.status()).workers
            found = {w.name: psutil.Process(w.pid) for w in workers if w.state == "ready"}
            if router := _router_of(server):
                return found | {"router": router}
        except (PhasesplitError, psutil.NoSuchProcess):
            pass
        await asyncio.sleep(1)


async def chaos(server: RunningServer, client: AsyncClient) -> None:
    """Kill and freeze processes under load. Every reply must equal its fault-free reference."""

    async def outcome(index: int) -> object:
        rng = random.Random(index)
        prompt = [rng.randrange(200, 9000) for _ in range(rng.randint(1, 60))]
        options = {"seed": index, "max_tokens": rng.randint(1, 40), **rng.choice(_FORMATS)}
        reply = await client.generate(prompt, logprobs=1, **options)
        seen["recovered"] += reply.route.recoveries > 0
        counts = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        return reply.text, reply.token_ids, reply.logprobs, reply.finish_reason, counts

    async def record_reference(index: int) -> None:
        references[index] = await outcome(index)

    async def compare(index: int) -> None:
        original = index % _DISTINCT_REQUESTS
        try:
            seen["equal" if await outcome(original) == references[original] else "different"] += 1
        except PhasesplitError as error:
            seen["lost"] += 1
            print(f"Request {index} was lost: {error}", file=sys.stderr)

    async def inject_faults() -> None:
        rng = random.Random(0)
        while True:
            await asyncio.sleep(rng.uniform(*_FAULT_EVERY_S))
            name, process = rng.choice(sorted((await _processes(server, client)).items()))
            fault = rng.choice([signal.SIGKILL, signal.SIGSTOP])
            process.send_signal(fault)
            faults[f"{fault.name} to {name.partition('-')[0]}"] += 1
            print(f"{fault.name} to {name}, after {seen['equal']} replies", file=sys.stderr)
            if name != "router":
                began_s = time.monotonic()
                while any(
                    each.pid == process.pid and each.state == "ready"
                    for each in (await client.status()).workers
                ):
                    await asyncio.sleep(0.05)
                noticed_s.append(time.monotonic() - began_s)

    references: dict[int, object] = {}
    noticed_s: list[float] = []
    seen: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    await _in_streams(_DISTINCT_REQUESTS, record_reference)
    assert not seen["recovered"], "A fault occurred while the references were recorded."
    injecting = asyncio.create_task(inject_faults())
    elapsed_s = await _in_streams(_REQUESTS, compare)
    assert injecting.cancel(), injecting.exception()
    async with asyncio.timeout(120):
        while len(await _processes(server, client)) < 5:
            await asyncio.sleep(1)
    await asyncio.sleep(2)
    held_blocks = sum(worker.used_blocks for worker in (await client.status()).workers)
    print(f"Chaos: {_REQUESTS} requests in {elapsed_s:.0f} s: {dict(seen)}")
    print(f"  {faults.total()} faults: {dict(faults)}\n  Blocks held afterwards: {held_blocks}")
    print(f"  The router noticed each lost worker within {max(noticed_s):.1f} s")
    if seen["equal"] != _REQUESTS or held_blocks:
        sys.exit("The chaos run failed.")


async def overload(server: RunningServer, client: AsyncClient) -> None:
    async def ask(index: int = 0) -> tuple[bool, float]:
        began_s = time.monotonic()
        try:
            await client.generate([500 + index] * 32, max_tokens=16, ignore_eos=True)
        except Overloaded:
            return False, time.monotonic() - began_s
        return True, time.monotonic() - began_s

    async def ask_at(index: int) -> tuple[bool, float]:
        await asyncio.sleep(index / rate)
        return await ask(index)

    idle_s = median([(await ask())[1] for _ in range(5)])
    capacity = 4 * _STREAMS / await _in_streams(4 * _STREAMS, ask)
    rate, began_s = _OVERLOAD * capacity, time.monotonic()
    outcomes = await asyncio.gather(*map(ask_at, range(round(rate * _OVERLOAD_S))))
    elapsed_s = time.monotonic() - began_s
    is_served, after_s = await ask()
    refusals_s = [took_s for served, took_s in outcomes if not served]
    served = len(outcomes) - len(refusals_s)
    print(
        f"Overload: {len(outcomes)} requests at {_OVERLOAD} x the capacity of {capacity:.1f}/s\n"
        f"  {len(refusals_s)} refused, in {median(refusals_s) * 1e3:.1f} ms at p50 and "
        f"{quantiles(refusals_s, n=100)[98] * 1e3:.1f} ms at p99\n"
        f"  {served} served, at {served / elapsed_s / capacity:.2f} of capacity; the last ended "
        f"{elapsed_s - _OVERLOAD_S:.1f} s after the load\n"
        f"  The next request took {after_s / idle_s:.2f} times as long as on the idle server"
    )
    if not is_served:
        sys.exit("The server did not recover.")


async def memory(server: RunningServer, client: AsyncClient) -> None:
    async def ask(_: int) -> None:
        await client.generate([500 + next(numbers) % 9000], max_tokens=2, ignore_eos=True)

    numbers, processes = itertools.count(), await _processes(server, client)
    sizes_mb: dict[str, list[float]] = {name: [] for name in processes}
    for _ in range(10):
        await _in_streams(_REQUESTS, ask)
        for name, process in processes.items():
            sizes_mb[name].append(process.memory_info().rss / 1e6)
    print(f"Resident MB after each {_REQUESTS} requests:")
    for name, sizes in sizes_mb.items():
        print(f"  {name}: {' '.join(f'{size:.1f}' for size in sizes)}")


def main() -> None:
    parts = {
        "chaos": (chaos, "--prefill 2 --decode 2 --kv-cache-tokens 8192"),
        "overload": (overload, f"--max-queued {_MAX_QUEUED} --kv-cache-tokens 2048"),
        "memory": (memory, "--kv-cache-tokens 8192"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()

    async def run(
        part: Callable[[RunningServer, AsyncClient], Awaitable[None]], server: RunningServer
    ) -> None:
        async with AsyncClient(server.grpc) as client:
            await part(server, client)

    for name, (part, flags) in parts.items():
        if arguments.only in (None, name):
            serve = ("serve", arguments.model, "--device", "cpu", "--no-log-requests")
            with running(*serve, *flags.split()) as server:
                asyncio.run(run(part, server))


if __name__ == "__main__":
    main()
