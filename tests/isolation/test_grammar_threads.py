"""A worker's grammar work: shared within a tenant, fair between tenants, and never a hang."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLParserLimits

from phasesplit import Unavailable
from phasesplit.core.events import Job
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine import grammar_masks
from phasesplit.engine.grammar_threads import GrammarThreads
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.model.vocabulary import compile_grammar, load_vocabulary
from tests.support.cluster import run

A, B = 3 + ord("a"), 3 + ord("b")


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that workers compile. Every one counts as slow."""
    texts = []
    monkeypatch.setattr(grammar_masks, "_COPY_ABOVE_S", 0)
    monkeypatch.setattr(
        grammar_masks,
        "compile_grammar",
        lambda vocabulary, text: texts.append(text) or compile_grammar(vocabulary, text),
    )
    return texts


def masks_of(tiny, grammar, tenants, replies):
    """Feed each reply to a sequence of its tenant, all in step. Return each one's masks."""

    async def feed():
        errors, vocabulary = [], load_vocabulary(Path(str(tiny)))
        masks = grammar_masks.GrammarMasks(vocabulary, lambda *end: errors.append(end), list)
        sampling = SamplingParams(999, grammar=grammar)
        seen = {Sequence(Job(0, [5], [], sampling, tenant=tenant)): [] for tenant in tenants}
        for sequence in seen:
            masks.add(sequence)
        for token_ids in zip(*replies, strict=True):
            await masks.refresh()
            await asyncio.gather(*masks._tasks.values())
            assert not errors
            for sequence, token_id in zip(seen, token_ids, strict=True):
                seen[sequence].append(sequence.token_mask)
                sequence.token_ids.append(token_id)
        return list(seen.values())

    return run(feed())


def test_a_slow_grammar_is_compiled_once_for_each_tenant(tiny, compiled):
    grammar, replies = "start: /aaa|bab/", [[A, A, A], [B, A, B]] * 3

    together = masks_of(tiny, grammar, [b"one"] * 4 + [b"two"] * 2, replies)

    assert len(compiled) == 2
    assert together == [masks_of(tiny, grammar, [b""], [reply])[0] for reply in replies]


def test_copies_that_use_up_their_lexer_go_on_with_their_own(tiny, compiled, monkeypatch):
    def compile_with_few_states(vocabulary, text):
        compiled.append(text)
        return LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(max_lexer_states=600))

    monkeypatch.setattr(grammar_masks, "compile_grammar", compile_with_few_states)
    grammar = "start: /[ab]*a[ab]{20}c/"
    replies = [[A if (n * 2654435761) >> bit & 1 else B for bit in range(30)] for n in range(1, 30)]

    together = masks_of(tiny, grammar, [b""] * len(replies), replies)

    assert len(compiled) > 1
    assert together[-1] == masks_of(tiny, grammar, [b""], replies[-1:])[0]


def test_one_tenants_stuck_calls_leave_threads_for_another_even_if_cancelled():
    threads, started, released = GrammarThreads("test", 3, 2), [], threading.Event()

    def stuck():
        started.append(None)
        released.wait()

    async def flood_then_ask():
        for _ in range(3):
            calls = [asyncio.create_task(threads.run(b"a", object(), stuck)) for _ in range(4)]
            await asyncio.sleep(0)
            while len(started) < 2:
                await asyncio.sleep(0.001)
            for call in calls:
                call.cancel()
        async with asyncio.timeout(30):
            return await threads.run(b"b", "key", lambda: "served")

    try:
        assert (run(flood_then_ask()), len(started)) == ("served", 2)
    finally:
        released.set()


def test_a_grammar_that_overflows_an_ordinary_stack_does_not_end_the_process(tiny):
    def link(number):
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{number + 1}"}}}

    definitions = {str(number): link(number) for number in range(1500)} | {"1500": {}}
    script = """
import asyncio, pathlib, sys
from phasesplit.engine.grammar_threads import GrammarThreads
from phasesplit.model.vocabulary import compile_grammar, load_vocabulary
arguments = load_vocabulary(pathlib.Path(sys.argv[1])), sys.stdin.read()
asyncio.run(GrammarThreads("test", 1, 1).run(b"", "", lambda: compile_grammar(*arguments)))
"""
    grammar = "start: %json " + json.dumps({"$defs": definitions, "$ref": "#/$defs/0"})
    subprocess.run([sys.executable, "-c", script, str(tiny)], input=grammar.encode(), check=True)


@pytest.mark.parametrize("function", ["compile_grammar", "_advance"])
@pytest.mark.parametrize("kind", [ValueError, BaseException], ids=["error", "panic"])
def test_a_grammar_task_that_raises_fails_its_request(server, monkeypatch, function, kind):
    def fail(*_):
        raise kind("the cause")

    with monkeypatch.context() as patch:
        patch.setattr(grammar_masks, function, fail)
        with pytest.raises(Unavailable, match=r"could not apply the reply's format.*the cause"):
            server.client.generate("a", choice=["yes"])
    assert server.client.generate("a", choice=["yes"]).text == "yes"


def test_a_grammar_task_that_hangs_fails_its_request(server, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(grammar_masks, "MASK_TIMEOUT_S", 0.05)
    monkeypatch.setattr(grammar_masks, "compile_grammar", lambda *_: released.wait())
    try:
        with pytest.raises(Unavailable, match=r"took over 0\.05 s"):
            server.client.generate("a", choice=["never"])
    finally:
        released.set()
