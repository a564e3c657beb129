"""Helpers that put streams on one of two mixed workers, and then drain it."""

import asyncio

from router.scheduling.request import RequestState
from tests.support.cluster import eventually, run


def watch_prefills(cluster):
    """Return a list that gets the length of every prefill chunk from now on."""
    lengths = []
    for worker in cluster.workers.values():
        scheduler = worker.engine.scheduler

        def commit(step, *rest, commit=scheduler.commit):
            lengths.extend(chunk.end - chunk.start for chunk in step if chunk.is_prefill)
            commit(step, *rest)

        scheduler.commit = commit
    return lengths


def start_on_the_first_worker(cluster, prompts, **options):
    """Return streams that are all decoding on mixed-0, which is held before its next step."""
    dispatcher, scheduler = cluster.dispatcher, cluster.workers["mixed-0"].engine.scheduler
    other, gate, commit = (
        dispatcher.cluster.workers["mixed-1"],
        cluster.gates["mixed-0"],
        scheduler.commit,
    )

    def commit_and_hold(step, *rest):
        if sum(not chunk.is_prefill for chunk in step) == len(prompts):
            scheduler.commit = commit
            gate.close()
        commit(step, *rest)

    other.draining, scheduler.commit = True, commit_and_hold
    gate.close()
    streams = [cluster.client.stream(prompt, **options) for prompt in prompts]
    eventually(lambda: len(dispatcher.active) + len(dispatcher.queue) == len(prompts))
    gate.open()
    eventually(lambda: scheduler.commit == commit and gate.waiting, 120)
    eventually(lambda: all(r.state is RequestState.DECODING for r in dispatcher.active.values()))
    other.draining = False
    return streams


def drain_now(cluster, name="mixed-0"):
    async def drain():
        cluster.router.registry.drain(name, 0)
        cluster.router.registry.tick()
        await asyncio.sleep(0)

    run(drain())


def replies_of(streams):
    return [(list(stream), stream.reply)[1] for stream in streams]
