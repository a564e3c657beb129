"""Starts phasesplit or a baseline server on loopback, each with an OpenAI-compatible API."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from benchmarks.baselines import llama_cpp, vllm_cpu
from benchmarks.support.processes import COMMAND
from phasesplit.core.host.topology import allowed_cpus
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT
from phasesplit.model import source
from phasesplit_app.loadtest.slo import SloSpec

_READY_WITHIN_S = 900
_SLOTS, _SLOT_TOKENS = 16, 4096


@dataclass(frozen=True)
class Server:
    name: str
    start: Callable[[str], AbstractContextManager[list[str]]]
    """Takes the flags, and yields a base URL for each replica."""
    choices: Sequence[Sequence[str]]
    """The flags to tune: a configuration takes one entry from each list."""

    @property
    def first_flags(self) -> str:
        return " ".join(options[0] for options in self.choices)


def worker_threads() -> int:
    """The cores that each of the default two workers has for its own."""
    return max(1, len(allowed_cpus()) // 2)


def ours(model: str, slo: SloSpec, log: Path) -> list[Server]:
    start = partial(_phasesplit, model, log)
    adaptive = f"--ttft {slo.ttft_s:g} --token-gap {slo.token_gap_s:g}"
    return [
        Server("phasesplit", start, [[adaptive]]),
        Server("phasesplit, unsplit", start, [[f"--prefill 0 --decode 0 --mixed 2 {adaptive}"]]),
        # Its steps have no time limit, so a short prompt would wait for two full ones.
        Server("phasesplit, fixed split", start, [["--policy static --step-tokens 96"]]),
    ]


def peers(model: str, log: Path) -> list[Server]:
    """Return the baselines. Chunk size is tuned: small chunks lower ITL, large ones TTFT."""
    llama = partial(_llama_servers, model, log)
    # Without a unified cache, a step joins only slots whose numbers are consecutive.
    unified = ["-fa on -kvu", "-fa on -no-kvu"]
    # Without a bfloat16 dot-product instruction, torch is several times faster in float32.
    dtype = ["--dtype bfloat16" if HAS_BF16_DOT else "--dtype float32"]
    vllm_chunks = [f"--max-num-batched-tokens {tokens}" for tokens in (32, 16, 64)]
    return [
        Server("vLLM", partial(_vllm, model, log), [dtype, vllm_chunks]),
        Server("llama.cpp, 1 server", partial(llama, 1), [unified, _batches(24, 16, 32, 64)]),
        Server("llama.cpp, 2 servers", partial(llama, 2), [unified, _batches(16, 8, 32)]),
    ]


def _batches(*sizes_tokens: int) -> list[str]:
    return [f"-b {tokens}" for tokens in sizes_tokens]


@contextmanager
def _phasesplit(model: str, log: Path, flags: str) -> Iterator[list[str]]:
    command = [*COMMAND, "serve", model, "--device", "cpu", "--no-log-requests", *flags.split()]
    with _listening([*command, "--port", "0", "--http-port"], "ready", log) as url:
        yield [url]


@contextmanager
def _vllm(model: str, log: Path, flags: str) -> Iterator[list[str]]:
    source.fetch_weights(model, folder := source.locate(model))
    command = [vllm_cpu.install(), "serve", folder, *flags.split()]
    command += ["--max-num-seqs", str(_SLOTS), "--disable-uvicorn-access-log"]
    command += ["--host", "127.0.0.1", "--port"]
    with _listening(command, "health", log, vllm_cpu.environment()) as url:
        yield [url]


@contextmanager
def _llama_servers(model: str, log: Path, replicas: int, flags: str) -> Iterator[list[str]]:
    command = [llama_cpp.build("llama-server"), "-m", llama_cpp.weights(model), *flags.split()]
    slots = _SLOTS // replicas  # llama.cpp's batch size cannot be below this.
    # No prompt repeats, so llama.cpp's prompt cache would only cost it time.
    command += f"-np {slots} -c {slots * _SLOT_TOKENS} --cache-ram 0 --offline".split()
    command += ["-t", str(len(allowed_cpus()) // replicas), "--verbosity", "2"]
    command += ["--host", "127.0.0.1", "--port"]
    with ExitStack() as stack:
        yield [stack.enter_context(_listening(command, "health", log)) for _ in range(replicas)]


@contextmanager
def _listening(
    command: Sequence[str | Path],
    ready_route: str,
    log: Path,
    environment: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Run a command with a free port as its last argument, and wait until it answers there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, get = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({})).open
    with log.open("a") as output:
        process = subprocess.Popen(
            [*command, str(port)], stdout=output, stderr=output, env=environment, process_group=0
        )
    try:
        deadline_s = time.monotonic() + _READY_WITHIN_S
        while process.poll() is None and time.monotonic() < deadline_s:
            with suppress(OSError), get(f"{url}/{ready_route}", timeout=10):
                break
            time.sleep(0.1)
        else:
            sys.exit(f"{command[0]} did not start. See {log}.")
        yield f"{url}/v1"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):  # A child left behind would slow the next server.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
