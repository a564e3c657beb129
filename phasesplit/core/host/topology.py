"""The cores and memory that this process may use, by its affinity, its cgroups and the hardware."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

import psutil

from phasesplit.core.sharding import Shard, split_evenly

_ROOT = Path("/")


def allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The allowed physical cores, or the CPU quota if that is less."""
    quotas = [
        # cgroup v2 has both numbers in one file. No limit is "max" there, and -1 in v1.
        _words(group / "cpu.max")
        or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _cgroups("cpu")
    ]
    limits = [int(quota[0]) // int(quota[1]) for quota in quotas if quota and quota[0].isdigit()]
    return max(1, min([_count_cores(allowed_cpus()), *limits]))


def numa_node_cores() -> int:
    """The most allowed physical cores that one NUMA node has."""
    return max(map(_count_cores, _numa_nodes()))


def numa_cpus_for(shard: Shard) -> set[int]:
    """The allowed CPUs of the NUMA nodes that one rank should use.

    Ranks have equal work, so they are bound only if they divide evenly among the nodes.
    """
    nodes, (rank, degree) = _numa_nodes(), shard
    if degree % len(nodes) == 0:
        return nodes[rank * len(nodes) // degree]
    is_even = len(nodes) % degree == 0
    own = split_evenly(len(nodes), degree)[rank] if is_even else range(len(nodes))
    return set().union(*(nodes[node] for node in own))


def free_memory_bytes() -> int:
    free_bytes = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The group's file cache also counts as used, but the kernel gives it up on demand.
            names = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
            free_bytes = min(free_bytes, int(limit[0]) - sum(stat.get(name, 0) for name in names))
    return free_bytes


def _numa_nodes() -> list[set[int]]:
    nodes: dict[str, set[int]] = {}
    for cpu in sorted(allowed_cpus()):
        node = "".join(link.name for link in _cpu_folder(cpu).glob("node[0-9]*"))
        nodes.setdefault(node, set()).add(cpu)
    return list(nodes.values())


def _count_cores(cpus: frozenset[int] | set[int]) -> int:
    """SMT siblings count once, because they share one core's vector units."""
    siblings = {cpu: _words(_cpu_folder(cpu) / "topology/thread_siblings_list") for cpu in cpus}
    return len({tuple(words) or cpu for cpu, words in siblings.items()})


def _cpu_folder(cpu: int) -> Path:
    return _ROOT / f"sys/devices/system/cpu/cpu{cpu}"


def _cgroups(controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup and of each ancestor, since any of them may limit it."""
    membership = _ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 names none.
            mount, path = _ROOT / "sys/fs/cgroup" / controllers, PurePath(group.lstrip("/"))
            yield from (mount / each for each in (path, *path.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
