"""A worker that is killed while it writes the KV tier, a hundred times over."""

import asyncio
import itertools
import json
import logging
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from phasesplit.core.events import Ended, Job, Token
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.engine.tier import loader
from phasesplit.engine.tier.records import HEADER_BYTES
from phasesplit_app.worker import start_engine

KILLS, CAP_GB = 100, 0.02
SHAPE = {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 8}
RECORD_BYTES = HEADER_BYTES + 3 * 16 * 2 * 8 * 128 * 4


async def serve_until_killed(engine, cases, chance, results):
    """Write a line to `results` for each reply. A wrong one ends the process."""
    running = asyncio.create_task(engine.run())
    await asyncio.sleep(0.05)
    for attempt_id in itertools.count():
        prompt, expected = chance.choice(cases)
        sampling, events, loaded = SamplingParams(len(expected), temperature=0), [], 0
        engine.apply(Job(attempt_id, prompt, [], sampling, cache_scope=b"scope"))
        while not any(isinstance(each, Ended) for each in events):
            assert not running.done()
            report = await engine.next_report(1)
            events, loaded = [*events, *report.events], loaded + report.counts.kv_tier_loaded_tokens
        assert [each.sampled.token_id for each in events if isinstance(each, Token)] == expected
        os.write(results, f"{loaded}\n".encode())


def sizes_of(folder):
    """Newest first, so that a file which was deleted to make room for another is not counted."""
    sizes = []
    for path in sorted(folder.glob("*/*.kv"), reverse=True):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            break
    return sizes


def kill_workers(model, folder):
    """Run in a process of its own, which can fork. Starting Python for each worker is too slow."""
    logging.disable()
    loader.LOAD_GRACE_S = 60
    cases, loaded_tokens, half_written = json.loads((folder / "cases").read_text()), 0, 0
    settings = EngineSettings(
        "cpu",
        Dtype.FLOAT32,
        kv_cache_tokens=128,
        threads=1,
        kv_cache_dir=folder,
        kv_cache_dir_gb=CAP_GB,
    )
    start_engine(model, settings)  # So that each child has the kernels loaded.
    for kill in range(KILLS):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            engine = start_engine(model, settings)
            engine.scheduler.tier._load_s = lambda size_bytes: 0
            asyncio.run(serve_until_killed(engine, cases, random.Random(kill), writing))
        os.close(writing)
        with os.fdopen(reading) as results:
            lines = [results.readline() for _ in range(3)]
            while not (sizes := sizes_of(folder)) or not sizes[0] % RECORD_BYTES:
                assert sum(sizes) <= CAP_GB * 1e9
                assert os.waitpid(pid, os.WNOHANG) == (0, 0), "a reply was wrong"
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "a reply was wrong"
            loaded_tokens += sum(map(int, lines + results.readlines()))
        sizes = sizes_of(folder)
        assert sum(sizes) <= CAP_GB * 1e9
        half_written += bool(sizes[0] % RECORD_BYTES)
    print(loaded_tokens, half_written)


@pytest.mark.timeout(900)
def test_no_token_is_wrong_and_the_cap_holds(tmp_path):
    from tests.support.models.checkpoints import random_prompt, write_checkpoint

    model = write_checkpoint(tmp_path / "model", initializer_range=0.1, **SHAPE)
    prompts = [random_prompt(100, seed) for seed in range(16)]  # Twice what the cap holds.
    (tmp_path / "cases").write_text(json.dumps([(each, model.greedy(each, 6)) for each in prompts]))
    command = [sys.executable, "-m", __name__, str(model), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    loaded_tokens, half_written = map(int, result.stdout.split())
    assert loaded_tokens > 5000
    assert half_written >= 10


if __name__ == "__main__":
    kill_workers(sys.argv[1], Path(sys.argv[2]))
