"""The engine on one thread and on every core: against baselines, under `serve`, with images."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import matplotlib.cbook
import psutil

from benchmarks.baselines import ceilings, llama_cpp, openvino_peer
from benchmarks.sections.one_core import (
    MEASURES,
    PROMPT_TOKENS,
    STEPS,
    on_cores,
    prefill_flop,
    step_bytes,
    tokens_per_s,
)
from benchmarks.support.engines import PhasesplitEngine, TimedEngine, prompts
from benchmarks.support.processes import running
from benchmarks.support.tables import medians, summarize, table
from phasesplit import Client
from phasesplit.core.host.topology import usable_cores
from phasesplit.engine.engine import Engine
from phasesplit.engine.host_resources import ThreadBudget
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.kernels.cpu.parallel.launch import Launches, count_tasks
from phasesplit.model import source
from phasesplit.model.config import read_config

_OURS = "phasesplit"
_SHORT_PROMPT_TOKENS = 64
_ONE_WORKER = ("--device", "cpu", "--prefill", "0", "--decode", "0", "--mixed", "1")
_UNCACHED = ("--no-prefix-cache", "--no-log-requests")
_IDLE_S = 10
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

Rates = dict[tuple[str, int], list[list[float]]]
"""By (engine, thread count): each round's tokens/s in each of MEASURES."""


def compare_threads(model: str, rounds: int, with_openvino: bool) -> str:
    cores, rates, limits = usable_cores(), defaultdict(list), []
    with ExitStack() as stack:
        engines: dict[tuple[str, int], TimedEngine] = {}
        for threads in sorted({1, cores}):
            with on_cores(threads):
                for name, engine in _engines(model, threads, with_openvino, stack):
                    engine.time_phases(1, 32, 2)
                    engines[name, threads] = engine
        # Interleave the engines, so that a temporary slowdown affects all of them equally.
        for _ in range(rounds):
            with on_cores(1):
                limits.append((ceilings.read_bytes_per_s() / 1e9, ceilings.flop_per_s() / 1e9))
            for (name, threads), engine in sorted(engines.items(), reverse=True):
                with on_cores(threads):
                    rates[name, threads].append(tokens_per_s(engine, _SHORT_PROMPT_TOKENS))
    read_gb, gflop = zip(*limits, strict=True)
    config, (prefill, decode, _) = read_config(source.locate(model)), medians(rates[_OURS, 1])
    prefill_gflop = prefill * prefill_flop(config) / PROMPT_TOKENS / 1e9
    return (
        f"{_rate_table(rates, cores)}\n\nOne core reads {summarize(read_gb, 1)} GB/s, and one "
        f"stream uses {decode * step_bytes(config) / 1e9 / median(read_gb):.0%} of that. Its best "
        f"matmul reaches {summarize(gflop)} GFLOP/s, and prefill reaches "
        f"{prefill_gflop / median(gflop):.0%} of that."
    )


def _engines(
    model: str, threads: int, with_openvino: bool, stack: ExitStack
) -> Iterator[tuple[str, TimedEngine]]:
    yield _OURS, stack.enter_context(closing(PhasesplitEngine(_engine(model, threads))))
    program = llama_cpp.build("llama-batched-bench")
    for flash, attention in ((True, "flash"), (False, "plain")):
        peer = llama_cpp.LlamaCpp(program, llama_cpp.weights(model), flash, threads)
        yield f"llama.cpp, {attention} attention", peer
    for precision in ("u8", "bf16" if HAS_BF16_DOT else "f16") if with_openvino else ():
        process = openvino_peer.OpenVino(openvino_peer.weights(model), threads, precision)
        yield f"OpenVINO, {precision} KV", stack.enter_context(closing(process))


def _engine(model: str, threads: int) -> Engine:
    return load_engine(model, EngineSettings("cpu", Dtype.BFLOAT16, threads=threads))


def _rate_table(rates: Rates, cores: int) -> str:
    def ratios(title: str, ours: list[float], theirs: list[float]) -> list[object]:
        return [title, "", *(f"{own / other:.2f}" for own, other in zip(ours, theirs, strict=True))]

    rows: list[list[object]] = [["Tokens/s", "Threads", *MEASURES]]
    rows += [[*key, *map(summarize, zip(*own, strict=True))] for key, own in rates.items()]
    ours = {threads: medians(rates[_OURS, threads]) for threads in (1, cores)}
    rows.append(ratios(f"{_OURS}, {cores} threads / 1", ours[cores], ours[1]))
    for threads, own in ours.items():
        peers = [key for key in rates if key[0] != _OURS and key[1] == threads]
        if peers:
            best = list(map(max, zip(*(medians(rates[key]) for key in peers), strict=True)))
            rows.append(ratios(f"{_OURS} / best peer, with {threads}", own, best))
    return table(rows)


def serial_fraction(model: str, rounds: int) -> str:
    """Measure the fraction of a decode step that more threads cannot shorten.

    That is Python time plus the kernel launches with a single task. Those launches are timed by
    running them a second time, which corrupts the tokens but not the timings.
    """
    engine, runs = _engine(model, 1), []
    team = engine.runner.kernels.pool
    run = team.run

    def timed_run(launches: Launches, scratch_floats: int) -> None:
        began_s = time.perf_counter()
        run(launches, scratch_floats)
        ran_s = time.perf_counter()
        unshared = launches[[count_tasks(launch) <= 1 for launch in launches]]
        again_s = time.perf_counter()
        run(unshared, scratch_floats)
        runs.append((began_s, ran_s - began_s, time.perf_counter() - again_s, time.perf_counter()))

    team.run, percents, python_ms = timed_run, [], []
    with on_cores(1), closing(PhasesplitEngine(engine)) as timer:
        for _ in range(rounds):
            timer.time_phases(1, PROMPT_TOKENS, STEPS)
            # A decode step has three runs: the embedding, the layers and the output head.
            began, native, unshared, ended = zip(*runs[-3 * (STEPS - 1) - 1 :], strict=True)
            python_s = sum(began[1:]) - sum(ended[:-1])
            percents.append(100 * (python_s + sum(unshared[1:])) / (python_s + sum(native[1:])))
            python_ms.append(1e3 * python_s / (STEPS - 1))
    return (
        f"Of one stream's decode step on one thread, {summarize(percents, 1)}% is serial. "
        f"Python takes {summarize(python_ms, 2)} ms per step."
    )


def beside_a_busy_process(model: str, rounds: int) -> str:
    cores, rates = usable_cores(), defaultdict(list)
    engine = _engine(model, cores)
    with closing(PhasesplitEngine(engine)) as timer, _busy_process():
        for _ in range(rounds):
            for threads in sorted({1, cores}):
                engine.threads = ThreadBudget(threads)
                rates[_OURS, threads].append(tokens_per_s(timer, _SHORT_PROMPT_TOKENS))
    return f"Beside a process that spins on one core:\n\n{_rate_table(rates, cores)}"


@contextmanager
def _busy_process() -> Iterator[None]:
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.terminate()


class _Served:
    """Times a server through its client, with the interface of `TimedEngine`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        # Early streams decode while later ones prefill, so none may end before it is closed.
        options = {"max_tokens": 4096, "temperature": 0, "ignore_eos": True}
        began_s, times_s = time.perf_counter(), []
        with ExitStack() as stack:
            for prompt in prompts(streams, prompt_tokens).tolist():
                stream = stack.enter_context(self._client.stream(prompt, **options))
                first = next(stream)
            times_s += [time.perf_counter()] * len(first.token_ids)
            while len(times_s) <= steps:
                token_ids = next(stream).token_ids
                times_s += [time.perf_counter()] * len(token_ids)
        while any(worker.running for worker in self._client.status().workers):
            time.sleep(0.05)
        return times_s[0] - began_s, times_s[steps] - times_s[0]


def through_serve(model: str, rounds: int) -> str:
    """One worker under Ray, whose threads share the cores with the router and this client."""
    cores, rates, clients = usable_cores(), defaultdict(list), {}
    flags = (*_ONE_WORKER, "--dtype", "bfloat16", *_UNCACHED)
    with ExitStack() as stack:
        for threads in sorted({1, cores}):
            server = stack.enter_context(running("serve", model, *flags, "--threads", str(threads)))
            clients[threads] = stack.enter_context(Client(server.grpc))
            _Served(clients[threads]).time_phases(1, 32, 2)
        for _ in range(rounds):
            for threads, client in clients.items():
                rates[_OURS, threads].append(tokens_per_s(_Served(client), _SHORT_PROMPT_TOKENS))
        worker = psutil.Process(clients[cores].status().workers[0].pid)
        idle_percent = worker.cpu_percent(_IDLE_S)
    return (
        f"Through `serve`:\n\n{_rate_table(rates, cores)}\n\nIdle, the worker with {cores} threads "
        f"uses {idle_percent:.1f}% of a core, Ray's threads in it included."
    )


def image_ttft(rounds: int) -> str:
    photo = Path(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    messages, times_s = [{"role": "user", "content": [photo, "What is this?"]}], []
    flags = (*_ONE_WORKER, "--threads", str(usable_cores()), *_UNCACHED)
    with running("serve", _VISION_MODEL, *flags) as server, Client(server.grpc) as client:
        for _ in range(1 + rounds):
            began_s = time.perf_counter()
            tokens = client.chat(messages, max_tokens=1).usage.prompt_tokens
            times_s.append(time.perf_counter() - began_s)
    return (
        f"A photograph of {tokens:,} tokens has a TTFT of {summarize(times_s[1:], 1)} s, "
        f"or {times_s[0]:.1f} s for the first request, which loads the image encoder."
    )
