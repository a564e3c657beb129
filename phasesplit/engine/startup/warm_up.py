"""Warm-up steps, which measure a step's peak memory and seed the step cost model."""

import time
from typing import Any

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.events import Job
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.kernels.interface import KvShape
from phasesplit.model.config import ModelConfig
from phasesplit.model.decoder import Decoder

_ROUNDS = 4
_ENOUGH_S = 1.0


def run_largest_step(
    decoder: Decoder[Any, Any, Any], backend: Backend, shape: KvShape, tokens: int, sequences: int
) -> None:
    """Run a step of this many tokens and sequences, with the options that take the most memory."""
    sequences = min(tokens, sequences)
    length = min(-(-tokens // sequences), decoder.max_positions)
    blocks = sequences * blocks_for(length)
    scheduler = Scheduler(blocks, sequences * length, sequences)
    sampling = SamplingParams(1, top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=1)
    for attempt_id in range(sequences):
        scheduler.admit(Job(attempt_id, [0] * length, [], sampling))
    _run_step(ModelRunner(decoder, backend, shape, blocks), scheduler)


def measure_cost_model(
    runner: ModelRunner, config: ModelConfig, blocks: int, tokens: int
) -> StepCostModel:
    """Time one prefill and one decode, and estimate the other coefficients from those two."""
    tokens = min(tokens, blocks * BLOCK_TOKENS - 1)
    prompts_s: list[float] = []
    steps_s: list[float] = []
    # The first round may still compile something, or touch the weights for the first time.
    while len(prompts_s) < _ROUNDS and sum(prompts_s[1:]) < _ENOUGH_S:
        scheduler = Scheduler(blocks_for(tokens + 1), tokens, 1)
        scheduler.admit(Job(0, [0] * tokens, [], SamplingParams(2, temperature=0)))
        prompts_s.append(_run_step(runner, scheduler))
        steps_s.append(_run_step(runner, scheduler))
    prompt_s, step_s = min(prompts_s), min(steps_s)
    token_s = max(prompt_s - step_s, prompt_s / 2) / tokens
    # A token costs one multiplication per weight, and a step one read. Attention costs the same
    # per KV value, so its coefficients follow from the ratio of KV values to weights.
    head_values = 2 * config.layers * config.head_size / config.active_parameters
    pair_s, context_s = token_s * config.heads, step_s * config.kv_heads
    return StepCostModel(step_s, token_s, pair_s * head_values, token_s, context_s * head_values)


def _run_step(runner: ModelRunner, scheduler: Scheduler) -> float:
    began_s, step = time.monotonic(), scheduler.plan()
    output = runner.launch(inputs_of(step), lambda layer: None).result()
    scheduler.commit(step, output, took_s := time.monotonic() - began_s)
    return took_s
