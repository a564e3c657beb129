"""`make bench-limits`: what the largest inputs cost the router, and another key's live stream."""

import argparse
import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from benchmarks.support.callers import Caller
from benchmarks.support.limit_cases import CONTEXT_TOKENS, Case, cases
from benchmarks.support.probes import LiveStream, MemoryProbe
from benchmarks.support.processes import RunningServer, running
from benchmarks.support.tables import table
from phasesplit import Client
from phasesplit.model import source
from phasesplit.rpc.credentials import API_KEY_VARIABLE

MAX_ITL_S, MAX_REFUSAL_S, MAX_GROWTH_BYTES = 0.25, 2.0, 300e6
_HEADROOM_BYTES = 4 << 30
_SENDER_KEY, _READER_KEY = "key-of-the-large-calls", "key-of-the-live-stream"
_IDLE_TIMEOUT_S = 10
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT_TOKENS,
}
_HEAD = ("Case", "Input", "Outcome", "Answer (s)", "Worst ITL (ms)")
_HEAD += ("Router growth (MB)", "With children (MB)")


def _write_tiny(model: str, folder: Path) -> None:
    """Write the config of a two-layer model with the tokenizer of `model`, and no weights."""
    original = source.locate(model)
    for path in original.iterdir():
        if path.suffix in (".json", ".jinja") and path.name != source.WEIGHTS_INDEX_FILE:
            shutil.copyfile(path, folder / path.name)
    config = source.read_json(original / "config.json") | _TINY
    (folder / "config.json").write_text(json.dumps(config))


def _cap_memory(pid: int) -> None:
    """Cap the growth, because a worker's KV pool takes a share of whatever memory is free."""
    process = psutil.Process(pid)
    for each in (process, *process.children(recursive=True)):
        soft, hard = each.rlimit(psutil.RLIMIT_DATA)
        if soft == psutil.RLIM_INFINITY:
            each.rlimit(psutil.RLIMIT_DATA, (each.memory_info().data + _HEADROOM_BYTES, hard))


@contextmanager
def _server(model: str) -> Iterator[RunningServer]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        _write_tiny(model, Path(folder))
        prefill, decode = (
            stack.enter_context(running("worker", folder, "--load-format", "dummy"))
            for _ in range(2)
        )
        pools = ("--prefill", prefill.grpc, "--decode", decode.grpc)
        environment = os.environ | {API_KEY_VARIABLE: f"{_SENDER_KEY},{_READER_KEY}"}
        router = stack.enter_context(
            running("router", folder, *pools, "--no-log-requests", environment=environment)
        )
        for server in (prefill, decode, router):
            _cap_memory(server.pid)
        yield router


def _wait_until_idle(client: Client) -> bool:
    deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
    while time.monotonic() < deadline_s:
        status = client.status()
        if not (status.queued or any(worker.running for worker in status.workers)):
            return True
        time.sleep(0.02)
    return False


def _marked(value: float, target: float, unit: float, decimals: int = 0) -> str:
    text = f"{value / unit:.{decimals}f}"
    return text if value < target else f"**{text}**"


async def _measure(router: RunningServer, selected: list[Case]) -> tuple[list[tuple], list[str]]:
    """Return the table's rows, and a line for each wrong outcome."""
    rows, problems, caller = [], [], Caller(router, _SENDER_KEY)
    with (
        Client(router.grpc, api_key=_READER_KEY) as client,
        closing(LiveStream(router.grpc, _READER_KEY)) as stream,
    ):
        stream.start()
        time.sleep(1)
        idle_itl_s, memory = stream.stop(), MemoryProbe(router.pid)
        rows.append(("none", "", "", "", f"{idle_itl_s * 1000:.0f}", 0, 0))
        for case in selected:
            print(f"{case.name}: {case.input}", file=sys.stderr)
            send = case.prepare()
            stream.start()
            with memory.peak_growth() as growth:
                answer = await send(caller)
                await asyncio.sleep(0.1)  # Cancelling a call is work too.
                itl_s = stream.stop()
            if answer.outcome != case.expected:
                problems.append(f"{case.name}, {case.input}: {answer.outcome}. {answer.detail}")
            if not _wait_until_idle(client):
                problems.append(f"{case.name}, {case.input}: the work outlived its caller.")
            target_s = MAX_REFUSAL_S if case.expected == "refused" else float("inf")
            figures = (
                _marked(answer.seconds, target_s, 1, decimals=2),
                _marked(itl_s, MAX_ITL_S, 1e-3),
                _marked(growth.own_bytes, MAX_GROWTH_BYTES, 1e6),
                _marked(growth.with_children_bytes, MAX_GROWTH_BYTES, 1e6),
            )
            rows.append((case.name, case.input, answer.outcome, *figures))
    return rows, problems


def main() -> None:
    known = list(cases())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys(c.name for c in known)))
    arguments = parser.parse_args()
    selected = [case for case in known if not arguments.only or case.name in arguments.only]
    with _server(arguments.model) as router:
        rows, problems = asyncio.run(_measure(router, selected))
    print(table([_HEAD, *rows]))
    print(
        f"\nBold misses a target: ITL under {MAX_ITL_S * 1000:.0f} ms, a refusal within "
        f"{MAX_REFUSAL_S:.0f} s, growth under {MAX_GROWTH_BYTES / 1e6:.0f} MB. "
        "Growth is counted from before the first case."
    )
    if problems:
        sys.exit("\n".join(["Wrong outcomes:", *problems]))


if __name__ == "__main__":
    main()
