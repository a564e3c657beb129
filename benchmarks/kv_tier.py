"""`make bench-kv-tier`: what `--kv-cache-dir` saves and what it costs, through `serve`."""

import argparse
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.support.processes import COMMAND, running
from benchmarks.support.tables import summarize, table
from phasesplit import Client
from phasesplit_app.loadtest.result import read_result

_PROMPT_TOKENS = 1500
_POOL_TOKENS = 1280
_CONVERSATIONS = (
    "--turns 16 --conversations 20 --prompt-tokens 256 --message-tokens 24 --output-tokens 8 "
    "--think-time 1 --requests 40 --temperature 1 --ttft 2 --token-gap 0.25 --sweep"
)


@contextmanager
def _server(model: str, folder: Path | None, *flags: str) -> Iterator[tuple[str, Client]]:
    tier = ("--kv-cache-dir", str(folder)) if folder else ()
    with running("serve", model, "--no-log-requests", *tier, *flags) as server:
        with Client(server.grpc) as client:
            yield server.grpc, client


def _prompt(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(256, 20_000), k=tokens)


def _ttft_s(client: Client, prompt: list[int]) -> float:
    began_s = time.perf_counter()
    with client.stream(prompt, max_tokens=4, ignore_eos=True) as stream:
        times_s = [time.perf_counter() for _ in stream]
    return times_s[0] - began_s


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str, folder: Path, rounds: int) -> str:
    prompts = [_prompt(_PROMPT_TOKENS, seed) for seed in range(rounds)]
    with _server(model, folder) as (_, client):
        times_s = {"Computed": [_ttft_s(client, prompt) for prompt in prompts]}
    with _server(model, folder) as (_, client):
        half = rounds // 2
        times_s["After a restart"] = [_ttft_s(client, prompt) for prompt in prompts[:half]]
        _drop_from_page_cache(folder)
        times_s["With an empty page cache"] = [_ttft_s(client, each) for each in prompts[half:]]
    computed_s = median(times_s["Computed"])
    rows = [
        [name, summarize(own, 3), f"{computed_s / median(own):.1f}"]
        for name, own in times_s.items()
    ]
    return table([[f"A prompt of {_PROMPT_TOKENS:,} tokens", "TTFT, s", "Times sooner"], *rows])


def writes(model: str, folder: Path, rounds: int) -> str:
    """Every prompt is new, so every block is written and none is loaded."""

    def batch_s(client: Client, round_: int) -> float:
        def generate(index: int) -> None:
            client.generate(_prompt(64, 16 * round_ + index), max_tokens=48, ignore_eos=True)

        began_s = time.perf_counter()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(generate, range(16)))
        return time.perf_counter() - began_s

    ratios = []
    with _server(model, None) as (_, off), _server(model, folder) as (_, on):
        for round_ in range(2 * rounds):
            times_s = {
                each: batch_s(each, round_) for each in (off, on)[:: -1 if round_ % 2 else 1]
            }
            ratios.append(times_s[on] / times_s[off])
    written_mb = sum(path.stat().st_size for path in folder.glob("*/*.kv")) / 1e6
    return f"Writing {written_mb:.0f} MB, 16 streams take {summarize(ratios, 2)} times as long."


def goodput(model: str, folder: Path, rounds: int) -> str:
    rows: list[list[object]] = [["Tier", "Histories / pools", "Goodput, requests/s"]]
    for name, tier, first_rate in (("Off", None, 1), ("On", folder, 3)):
        with _server(model, tier, "--kv-cache-tokens", str(_POOL_TOKENS)) as (address, _):
            flags = [*_CONVERSATIONS.split(), "--rate", str(first_rate), "--json", folder / "out"]
            subprocess.run([*COMMAND, "loadtest", f"grpc://{address}", *flags], check=False)
        result = read_result(folder / "out")
        ratio = (result.workload.live_history_tokens or 0) / (2 * _POOL_TOKENS)
        rows.append([name, f"{ratio:.1f}", result.goodput])
    return table(rows)


def main() -> None:
    sections = {section.__name__: section for section in (restart, writes, goodput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--folder", type=Path, help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            print(sections[name](arguments.model, Path(folder), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
