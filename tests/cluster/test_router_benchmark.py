"""The router benchmark's fake worker encodes its own messages, so it must follow `worker.proto`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_fake_workers_serve_split_requests_over_both_apis(tiny):
    # It has its own process, because importing `benchmarks` turns speculation off in every server.
    code = f"from benchmarks.router import measure_ttft; measure_ttft({str(tiny)!r}, samples=1)"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"\| (\w+) \| [\d.]+ ms", done.stdout)) == {"gRPC", "HTTP"}
