"""`make bench-goodput`: one sweep each for split, unsplit and llama.cpp, in one report."""

import argparse
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from benchmarks import llama_cpp
from benchmarks.processes import COMMAND, FIXED_SPLIT, running
from phasesplit.core.machine import usable_cores

_WORKLOAD = "--preset conversation --prompt-scale 0.25 --output-scale 0.25 --ttft 2 --token-gap 0.1"
_SLOTS, _SLOT_TOKENS, _CHUNK_TOKENS = 16, 4096, "32"


@contextmanager
def _phasesplit(model: str, *flags: str) -> Iterator[str]:
    with running("serve", model, "--device", "cpu", "--no-log-requests", *flags) as server:
        yield f"grpc://{server.grpc}"


@contextmanager
def _llama_server(model: str) -> Iterator[str]:
    program = llama_cpp.build("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        llama_cpp.write_gguf(model, weights := Path(scratch, "model.gguf"))
        flags = f"--port {port} -t {usable_cores()} -np {_SLOTS} -c {_SLOTS * _SLOT_TOKENS}".split()
        flags += ["-b", _CHUNK_TOKENS, "-fa", "on", "--alias", model, "--offline", "--log-disable"]
        with subprocess.Popen([program, "-m", weights, *flags]) as server:
            try:
                for _ in range(120):
                    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.5)
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", default="60")
    parser.add_argument("--rate", default="1")
    parser.add_argument("--folder", type=Path, default=Path("build/goodput"))
    arguments = parser.parse_args()
    model, folder = arguments.model, arguments.folder
    unsplit = ("--prefill", "0", "--decode", "0", "--mixed", "2", "--step-tokens", _CHUNK_TOKENS)
    servers = {
        "split": _phasesplit(model, *FIXED_SPLIT),
        "unsplit": _phasesplit(model, *unsplit, "--policy", "static"),
        "llama.cpp": _llama_server(model),
    }
    folder.mkdir(parents=True, exist_ok=True)
    load = [
        *_WORKLOAD.split(),
        "--sweep",
        "--requests",
        arguments.requests,
        "--rate",
        arguments.rate,
    ]
    saved = {label: folder / f"{label}.json" for label in servers}
    for label, server in servers.items():
        if not saved[label].exists():  # Delete a result to measure it again.
            with server as target:
                flags = ("--label", label, "--json", saved[label])
                subprocess.run([*COMMAND, "loadtest", target, *load, *flags], check=False)
    report = [*COMMAND, "report", *saved.values(), "--output", folder / "report.html"]
    subprocess.run(report, check=True)


if __name__ == "__main__":
    main()
