"""`make bench-policies`: simulated goodput and prefix hit rates, and routing decision time."""

import argparse
import math
import random
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.support.shifting import shifting_workload
from phasesplit.core.events import Report, WorkerLoad
from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.sampling import SamplingParams
from phasesplit_app.loadtest.goodput import first_where
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, Schedule
from phasesplit_app.loadtest.workloads.prompts import PromptGenerator
from phasesplit_app.loadtest.workloads.traces import read_trace
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.simulation.cluster import SimulatedCluster
from phasesplit_app.simulation.machines import COST_MODEL, LLAMA_70B, pools
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Request
from router.scheduling.worker_state import Role, WorkerState

_WORKERS, _PRECISION, _LOWEST_RATE = 8, 0.03, 2
_SLO = Slo(ttft_s=2, itl_s=0.1)
_MAX_STEPS = 256
_TRACE_SCALE = 1 / 16

Setup = tuple[PolicyName, tuple[int, int, int]]


def _meets(workload: Workload, setup: Setup, slo: Slo, rate: float) -> bool:
    policy, sizes = setup
    # No two prompts share a block, so the prefix cache is off: hashing would double the time.
    cluster = SimulatedCluster(pools(*sizes), policy, slo, workload.seed, prefix_cache=False)
    times_s = Schedule(workload, Arrivals.POISSON).times_s(rate)

    def arrivals() -> Iterator[tuple[float, list[int], int, bytes]]:
        for index, (time_s, item) in enumerate(zip(times_s, workload.items, strict=True)):
            if not index % 500 and late_requests() > len(times_s) / 10:
                return  # The p90 TTFT limit is already missed.
            yield time_s, [0] * item.prompt_tokens, item.output_tokens, b""

    def late_requests() -> int:
        begun = (timeline for timeline in cluster.timelines if timeline.token_times_s)
        return sum(timeline.ttft_s > slo.ttft_s for timeline in begun)

    gaps_s = np.concatenate(
        [np.diff(timeline.token_times_s) for timeline in cluster.run(arrivals())]
    )
    return late_requests() <= len(times_s) / 10 and np.percentile(gaps_s, 99) <= slo.itl_s


def _goodput(meets: Callable[[float], bool], guess: float, only_above: bool = False) -> float:
    """Return the goodput, searching from `guess`. With `only_above`, 0 unless `guess` is met."""
    step = 1 + _PRECISION
    lowest = 0 if only_above else math.ceil(math.log(_LOWEST_RATE / guess, step))
    grid = range(lowest, _MAX_STEPS)
    first_miss = first_where(lambda index: not meets(guess * step**index), grid, 0, stride=1)
    return guess * step ** (first_miss - 1) if first_miss > lowest else 0


def _compare(slo: Slo, phase_requests: int, with_splitwise: bool, seed: int) -> str:
    workload, best, best_prefill = shifting_workload(phase_requests, seed), 0.0, 0

    def search(policy: PolicyName, prefill: int, decode: int, guess: float, above: bool) -> float:
        setup = (policy, (prefill, decode, _WORKERS - prefill - decode))
        return _goodput(partial(_meets, workload, setup, slo), guess, above)

    # Each search starts near its usual result, since a run takes half a minute.
    for prefill in (5, 6, 4):
        rate = search(PolicyName.STATIC, prefill, _WORKERS - prefill, best or 24, bool(best))
        best, best_prefill = max((best, best_prefill), (rate, prefill))
    rates = {
        "unsplit": search(PolicyName.ADAPTIVE, 0, 0, 26.5, False),
        "adaptive": search(PolicyName.ADAPTIVE, _WORKERS // 2, _WORKERS // 2, 30.7, False),
    }
    if with_splitwise:
        sizes = (best_prefill, _WORKERS - best_prefill)
        rates["splitwise"] = search(PolicyName.SPLITWISE, *sizes, 20, False)
    others = ", ".join(f"{name} {rate:.1f} ({rate / best:.2f} x)" for name, rate in rates.items())
    return f"seed {seed}: fixed {best_prefill} + {_WORKERS - best_prefill} {best:.1f}, {others}"


def goodput(seeds: int, phase_requests: int, slo: Slo, with_splitwise: bool) -> None:
    print(f"Simulated goodput in requests/s on {_WORKERS} workers, for {slo}")
    with ProcessPoolExecutor() as processes:
        for line in processes.map(
            partial(_compare, slo, phase_requests, with_splitwise), range(seeds)
        ):
            print(f"  {line}", flush=True)


def _blocks_of(workload: Workload) -> Iterator[list[tuple[int, int]]]:
    """Yield each request's full KV blocks, identified by (the trace's block id, index in it)."""
    for item in workload.items:
        sizes = zip(item.prefix_blocks, workload.block_lengths(item), strict=True)
        yield [(block, part) for block, size in sizes for part in range(size // BLOCK_TOKENS)]


def _one_cache_hits(workload: Workload, capacity_blocks: int) -> int:
    """Count the hit tokens of one ideal LRU cache, which holds nothing but prompt prefixes."""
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
    print(f"Simulated hit rate. One ideal cache with 10% of {distinct:,} blocks hits {ideal:.1%}")
    machine = LLAMA_70B._replace(kv_tokens=worker_blocks * BLOCK_TOKENS)
    schedule = Schedule(workload, Arrivals.REPLAY)
    for speed, policy in [*((1, name) for name in PolicyName), (_WORKERS, PolicyName.ADAPTIVE)]:
        times_s = schedule.times_s(schedule.natural_rate * speed)
        prompts = PromptGenerator(workload, 32_000)
        timelines = SimulatedCluster(pools(4, 4, 0, machine), policy, _SLO).run(
            (times_s[index], prompts.make(index, item), item.output_tokens, b"")
            for index, item in enumerate(workload.items)
        )
        rate = sum(timeline.request.cached_tokens for timeline in timelines) / total
        print(f"  {policy} at {speed} x the trace's rate: {rate:.1%} ({rate / ideal:.2f} x)")


def decisions(workers: int = 200, prompt_tokens: int = 2048) -> None:
    """Time routing in its worst case: every worker is busy, ready, and has the system prompt."""
    print(f"Time to route a prompt of {prompt_tokens:,} tokens among {workers} workers, in ms")
    scope, system_ids, cost_model = cache_scope_of(b"", ""), list(range(512)), COST_MODEL
    for name, policy in POLICIES.items():
        rng, times_s = random.Random(0), []
        state = ClusterState(policy.allows_borrowing, _SLO)
        dispatcher = Dispatcher(state, policy, lambda *_: None, time.monotonic)
        for index in range(workers):
            role = Role.PREFILL if index % 2 else Role.DECODE
            dispatcher.worker_joined(WorkerState(str(index), role, "", 87_500, 256, cost_model))
            waiting = rng.randrange(100, 1500) * (role is Role.PREFILL)
            num_decodes = rng.randrange(10, 100) * (role is Role.DECODE)
            prompts = (int(waiting > 0), waiting, cost_model.prefill_s(0, waiting))
            load = WorkerLoad(
                num_decodes * 64,
                num_decodes + 1,
                *prompts,
                num_decodes,
                num_decodes * 1024,
                num_decodes,
            )
            short_hashes = short_block_hashes(scope, system_ids) + [
                rng.getrandbits(56) for _ in range(20_000)
            ]
            dispatcher.worker_reported(str(index), Report([], load, cost_model, 0, short_hashes))
        for _ in range(1000):
            prompt_ids = system_ids + rng.choices(range(32_000), k=prompt_tokens - 512)
            sharing = (b"", scope, short_block_hashes(scope, prompt_ids))
            request = Request(prompt_ids, SamplingParams(256), lambda: None, *sharing)
            began_s = time.perf_counter()
            dispatcher.submit(request)
            times_s.append(time.perf_counter() - began_s)
            attempt = request.attempt
            dispatcher.cancel(request)
            for worker in (attempt.prefill, attempt.decode):
                worker.cancel_reservation(attempt.id)
        p50_s, p99_s = statistics.median(times_s), np.percentile(times_s, 99)
        print(f"  {name}: {p50_s * 1e3:.2f} at p50, {p99_s * 1e3:.2f} at p99")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["decisions", "hits", "goodput"])
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation_trace.jsonl, for hits")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--phase-requests", type=int, default=3000)
    parser.add_argument("--splitwise", action="store_true", help="also find that policy's goodput")
    parser.add_argument("--ttft", type=float, default=_SLO.ttft_s)
    parser.add_argument("--token-gap", type=float, default=_SLO.itl_s)
    arguments = parser.parse_args()
    if arguments.only == "hits" and not arguments.trace:
        parser.error("hits needs --trace")
    if arguments.only in (None, "decisions"):
        decisions()
    if arguments.only in (None, "hits") and arguments.trace:
        hits(arguments.trace)
    if arguments.only in (None, "goodput"):
        goodput(
            arguments.seeds,
            arguments.phase_requests,
            Slo(arguments.ttft, arguments.token_gap),
            arguments.splitwise,
        )


if __name__ == "__main__":
    main()
