"""`make bench-balance`: the TTFT of a conversation's second turn, on two real workers."""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.support.processes import COMMAND, running

_CONVERSATIONS = 5


def _load_test(router: Sequence[str], rows: Iterable[dict[str, Any]], *flags: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch, running("router", *router) as server:
        trace, result = Path(scratch, "trace.jsonl"), Path(scratch, "result.json")
        trace.write_text("\n".join(map(json.dumps, rows)))
        test = ("loadtest", f"grpc://{server.grpc}", "--trace", trace, "--json", result, *flags)
        subprocess.run([*COMMAND, *test], capture_output=True, check=False)
        return json.loads(result.read_text())


def second_turn(router: Sequence[str]) -> None:
    """Compare the TTFT of a conversation's second turn with that of its first.

    A trace cannot contain the first reply's tokens, so the second turn prefills those again.
    """
    rows = [
        {"input_length": tokens, "output_length": 48, "hash_ids": [3 * index + i for i in range(3)]}
        for index in range(_CONVERSATIONS)
        for tokens in (1500, 1500 + 48 + 32)
    ]
    records = _load_test(router, rows, "--concurrency", "1")["runs"][0]["records"]
    ttfts_s = [record["first_token_s"] - record["planned_s"] for record in records]
    first_s, second_s = (statistics.median(ttfts_s[turn::2]) for turn in (0, 1))
    print(f"TTFT of a first turn {first_s:.2f} s, of a second {second_s:.2f} s", end=" ")
    print(f"({second_s / first_s:.3f} x)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    model = parser.parse_args().model
    worker = ("worker", model, "--device", "cpu", "--threads", "1")
    with running(*worker) as first, running(*worker) as second:
        second_turn((model, "--no-log-requests", "--prefill", first.grpc, "--decode", second.grpc))


if __name__ == "__main__":
    main()
