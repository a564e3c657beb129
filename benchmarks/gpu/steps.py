"""The time of a step through the whole engine: scheduling, the model and sampling."""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.gpu.model import OPEN_BRACKET_ID
from benchmarks.support.engines import TransformersEngine
from phasesplit.core.events import Ended, Job, Token
from phasesplit.core.host.machine import tune_for_many_streams
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.engine.engine import Engine
from phasesplit.engine.settings import Dtype, EngineSettings, LoadFormat
from phasesplit.engine.startup.loading import load_engine
from phasesplit.engine.startup.warm_up import fill_with_noise
from phasesplit.rpc.worker_messages import encode_report
from phasesplit_app.worker import GIL_TURN_S
from router.inputs.grammars import grammar_of
from router.inputs.options import RequestOptions

_ROUNDS, _WARM_STEPS, _STEPS, _MAX_TOKENS = 3, 4, 24, 96
_GREEDY = SamplingParams(_MAX_TOKENS, temperature=0)
_LLAMA_DEFAULTS = SamplingParams(_MAX_TOKENS, temperature=0.6, top_p=0.9)
QWEN_DEFAULTS = SamplingParams(_MAX_TOKENS, 0, 0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
_RECORD = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_SCHEMA = {"type": "array", "minItems": 500, "items": {"type": "object", **_RECORD}}
# Grammars compile one after another, and the first streams must still be running after the last.
_JSON = replace(
    _LLAMA_DEFAULTS,
    max_tokens=2048,
    grammar=grammar_of(RequestOptions(json_schema=json.dumps(_SCHEMA))),
)


class Case(NamedTuple):
    """A step of decoding sequences with these contexts, or else one prefill of `prompt_tokens`."""

    label: str
    contexts: tuple[int, ...] = ()
    prompt_tokens: int = 0
    sampling: SamplingParams = _GREEDY
    target: float | None = None
    """The fraction of the roofline to reach. Cases with one are also timed in transformers."""

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The (cached, new) tokens of each sequence."""
        return [(tokens, 1) for tokens in self.contexts] or [(0, self.prompt_tokens)]


CASES = (
    Case("Decode, 1 x 128", (128,), target=0.8),
    Case("Decode, 1 x 128, top-p", (128,), sampling=_LLAMA_DEFAULTS),
    Case("Decode, 16 x 1,024", (1024,) * 16),
    Case("Decode, 64 x 1,024", (1024,) * 64, target=0.7),
    Case("Decode, 64 x 1,024, top-p", (1024,) * 64, sampling=_LLAMA_DEFAULTS),
    Case("Decode, 64 x 1,024, top-p, JSON schema", (1024,) * 64, sampling=_JSON),
    Case("Decode, 63 x 256 and 1 x 32,768", (256,) * 63 + (32_768,)),
    Case("Decode, 256 x 1,024", (1024,) * 256),
    Case("Decode, 256 x 1,024, top-k, top-p, penalty", (1024,) * 256, sampling=QWEN_DEFAULTS),
    Case("Prefill of 32", prompt_tokens=32),
    Case("Prefill of 512", prompt_tokens=512),
    Case("Prefill of 2,048", prompt_tokens=2048, target=0.7),
    Case("Prefill of 16,384", prompt_tokens=16_384),
)


def time_phasesplit(model: str, device: str) -> dict[str, float]:
    """Seconds by label, for the cases that fit the KV pool."""
    settings = EngineSettings(device, Dtype.BFLOAT16, load_format=LoadFormat.DUMMY)
    engine = load_engine(model, settings)
    # Decode cases skip their prefill, so the cache is given random values to read.
    fill_with_noise(engine.runner, engine.scheduler.pool.total_blocks)
    return time_cases(engine, CASES, _ROUNDS)


def time_cases(engine: Engine, cases: Sequence[Case], rounds: int) -> dict[str, float]:
    """Median seconds by label. The cases take turns, so that drift affects all of them alike."""
    tune_for_many_streams()
    sys.setswitchinterval(GIL_TURN_S)

    def fits(case: Case) -> bool:
        blocks = sum(
            blocks_for(cached + new + case.sampling.max_tokens) for cached, new in case.spans
        )
        return blocks <= engine.scheduler.pool.total_blocks

    async def time_all() -> dict[str, float]:
        async with asyncio.TaskGroup() as group:
            running = group.create_task(engine.run())
            times_s: dict[str, list[float]] = {}
            for case in list(filter(fits, cases)) * rounds:
                times_s.setdefault(case.label, []).append(await _time(engine, case))
            running.cancel()
        return {label: median(each) for label, each in times_s.items()}

    return asyncio.run(time_all())


async def _time(engine: Engine, case: Case) -> float:
    """A prefill's time to its first token, or the mean time between a sequence's tokens."""
    vocabulary = engine.runner.decoder.config.vocab_size
    prompts = [torch.randint(vocabulary, (cached or new,)).tolist() for cached, new in case.spans]
    began_s = time.perf_counter()
    for attempt_id, prompt in enumerate(prompts):
        sampling = replace(case.sampling, seed=attempt_id)
        if not case.contexts:
            sampling = replace(sampling, max_tokens=1)
        sequence = engine.apply(Job(attempt_id, prompt, [], sampling))
        assert sequence
        if case.contexts:
            engine.scheduler.receive_kv(sequence, SampledToken(OPEN_BRACKET_ID), 0)
    if case.contexts:
        await _generate(engine, len(prompts), _WARM_STEPS)
        began_s = time.perf_counter()
    tokens_each = await _generate(engine, len(prompts), _STEPS if case.contexts else 1)
    took_s = time.perf_counter() - began_s
    engine.cancel_all()
    while engine.scheduler.sequences or engine.scheduler.events:
        await engine.next_report(1)
    return took_s / tokens_each


async def _generate(engine: Engine, sequences: int, tokens_each: int) -> float:
    """Wait until every sequence has this many more tokens. Return how many they got on average."""
    counts = Counter(dict.fromkeys(range(sequences), 0))
    while min(counts.values()) < tokens_each:
        report = await engine.next_report(1)
        encode_report(report).SerializeToString()  # A worker does this on the same event loop.
        counts.update(each.attempt_id for each in report.events if isinstance(each, Token))
        for each in report.events:
            assert not isinstance(each, Ended) or counts[each.attempt_id] == tokens_each == 1, each
    return counts.total() / sequences


def time_transformers(model: str, device: str) -> dict[str, float]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        config = AutoConfig.from_pretrained(model)
        peer = TransformersEngine(
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        )

    def step_s(case: Case) -> float:
        if case.contexts:
            return peer.time_phases(len(case.contexts), case.contexts[0], _STEPS)[1] / _STEPS
        return peer.time_phases(1, case.prompt_tokens, 1)[0]

    # Take the best round, since the first includes warm-up.
    return {c.label: min(step_s(c) for _ in range(_ROUNDS)) for c in CASES if c.target}
