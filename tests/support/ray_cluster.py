"""A real Ray head and two pool nodes on loopback, and a steady load for tests of whole servers."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from phasesplit_app.cluster.embedded import offline_environment
from tests.support.cluster import eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import command_line

ROOT = Path(__file__).parents[2]
GREEDY = {"temperature": 0, "ignore_eos": True}


class RayCluster:
    def __init__(self, environment, gcs, dashboard, raylets):
        self.environment, self.gcs = environment, gcs
        self._dashboard, self._raylets = dashboard, raylets

    def job(self, command, *arguments):
        ray = Path(sys.executable).with_name("ray")
        line = [ray, "job", command, "--address", self._dashboard, *map(str, arguments)]
        return subprocess.check_output(line, cwd=ROOT, env=self.environment, text=True)

    def address_of(self, job):
        """Wait for a job's ready line."""

        def ready_line():
            log = self.job("logs", job)
            assert not re.search("^(error:|Traceback)", log, re.M), log
            time.sleep(2)
            return re.search(r"^ready grpc=(\S+)", log, re.M)

        return eventually(ready_line, timeout_s=200)[1]

    def node_of(self, process):
        ancestors = {parent.pid for parent in process.parents()}
        return next(name for name, pid in self._raylets.items() if pid in ancestors)

    def router(self):
        on_head = psutil.Process(self._raylets["head"]).children()
        return next(each for each in on_head if "RouterActor" in command_line(each))


@contextlib.contextmanager
def running_ray_cluster(takes_jobs):
    """Jobs need the dashboard, which takes most of the time to start."""
    # The job's `python` must be this one.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | offline_environment() | {"PATH": path, "RAY_AUTH_MODE": "token"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-m", "tests.support.ray_nodes", *["jobs"] * takes_jobs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    family = []
    try:
        with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
            try:
                yield RayCluster(environment, **json.loads(process.stdout.readline()))
            finally:
                family = psutil.Process(process.pid).children(recursive=True)
    finally:
        for survivor in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                survivor.kill()


@contextlib.contextmanager
def steady_load(client, tiny, pause_s=0.1):
    """Yields the workers that have served. Leaving it raises if any request failed or differed."""
    prompts = [random_prompt(length) for length in (20, 90, 300)]
    expected = [tiny.greedy(prompt, 100) for prompt in prompts]
    stop, used = threading.Event(), set()

    def keep_asking(index):
        for _ in range(5000):
            reply = client.generate(prompts[index], max_tokens=100, **GREEDY)
            assert reply.token_ids == expected[index]
            used.update([reply.route.prefill_worker, reply.route.decode_worker])
            if stop.wait(pause_s):
                return
        pytest.fail("the load ran out before the test was over")

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking, index) for index in range(3)]
        try:
            yield used
        finally:
            stop.set()
    for caller in callers:
        caller.result()
