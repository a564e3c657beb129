"""`make bench-policies`: goodput and cache hits in the simulator, and the cost of a decision."""

import argparse
import math
import random
import statistics
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.shifting import shifting_workload
from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import Load, Report
from phasesplit.core.prefixes import scope_of, tags_of
from phasesplit.core.sampling import Sampling
from phasesplit_app.loadtest.arrivals import Arrivals, Pattern
from phasesplit_app.loadtest.prompts import Prompts
from phasesplit_app.loadtest.traces import read_trace
from phasesplit_app.loadtest.workload import Workload
from router.dispatcher import Dispatcher
from router.ledger import Objective, Role, WorkerLoad
from router.policies import POLICIES, PolicyName
from router.request import Request
from tests.simulator.timed import Machine, Reply, TimedCluster, pools

_WORKERS, _PHASE_REQUESTS, _PRECISION = 8, 1000, 0.03
_OBJECTIVE = Objective(ttft_s=2, token_gap_s=0.1)
_TRACE_SCALE = 1 / 16

Setup = tuple[PolicyName, tuple[int, int, int]]


def _simulate(
    workload: Workload, times_s: list[float], setup: Setup, machine: Machine, objective: Objective
) -> list[Reply]:
    policy, sizes = setup
    prompts = Prompts(workload, 32_000)
    cluster = TimedCluster(pools(*sizes, machine), policy, objective, workload.seed)
    return cluster.run(
        (time_s, prompts.make(index, item), item.output_tokens, b"")
        for index, (time_s, item) in enumerate(zip(times_s, workload.items, strict=True))
    )


def _meets(workload: Workload, setup: Setup, objective: Objective, rate: float) -> bool:
    times_s = Pattern(workload, Arrivals.POISSON).times_s(rate)
    replies = _simulate(workload, times_s, setup, Machine(), objective)
    ttft_s = np.percentile([reply.ttft_s for reply in replies], 90)
    gap_s = np.percentile(np.concatenate([np.diff(each.token_times_s) for each in replies]), 99)
    return bool(ttft_s <= objective.ttft_s and gap_s <= objective.token_gap_s)


def _goodput(workload: Workload, setup: Setup, objective: Objective, low: float = 4) -> float:
    """By bisection between `low` and a rate that the machines cannot compute. 0 if under `low`."""
    if not _meets(workload, setup, objective, low):
        return 0
    high = 64.0
    while high > low * (1 + _PRECISION):
        rate = math.sqrt(low * high)
        low, high = (rate, high) if _meets(workload, setup, objective, rate) else (low, rate)
    return low


def _compare(objective: Objective, seed: int) -> str:
    workload, best, best_prefill = shifting_workload(_PHASE_REQUESTS, seed), 4.0, 0
    for prefill in (6, 5, 7, 4, 3, 2, 1):
        setup = (PolicyName.STATIC, (prefill, _WORKERS - prefill, 0))
        if (rate := _goodput(workload, setup, objective, best)) > best:
            best, best_prefill = rate, prefill
    half = (_WORKERS // 2, _WORKERS // 2, 0)
    setups = {
        "splitwise": (PolicyName.SPLITWISE, (best_prefill, _WORKERS - best_prefill, 0)),
        "unsplit": (PolicyName.ADAPTIVE, (0, 0, _WORKERS)),
        "adaptive": (PolicyName.ADAPTIVE, half),
    }
    rates = {name: _goodput(workload, setup, objective) for name, setup in setups.items()}
    others = ", ".join(f"{name} {rate:.1f} ({rate / best:.2f} x)" for name, rate in rates.items())
    return f"seed {seed}: fixed {best_prefill} + {_WORKERS - best_prefill} {best:.1f}, {others}"


def goodput(seeds: int, objective: Objective) -> None:
    print(f"Simulated goodput in requests/s on {_WORKERS} workers, for {objective}")
    with ProcessPoolExecutor() as processes:
        for line in processes.map(partial(_compare, objective), range(seeds)):
            print(f"  {line}", flush=True)


def _blocks_of(workload: Workload) -> Iterator[list[tuple[int, int]]]:
    """Each request's full blocks, named by the trace's own ids."""
    for item in workload.items:
        sizes = zip(item.prefix_blocks, workload.block_lengths(item), strict=True)
        yield [(block, part) for block, size in sizes for part in range(size // BLOCK_TOKENS)]


def _one_cache_hits(workload: Workload, capacity_blocks: int) -> int:
    """Least recently used, and with no room given to replies or to requests under way."""
    cache: OrderedDict[tuple[int, int], None] = OrderedDict()
    hits = 0
    for blocks in _blocks_of(workload):
        hits += next((i for i, block in enumerate(blocks) if block not in cache), len(blocks))
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity_blocks:
            cache.popitem(last=False)
    return hits * BLOCK_TOKENS


def hits(trace: Path) -> None:
    workload = read_trace(trace, None, 1).scaled(_TRACE_SCALE, _TRACE_SCALE)
    distinct = len({block for blocks in _blocks_of(workload) for block in blocks})
    worker_blocks = distinct // 10 // _WORKERS
    total = sum(item.prompt_tokens for item in workload.items)
    ideal = _one_cache_hits(workload, worker_blocks * _WORKERS) / total
    print(f"Simulated hit rate. One cache of a tenth of {distinct:,} blocks has {ideal:.1%}")
    machine = Machine(kv_tokens=worker_blocks * BLOCK_TOKENS)
    pattern = Pattern(workload, Arrivals.REPLAY)
    for speed, policy in [*((1, name) for name in PolicyName), (_WORKERS, PolicyName.ADAPTIVE)]:
        times_s = pattern.times_s(pattern.own_rate * speed)
        replies = _simulate(workload, times_s, (policy, (4, 4, 0)), machine, _OBJECTIVE)
        rate = sum(reply.request.cached_tokens for reply in replies) / total
        print(f"  {policy} at {speed} x the trace's rate: {rate:.1%} ({rate / ideal:.2f} x)")


def decisions(workers: int = 200, prompt_tokens: int = 2048) -> None:
    """Every worker is busy and has the system prompt, so none can be passed over."""
    print(f"Queueing, placing and booking {prompt_tokens:,} tokens among {workers} workers, in ms")
    scope, system_ids, pace = scope_of(b"", ""), list(range(512)), Machine().pace
    for name, policy in POLICIES.items():
        chance, times_s = random.Random(0), []
        dispatcher = Dispatcher(policy, lambda *_: None, time.monotonic, 0, objective=_OBJECTIVE)
        for index in range(workers):
            role = Role.PREFILL if index % 2 else Role.DECODE
            dispatcher.worker_joined(WorkerLoad(str(index), role, "", 87_500, 256, pace))
            waiting = chance.randrange(4000, 20_000) * (role is Role.PREFILL)
            streams = chance.randrange(10, 100) * (role is Role.DECODE)
            prompts = (int(waiting > 0), waiting, pace.prompt_s(0, waiting))
            load = Load(streams * 64, streams + 1, *prompts, streams, streams * 1024)
            tags = tags_of(scope, system_ids) + [chance.getrandbits(56) for _ in range(20_000)]
            dispatcher.worker_reported(str(index), Report([], load, pace, 0, tags))
        for _ in range(1000):
            prompt_ids = system_ids + chance.choices(range(32_000), k=prompt_tokens - 512)
            sharing = (b"", scope, tags_of(scope, prompt_ids))
            request = Request(prompt_ids, Sampling(256), lambda: None, *sharing)
            began_s = time.perf_counter()
            dispatcher.submit(request)
            times_s.append(time.perf_counter() - began_s)
            assert request.attempt
        p50_s, p99_s = statistics.median(times_s), np.percentile(times_s, 99)
        print(f"  {name}: {p50_s * 1e3:.2f} at p50, {p99_s * 1e3:.2f} at p99")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["decisions", "hits", "goodput"])
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation_trace.jsonl, for hits")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--ttft", type=float, default=_OBJECTIVE.ttft_s)
    parser.add_argument("--token-gap", type=float, default=_OBJECTIVE.token_gap_s)
    arguments = parser.parse_args()
    if arguments.only == "hits" and not arguments.trace:
        parser.error("hits needs --trace")
    if arguments.only in (None, "decisions"):
        decisions()
    if arguments.only in (None, "hits") and arguments.trace:
        hits(arguments.trace)
    if arguments.only in (None, "goodput"):
        goodput(arguments.seeds, Objective(arguments.ttft, arguments.token_gap))


if __name__ == "__main__":
    main()
