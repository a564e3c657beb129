"""Warm-up steps, which measure a step's peak memory and seed the step cost model."""

import random
import time
from typing import Any

import torch

from phasesplit.core.events import Job
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.inputs import slots_of
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.parallel.followers import Followers
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.kernels.fp8 import encode_fp8
from phasesplit.model.config import ModelConfig
from phasesplit.model.decoder import Decoder

_ROUNDS = 4
_NOISE_BLOCKS = 64
_ENOUGH_S = 1.0
_FLOOR_PREFILL_TOKENS = 32  # On a GPU, these take about as long to compute as one token.


def random_ids(config: ModelConfig, tokens: int, seed: int = 0) -> list[int]:
    """A prompt for timing. Equal tokens would all go to the same few experts."""
    return random.Random(seed).choices(range(config.vocab_size), k=tokens)


def fill_with_noise(runner: ModelRunner, blocks: int) -> None:
    """Write random values into the KV cache, for timing steps whose contexts are not computed.

    Reading pages that were never written would be unrealistically fast.
    """
    runner.followers.tell("fill_with_noise", blocks)
    cache, device, dtype = runner.cache, runner.runtime.device, runner.kernels.dtype
    for stride, group in zip(cache.page_strides, cache.layout.groups, strict=False):
        value_bytes = cache.layout.value_bytes
        noise = torch.randn(_NOISE_BLOCKS * BLOCK_TOKENS, group.row_bytes // value_bytes)
        rows = (encode_fp8(noise) if value_bytes == 1 else noise.to(dtype)).view(torch.uint8)
        rows = rows.to(device)
        all_slots = torch.from_numpy(slots_of(range(blocks), [stride]))
        for slots in all_slots.to(device).split(len(rows)):
            for layer in group.layers:
                cache.copy([layer], slots, rows[: len(slots)].flatten(), store=True)


def run_largest_step(
    decoder: Decoder[Any, Any, Any],
    backend: Backend,
    layout: KvLayout,
    tokens: int,
    sequences: int,
    followers: Followers,
) -> None:
    """Run a step of this many tokens and sequences, with the options that take the most memory."""
    sequences = min(tokens, sequences)
    length = min(-(-tokens // sequences), decoder.max_positions)
    rules = layout.rules(length)
    blocks = sequences * rules.blocks_needed(length)
    scheduler = Scheduler(blocks, sequences * length, sequences, rules)
    sampling = SamplingParams(1, top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=1)
    for attempt_id in range(sequences):
        scheduler.admit(Job(attempt_id, [0] * length, [], sampling))
    # The results are discarded, so all sequences write one state slot. One each would not fit.
    chunks = [each._replace(state_slots=(NO_BLOCK, 0)) for each in inputs_of(scheduler.plan())]
    runner = ModelRunner(decoder, backend, layout, blocks, 1, followers)
    runner.launch(chunks, lambda layer: None).result()


def measure_cost_model(
    runner: ModelRunner, config: ModelConfig, blocks: int, tokens: int
) -> StepCostModel:
    """Time one prefill and one decode, and estimate the other coefficients from those two."""
    tokens = min(tokens, blocks // runner.cache.layout.rules().num_groups * BLOCK_TOKENS - 1)
    prompt_s, step_s = _time_prefill_and_decode(runner, tokens)
    token_s = max(prompt_s - step_s, prompt_s / 2) / tokens
    # A token costs one multiplication per weight, and a step one read. Attention costs the same
    # per KV value, so its coefficients follow from the ratio of KV values to weights.
    layers, weights = config.attention_configs, config.active_parameters
    pair_s = token_s * sum(2 * each.heads * each.head_size for each in layers) / weights
    context_s = step_s * sum(2 * each.kv_heads * each.head_size for each in layers) / weights
    model = StepCostModel(step_s, token_s, pair_s, token_s, context_s)
    if runner.runtime.steps_in_flight == 1:
        return model  # Launching and computing do not overlap, so their times just add up.
    floor_s, _ = _time_prefill_and_decode(runner, min(tokens, _FLOOR_PREFILL_TOKENS))
    return model._replace(launch_floor_s=floor_s)


def _time_prefill_and_decode(runner: ModelRunner, tokens: int) -> tuple[float, float]:
    prompts_s: list[float] = []
    steps_s: list[float] = []
    # The first round may still compile something, or touch the weights for the first time.
    while len(prompts_s) < _ROUNDS and sum(prompts_s[1:]) < _ENOUGH_S:
        rules = runner.cache.layout.rules(tokens)
        scheduler = Scheduler(rules.blocks_needed(tokens + 1), tokens, 1, rules)
        scheduler.admit(
            Job(0, random_ids(runner.decoder.config, tokens), [], SamplingParams(2, temperature=0))
        )
        prompts_s.append(_run_step(runner, scheduler))
        steps_s.append(_run_step(runner, scheduler))
    return min(prompts_s), min(steps_s)


def _run_step(runner: ModelRunner, scheduler: Scheduler) -> float:
    began_s, step = time.monotonic(), scheduler.plan()
    output = runner.launch(inputs_of(step), lambda layer: None).result()
    scheduler.commit(step, output, took_s := time.monotonic() - began_s)
    return took_s
