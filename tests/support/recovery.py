"""What the tests of recovery share: a prompt, options that depend on history, and a comparison."""

from dataclasses import replace

from tests.support.models.checkpoints import random_prompt

PROMPT = random_prompt(50)
LETTERS = dict.fromkeys(range(260, 312), 100)
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}


def assert_same(reply, undisturbed):
    incidental = {name: getattr(undisturbed, name) for name in ("route", "timing", "request_id")}
    usage = replace(reply.usage, cached_tokens=undisturbed.usage.cached_tokens)
    assert replace(reply, usage=usage, **incidental) == undisturbed


def hold_after_decodes(cluster, name, steps):
    """Close a worker's gate once it has committed this many more steps."""
    scheduler, left = cluster.workers[name].engine.scheduler, iter(range(steps - 1, -1, -1))
    commit = scheduler.commit

    def counted_commit(*arguments):
        if next(left, None) == 0:
            cluster.gates[name].close()
        commit(*arguments)

    scheduler.commit = counted_commit
