"""The router benchmark's fake worker encodes its own messages, so it must follow `worker.proto`."""

import subprocess
import sys
from pathlib import Path

# It runs in its own process, because importing `benchmarks` turns speculation off in every server.
GENERATE = """
import sys
from benchmarks.router import router_before_fake_workers
from benchmarks.support.fake_worker import Steps
from phasesplit import Client

with (
    router_before_fake_workers(sys.argv[1], 2, 0, Steps(0.001), is_split=True) as router,
    Client(router.grpc) as client,
):
    reply = client.generate("Hello", max_tokens=5, timeout=60)
print(reply.usage.completion_tokens, reply.route.prefill_worker, reply.route.decode_worker)
"""


def test_fake_workers_serve_a_split_request(tiny):
    command, root = [sys.executable, "-c", GENERATE, str(tiny)], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["5", "prefill-0", "decode-0"], done.stderr
