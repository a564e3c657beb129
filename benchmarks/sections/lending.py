"""The default `serve`, whose two workers lend each other idle cores, against one worker."""

import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

import psutil
import torch

from benchmarks.support.processes import running
from benchmarks.support.tables import summarize, table
from phasesplit import Client

_PROMPT_TOKENS, _OUTPUT_TOKENS, _REQUESTS_PER_ROUND = 512, 48, 3
_IDLE_S = 20
_ONE_WORKER, _DEFAULT = "One worker with every core", "The default 1 + 1"
_SERVERS = {
    _ONE_WORKER: ("--prefill", "0", "--decode", "0", "--mixed", "1"),
    _DEFAULT: (),
}


def single_request_latency(model: str, rounds: int) -> str:
    """TTFT and ITL of one request at a time, under Ray."""
    ttfts_ms, itls_ms = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        clients = {}
        for name, flags in _SERVERS.items():
            # Workers on a host find each other through TMPDIR. These two servers must not.
            apart = os.environ | {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
            command = ("serve", model, "--device", "cpu", "--no-log-requests", *flags)
            server = stack.enter_context(running(*command, environment=apart))
            clients[name] = stack.enter_context(Client(server.grpc))
            _time_request(clients[name])
        # Interleave the servers, so that a temporary slowdown affects both equally.
        for _ in range(rounds * _REQUESTS_PER_ROUND):
            for name, client in clients.items():
                ttft_s, itl_s = _time_request(client)
                ttfts_ms[name].append(ttft_s * 1e3)
                itls_ms[name].append(itl_s * 1e3)
    rows = [(name, summarize(ttfts_ms[name]), summarize(itls_ms[name], 1)) for name in _SERVERS]
    ratios = [median(each[_DEFAULT]) / median(each[_ONE_WORKER]) for each in (ttfts_ms, itls_ms)]
    head = (f"One request of {_PROMPT_TOKENS} tokens", "TTFT, ms", "ITL, ms")
    return table([head, *rows, ("Ratio", *(f"{ratio:.2f}" for ratio in ratios))])


def idle_cpu(model: str) -> str:
    """Measure idle CPU use without Ray, whose background threads are never idle."""
    with ExitStack() as stack:
        workers = [stack.enter_context(running("worker", model, "--device", "cpu")) for _ in "pd"]
        pools = ("--prefill", workers[0].grpc, "--decode", workers[1].grpc)
        router = stack.enter_context(running("router", model, *pools, "--http-port", "0"))
        with Client(router.grpc) as client:
            _time_request(client)
        processes = [psutil.Process(each.pid) for each in (*workers, router)]
        before_s = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(_IDLE_S)
        used_s = sum(sum(each.cpu_times()[:2]) for each in processes) - before_s
    return f"Idle, two workers and their router together use {used_s / _IDLE_S:.1%} of a core."


def _time_request(client: Client) -> tuple[float, float]:
    """Return its TTFT and its median ITL. The prompt is new, so none of it is cached."""
    prompt, times_s = torch.randint(1000, (_PROMPT_TOKENS,)).tolist(), [time.perf_counter()]
    for _ in client.stream(prompt, max_tokens=_OUTPUT_TOKENS, ignore_eos=True):
        times_s.append(time.perf_counter())
    ttft_s, *gaps_s = (later - earlier for earlier, later in pairwise(times_s))
    return ttft_s, median(gaps_s)
