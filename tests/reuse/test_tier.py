"""The KV tier in a server: who gets hits, and what a faulty disk costs."""

import errno
import logging
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from phasesplit import Client
from phasesplit.core.errors import StartupError
from phasesplit.core.events import Job, Report, TierReport, WorkerLoad
from phasesplit.core.kv.block_hashes import hash_blocks, short_hash
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.tier_manager import TierManager
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.engine.tier import loader
from phasesplit.engine.tier.folder import OpenFolder
from phasesplit.engine.tier.store import TierStore
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.worker import start_engine
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.placement import Demand
from router.scheduling.policies import adaptive
from router.scheduling.worker_state import Role, WorkerState
from tests.reuse.tiers import segments, wait_until_saved
from tests.support.cluster import Cluster, eventually
from tests.support.models.checkpoints import random_prompt

PROMPT = random_prompt(100)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}


@pytest.fixture
def saved(tiny, tmp_path, eager_loads):
    """A folder that holds `PROMPT`."""
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=tmp_path) as cluster:
        cluster.client.generate(PROMPT, **GREEDY)
        wait_until_saved(cluster, PROMPT, 6)
    return tmp_path


def warnings_of(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def cached_tokens(tiny, cluster):
    reply = cluster.client.generate(PROMPT, **GREEDY)
    assert reply.token_ids == tiny.greedy(PROMPT, 8)
    assert not reply.route.recoveries
    return reply.usage.cached_tokens


@pytest.mark.usefixtures("eager_loads")
def test_a_history_that_has_left_the_pool_is_loaded_for_its_own_key_only(tiny, tmp_path):
    settings = {
        "kv_cache_dir": tmp_path,
        "kv_cache_tokens": 160,
        "callers": CallerAccess(("a", "b")),
    }
    with (
        Cluster(tiny, 0, 0, 1, **settings) as cluster,
        Client(cluster.address, api_key="b") as other,
    ):
        first = cluster.client.generate(PROMPT, **GREEDY | {"max_tokens": 40})
        eventually(lambda: len(cluster.dispatcher.cluster.workers["mixed-0"].tier_hashes) == 8)
        history = PROMPT + first.token_ids
        assert other.generate(history, **GREEDY).usage.cached_tokens == 0
        salted = cluster.client.generate(history, cache_salt="x", **GREEDY)
        again = cluster.client.generate(history, **GREEDY)
        metrics = cluster.http("/metrics", key="a")[2]
    assert (salted.usage.cached_tokens, again.usage.cached_tokens) == (0, 128)
    assert again.token_ids == tiny.greedy(history, 8)
    assert "phasesplit_kv_tier_loaded_tokens_total 128.0" in metrics


def test_another_model_has_no_hits(tiny, saved):
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=saved, dtype=Dtype.BFLOAT16) as cluster:
        cluster.client.generate(other := random_prompt(40, 1), **GREEDY)
        wait_until_saved(cluster, other, 2)
        assert cluster.client.generate(PROMPT, **GREEDY).usage.cached_tokens == 0


def test_a_corrupt_block_is_a_miss_from_there_on_and_is_saved_again(tiny, saved, caplog):
    (path,) = segments(saved)
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)
    for expected_tokens in (64, 96):
        with Cluster(tiny, 0, 0, 1, kv_cache_dir=saved) as cluster:
            wait_until_saved(cluster, PROMPT, 6)
            assert cached_tokens(tiny, cluster) == expected_tokens
            eventually(lambda: sum(each.stat().st_size for each in segments(saved)) > len(data))
            wait_until_saved(cluster, PROMPT, 6)
    (warning,) = warnings_of(caplog)
    assert f"{path.name}, that has a corrupt block" in warning


def test_a_disk_that_hangs_is_a_miss_and_is_then_left_alone(tiny, saved, caplog, monkeypatch):
    is_over = threading.Event()
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=saved, kv_cache_tokens=128) as cluster:
        wait_until_saved(cluster, PROMPT, 6)
        monkeypatch.undo()
        monkeypatch.setattr(loader, "LOAD_GRACE_S", 0.01)
        for method in ("read", "append"):
            monkeypatch.setattr(TierStore, method, lambda *_: is_over.wait())
        scheduler = cluster.workers["mixed-0"].engine.scheduler
        scheduler.cost_model = scheduler.cost_model._replace(prefill_token_s=1e-3)
        try:
            assert cached_tokens(tiny, cluster) == 0
            for seed in range(1, 4):  # Each needs the whole pool, while a save hangs.
                cluster.client.generate(random_prompt(110, seed), **GREEDY)
            monkeypatch.setattr(loader, "LOAD_GRACE_S", 1000)
            assert cached_tokens(tiny, cluster) == 0
        finally:
            is_over.set()
    (warning,) = warnings_of(caplog)
    assert "is slower than computing" in warning


@pytest.mark.slow
def test_a_burst_of_loads_is_not_taken_for_a_slow_disk(
    tiny, tmp_path, eager_loads, caplog, monkeypatch
):
    """The last waits for 1.2 s behind the others, and has a grace of 1 s."""
    prompts, read = [random_prompt(40, seed) for seed in range(28)], TierStore.read
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=tmp_path) as cluster:
        for prompt in prompts:
            cluster.client.generate(prompt, max_tokens=1)
            wait_until_saved(cluster, prompt, 2)
    monkeypatch.setattr(loader, "LOAD_GRACE_S", 1)
    monkeypatch.setattr(TierStore, "read", lambda *arguments: time.sleep(0.2) or read(*arguments))
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=tmp_path) as cluster:
        wait_until_saved(cluster, prompts[-1], 2)
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda p: cluster.client.generate(p, max_tokens=1), prompts))
    assert ({reply.usage.cached_tokens for reply in replies}, warnings_of(caplog)) == ({32}, [])


def test_a_full_disk_is_a_miss(tiny, tmp_path, eager_loads, caplog, monkeypatch):
    def open_full(folder, number, mode):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(OpenFolder, "open", open_full)
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=tmp_path) as cluster:
        assert cached_tokens(tiny, cluster) == 0
        eventually(lambda: warnings_of(caplog))
        assert cached_tokens(tiny, cluster) == 96
    (warning,) = warnings_of(caplog)
    assert "cannot be written: No space left on device" in warning


def test_the_folder_may_be_deleted_while_the_server_runs(tiny, saved):
    with Cluster(tiny, 0, 0, 1, kv_cache_dir=saved) as cluster:
        wait_until_saved(cluster, PROMPT, 6)
        shutil.rmtree(next(saved.iterdir()))
        eventually(lambda: not cluster.dispatcher.cluster.workers["mixed-0"].tier_hashes)
        assert cached_tokens(tiny, cluster) == 0
        wait_until_saved(cluster, PROMPT, 6)


def test_a_folder_that_cannot_be_made_stops_the_start(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--kv-cache-dir: cannot use .*file.*Not a directory"):
        start_engine(str(tiny), EngineSettings("cpu", kv_cache_dir=tmp_path / "file"))


@pytest.mark.parametrize(("prefill_token_s", "loads"), [(2e-4, True), (5e-5, False)])
def test_a_worker_loads_only_if_that_beats_computing(prefill_token_s, loads):
    scheduler = Scheduler(100, 512, 4)
    scheduler.cost_model = StepCostModel(prefill_token_s=prefill_token_s)
    scheduler.tier = TierManager(scheduler.kv, "", [16 * 100_000])  # 1e-4 s a token, at 1 GB/s.
    scheduler.tier.update(dict.fromkeys(hash_blocks(b"scope", PROMPT), True))
    job = Job(0, PROMPT, [], SamplingParams(1), cache_scope=b"scope")
    assert scheduler.admit(job).is_loading == loads


@pytest.mark.parametrize(("load_token_s", "chosen"), [(1e-5, "far"), (1.0, "near")])
def test_the_router_prefers_a_worker_whose_tier_has_the_prompt(load_token_s, chosen):
    cluster, prompt = ClusterState(True, Slo(10, 1)), random_prompt(2000)
    cluster.slo, hashes = Slo(10, 1), list(map(short_hash, hash_blocks(b"scope", prompt)))
    for name, added in (("near", []), ("far", hashes)):
        worker = cluster.workers[name] = WorkerState(name, Role.PREFILL, name, 1000, 8)
        tier = TierReport(name, load_token_s, added)
        cluster.record(worker, Report([], WorkerLoad(), StepCostModel(), tier=tier))
    cluster.workers["decode"] = WorkerState("decode", Role.DECODE, "decode", 1000, 8)
    demand = Demand(2000, 2100, 2100, short_hashes=hashes)
    assert adaptive.place(cluster, demand).prefill.name == chosen
