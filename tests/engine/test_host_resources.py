"""Workers on one machine divide its cores and its memory, and lend each other idle cores."""

import itertools

import pytest

from phasesplit.core.host import topology
from phasesplit.core.sharding import Shard
from phasesplit.core.step_cost import StepCostModel, StepWork
from phasesplit.engine import host_resources
from phasesplit.engine.host_resources import HostResources
from phasesplit.engine.scheduling.thread_scaling import ThreadScaling
from phasesplit.engine.startup.kv_sizing import host_pool_bytes
from tests.support.cluster import Cluster, eventually
from tests.support.models.checkpoints import random_prompt


@pytest.fixture
def worker(tmp_path, monkeypatch):
    def start(cpus, fixed_threads=None, node_cores=1000, ranks=1):
        monkeypatch.setattr(host_resources, "allowed_cpus", lambda: cpus)
        monkeypatch.setattr(host_resources, "usable_cores", lambda: len(cpus))
        monkeypatch.setattr(host_resources, "numa_node_cores", lambda: node_cores)
        return HostResources(fixed_threads, tmp_path, ranks)

    monkeypatch.setattr(host_resources, "_RESCAN_EVERY_S", 0)
    return start


def test_cores_are_divided_among_the_live_workers_that_share_them(worker, tmp_path):
    first, pinned_elsewhere = worker(range(12)), worker(range(12, 16))
    assert first.available() == 12
    others = [worker(range(12)), worker(range(12))]
    assert (first.available(), pinned_elsewhere.available()) == (4, 4)
    others.pop()
    assert first.available() == 6
    assert len(list(tmp_path.iterdir())) == 3


def test_busy_workers_use_every_core_and_no_more(worker):
    workers = [worker(range(7)) for _ in range(3)]
    assert sorted(each.guaranteed() for each in workers) == [2, 2, 3]
    for pattern in itertools.product([False, True], repeat=3):
        for each, is_busy in zip(workers, pattern, strict=True):
            each.set_busy(is_busy)
        busy = list(itertools.compress(workers, pattern))
        assert sum(each.available() for each in busy) == (7 if busy else 0)
        assert all(each.available() >= each.guaranteed() for each in busy)


def test_a_worker_with_fixed_threads_lends_and_never_borrows(worker):
    fixed, other = worker(range(8), fixed_threads=3), worker(range(8))
    assert (fixed.available(), other.available()) == (3, 5)
    fixed.set_busy(False)
    other.set_busy(False)
    assert (fixed.available(), other.available()) == (3, 8)


def test_a_worker_s_ranks_divide_its_cores(worker):
    sharded, fixed = worker(range(16), ranks=4), worker(range(16), fixed_threads=2, ranks=2)
    assert (sharded.available(), fixed.available()) == (3, 2)


@pytest.mark.parametrize(
    ("degree", "expected"),
    [(2, [{0, 1}, {2, 3}]), (4, [{0}, {1}, {2}, {3}]), (8, [{0}, {0}, {1}]), (3, [{0, 1, 2, 3}])],
)
def test_ranks_are_bound_to_numa_nodes_if_they_divide_evenly(monkeypatch, degree, expected):
    monkeypatch.setattr(topology, "_numa_nodes", lambda: [{0}, {1}, {2}, {3}])
    bound = [topology.numa_cpus_for(Shard(rank, degree)) for rank in range(len(expected))]
    assert bound == expected


def test_borrowing_stops_at_one_numa_node(worker):
    first = worker(range(16), node_cores=8)
    assert first.available() == 16
    others = [worker(range(16), node_cores=8) for _ in range(3)]
    for each in others:
        each.set_busy(False)
    assert (first.guaranteed(), first.available()) == (4, 8)


def test_an_engine_borrows_while_its_neighbour_idles_and_gives_back_within_a_layer(
    tiny, worker, monkeypatch
):
    neighbour, counts, prompt = worker(range(2)), [], random_prompt(40)
    monkeypatch.setattr(
        "phasesplit.engine.startup.loading.HostResources", lambda *_, **__: worker(range(2))
    )
    with Cluster(tiny, 0, 0, 1, threads=None) as cluster:
        engine = cluster.workers["mixed-0"].engine
        use_threads, cost_model = engine.runner.kernels.use_threads, engine.scheduler.cost_model

        def wake_the_neighbour(count):
            counts.append(count)
            neighbour.set_busy(True)
            use_threads(count)

        engine.runner.kernels.use_threads = wake_the_neighbour
        eventually(lambda: neighbour.available() == 2)
        neighbour.set_busy(False)
        first = cluster.client.generate(prompt, max_tokens=1, temperature=0)
        assert counts == [2, 1, 1, 1], "before the step, and after each of three layers"
        assert engine.scheduler.cost_model == cost_model, (
            "it learnt from a step whose thread count changed"
        )
        second = cluster.client.generate(prompt, max_tokens=1, temperature=0)
        assert engine.scheduler.cost_model != cost_model
        assert cluster.dispatcher.cluster.workers["mixed-0"].borrowable_cores_ratio == 1
    assert first.token_ids == second.token_ids == tiny.greedy(prompt, 1)


@pytest.mark.parametrize(("guess_s", "expected_s"), [(1.0, 0.04), (0.001, 0.01), (0.02, 0.02)])
def test_steps_on_borrowed_cores_correct_a_model_only_as_far_as_they_can_show(guess_s, expected_s):
    # Four threads take 10 ms, so one must take between 10 and 40.
    scaling, cost_model = ThreadScaling(1), StepCostModel(step_s=guess_s)
    for _ in range(300):
        cost_model = scaling.after_step(cost_model, 4, StepWork(1, 0, 0, 0, 0), 0.01)
    assert cost_model.step_s == pytest.approx(expected_s, rel=0.01)


def test_the_model_follows_a_neighbour_that_starts_and_stops():
    scaling, alone = ThreadScaling(8), StepCostModel(step_s=0.01)
    shared = scaling.for_guaranteed(alone, 4)
    assert shared.step_s == 0.02
    assert scaling.for_guaranteed(shared._replace(step_s=0.015), 8) == alone


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two NUMA nodes of four cores, each core with two SMT siblings, and the given files."""

    def build_machine(files, cpus=range(16)):
        for cpu in range(16):
            folder, core = f"sys/devices/system/cpu/cpu{cpu}", cpu % 8
            files[f"{folder}/topology/thread_siblings_list"] = f"{core},{core + 8}\n"
            files[f"{folder}/node{core // 4}"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(topology, "_ROOT", tmp_path)
        monkeypatch.setattr(topology, "allowed_cpus", lambda: frozenset(cpus))

    return build_machine


@pytest.mark.parametrize(
    ("cpus", "cores", "node_cores"), [(range(16), 8, 4), ([0, 8, 1, 9], 2, 2), ([0, 1, 4], 3, 2)]
)
def test_smt_siblings_count_as_one_core(machine, cpus, cores, node_cores):
    machine({}, cpus)
    assert (topology.usable_cores(), topology.numa_node_cores()) == (cores, node_cores)


CGROUPS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/server\n",
        "sys/fs/cgroup/pod/server/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/server/memory.max": "max\n",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 300\nfile 500\nshmem 100\n",
    },
    # A container sees its own group at the root of each mount.
    "v1": {
        "proc/self/cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:pids:/docker/1f\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "350000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/docker/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/docker/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_cache 500\ntotal_rss 300\ntotal_shmem 100\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_the_limits_of_a_cgroup_or_its_parent_hold(machine, version):
    machine(dict(CGROUPS[version]))
    assert (topology.usable_cores(), topology.free_memory_bytes()) == (3, 1000 - 300 - 100)


@pytest.mark.parametrize("together", [True, False])
def test_default_pools_never_add_up_to_more_than_the_free_memory(tmp_path, together):
    workers = [HostResources(folder=tmp_path) for _ in range(5 * together)]
    for index in range(5):
        workers += [] if together else [HostResources(folder=tmp_path)]
        workers[index].claim_pool(host_pool_bytes(1000, workers[index].pools()))
    pools = workers[0].pools()
    assert len(pools) == 5
    assert min(pools) > 0
    assert 500 <= sum(pools) < 1000
