"""Times a real engine's steps, scheduling and sampling included."""

import asyncio
import platform
import time
from collections.abc import Callable
from dataclasses import fields, replace
from typing import NamedTuple

import torch

from phasesplit.core.errors import StartupError
from phasesplit.core.events import Job, Token
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.engine.engine import Engine
from phasesplit.engine.host_resources import ThreadBudget
from phasesplit.engine.settings import EngineSettings
from phasesplit.engine.startup.warm_up import fill_with_noise, random_ids
from phasesplit_app.planner.step_times import Sample
from phasesplit_app.planner.timings.profile_file import Profile

_DECODE_BATCH_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_SHORT_TOKENS, _DECODE_STEPS = 48, 4
_MIN_CONTEXT_TOKENS = 256


class _Case(NamedTuple):
    """One step to time.

    It decodes `num_decodes` sequences with `cached_tokens` of context each. If `num_decodes` is 0,
    it prefills a chunk of `new_tokens` after `cached_tokens`.
    """

    num_decodes: int
    cached_tokens: int
    new_tokens: int = _DECODE_STEPS + 2

    def blocks(self, rules: CacheRules) -> int:
        return max(1, self.num_decodes) * rules.blocks_needed(
            self.cached_tokens + self.new_tokens + 1
        )


async def measure(
    model: str,
    engine: Engine,
    settings: EngineSettings,
    context_tokens: int,
    rounds: int,
    show_progress: Callable[[str], None],
) -> Profile:
    scheduler, runner = engine.scheduler, engine.runner
    rules, total_blocks = scheduler.kv.rules, scheduler.pool.total_blocks
    room_tokens = min(runner.decoder.max_positions, rules.max_tokens(total_blocks))
    if (context_tokens := min(context_tokens, room_tokens)) < _MIN_CONTEXT_TOKENS:
        raise StartupError(
            f"A profile needs a context of {_MIN_CONTEXT_TOKENS} tokens, and has {context_tokens}. "
            "Raise --max-model-len, --kv-cache-tokens or --context-tokens."
        )
    cases = _cases(scheduler.step_tokens, context_tokens - 2 * BLOCK_TOKENS)
    cases = [
        case
        for case in cases
        if case.blocks(rules) <= total_blocks and case.num_decodes <= scheduler.max_sequences
    ]
    fill_with_noise(runner, max(case.blocks(rules) for case in cases))
    prefills: list[Sample] = []
    decodes: list[Sample] = []
    # A plan is for a fully loaded machine, so the worker must not borrow idle cores.
    engine.threads = ThreadBudget(engine.threads.guaranteed())
    running = asyncio.create_task(engine.run())
    try:
        # Interleave the cases, so that a temporary slowdown affects all of them equally.
        for done, case in enumerate(cases * rounds):
            timing = asyncio.create_task(_time(engine, case))
            await asyncio.wait([timing, running], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()  # The engine ends only by raising.
            (decodes if case.num_decodes else prefills).append(timing.result())
            show_progress(f"Timed {done + 1} of {len(cases) * rounds} steps")
    finally:
        running.cancel()
    device, specs = (
        runner.runtime.device,
        runner.decoder.config.layer_specs(runner.decoder.max_positions),
    )
    layout = KvLayout(specs, runner.cache.layout.value_bytes)  # Of all ranks together.
    attention_groups = layout.groups[: rules.num_groups]
    if device.type == "cpu":
        settings = replace(settings, threads=engine.threads.guaranteed())
    return Profile(
        model=model,
        hardware=_name_of(device, settings),
        on_gpu=device.type != "cpu",
        engine_flags=_flags_of(settings),
        context_tokens=context_tokens,
        max_model_len=runner.decoder.max_positions,
        step_tokens=scheduler.step_tokens,
        kv_tokens=total_blocks // rules.num_groups * BLOCK_TOKENS,
        kv_token_bytes=sum(len(each.layers) * each.row_bytes for each in attention_groups),
        prompt_steps=list(prefills),
        stream_steps=list(decodes),
        kv_windows=rules.windows,
        state_bytes=layout.state_bytes,
        max_sequences=scheduler.max_sequences,
        tensor_parallel=settings.tensor_parallel,
    )


def _cases(step_tokens: int, context_tokens: int) -> list[_Case]:
    """Choose chunk sizes and batch sizes to time, with both short and long contexts."""
    most_tokens = max(2, min(step_tokens, context_tokens))
    sizes = sorted({max(2, most_tokens >> halvings) for halvings in range(12)})
    middle = sizes[max(0, len(sizes) - 3)]
    longest_tokens = context_tokens - middle
    counts = [count for count in _DECODE_BATCH_SIZES if count <= step_tokens]
    long_contexts = {1: context_tokens, 8: context_tokens // 4, 32: context_tokens // 16}
    return [
        *(_Case(0, 0, tokens) for tokens in sizes),
        *(_Case(0, longest_tokens // part, middle) for part in (4, 1)),
        *(_Case(count, _SHORT_TOKENS) for count in counts),
        *(_Case(count, tokens) for count, tokens in long_contexts.items() if count in counts),
    ]


async def _time(engine: Engine, case: _Case) -> Sample:
    num_decodes, cached, new = case
    config, length = engine.runner.decoder.config, cached if num_decodes else cached + new
    prompts = [random_ids(config, length, seed) for seed in range(max(1, num_decodes))]
    times_s = [time.perf_counter()]
    for attempt_id, prompt_ids in enumerate(prompts):
        sampling = SamplingParams(new if num_decodes else 1, temperature=0)
        sequence = engine.apply(Job(attempt_id, prompt_ids, [], sampling))
        assert sequence
        if num_decodes:
            engine.scheduler.receive_kv(sequence, SampledToken(prompt_ids[0]), 0)
        else:
            sequence.num_scheduled_tokens = cached
            engine.scheduler.kv.advance(sequence, cached)
    while engine.scheduler.sequences:
        events = (await engine.next_report(1)).events
        tokens = [each for each in events if isinstance(each, Token) and each.attempt_id == 0]
        times_s += [time.perf_counter()] * len(tokens)
    if num_decodes:
        step_s = (times_s[-1] - times_s[-1 - _DECODE_STEPS]) / _DECODE_STEPS
        return Sample(num_decodes, num_decodes * (cached + new - _DECODE_STEPS / 2), step_s)
    return Sample(new, new * (cached + new / 2), times_s[-1] - times_s[0])


def _name_of(device: torch.device, settings: EngineSettings) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {settings.threads} thread{'s' * (settings.threads != 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _flags_of(settings: EngineSettings) -> list[str]:
    """Return the command-line flags for the settings that differ from the defaults."""
    flags = []
    # Omit --load-format and the GPU's index: they apply to this measurement, not to a deployment.
    settings = replace(settings, device=settings.devices[0].partition(":")[0])
    for each in fields(settings):
        if (value := getattr(settings, each.name)) != each.default and each.name != "load_format":
            flags += [f"--{each.name.replace('_', '-')}", str(value)]
    return flags
