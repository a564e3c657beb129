"""Builds an engine from a model and an operator's settings."""

from typing import Any

import torch

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.errors import StartupError
from phasesplit.core.events import Job
from phasesplit.core.machine import format_bytes, free_memory_bytes, keep_freed_memory
from phasesplit.core.sampling import Sampling
from phasesplit.engine.core_share import CoreShare
from phasesplit.engine.engine import Engine
from phasesplit.engine.executor import Executor
from phasesplit.engine.scheduler import Scheduler
from phasesplit.engine.settings import EngineSettings, KernelChoice, LoadFormat
from phasesplit.kernels.interface import Kernels, KvShape
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.weights import DummyWeights, FileWeights, Weights
from phasesplit.rpc.kv_frames import LAYOUT

MAX_SEQUENCES = 256
CPU_STEP_TOKENS = 512
# The host's memory is shared with everything else on the machine.
_CPU_POOL_SHARE = 0.5


def load_engine(model: str, settings: EngineSettings) -> Engine:
    folder = source.locate(model)
    config = read_config(folder)
    max_model_len = settings.context_tokens(config)
    settings.check_host_memory(config)
    dtype = settings.dtype_for(config)
    share = CoreShare()

    def count_threads() -> int:
        return settings.threads or share.threads()

    kernels = _choose_kernels(settings, getattr(torch, dtype))
    kernels.use_threads(count_threads())
    weights: Weights
    if settings.load_format == LoadFormat.DUMMY:
        weights = DummyWeights(kernels.device)
    else:
        weights = FileWeights(source.fetch_weights(model, folder))
    decoder = Decoder(config, weights, kernels, max_model_len)
    shape = KvShape(config.layers, config.kv_heads, config.head_size, kernels.dtype)
    blocks = _pool_blocks(settings, shape, max_model_len)
    executor = Executor(decoder, kernels.new_cache(shape, blocks))
    _warm_up(executor)
    keep_freed_memory()
    fingerprint = {
        **config.fingerprint(),
        "weights": weights.digest(),
        "dtype": str(dtype),
        "max_model_len": str(max_model_len),
        "kv_layout": LAYOUT,
    }
    scheduler = Scheduler(blocks, settings.step_tokens or CPU_STEP_TOKENS, MAX_SEQUENCES)
    return Engine(scheduler, executor, fingerprint, max_model_len, count_threads)


def _choose_kernels(settings: EngineSettings, dtype: torch.dtype) -> Kernels[Any, Any, Any]:
    if settings.kernels == KernelChoice.REFERENCE:
        return ReferenceKernels(torch.device("cpu"), dtype)
    from phasesplit.kernels.cpu.backend import CpuKernels  # Only this path needs numba.

    return CpuKernels(dtype)


def _pool_blocks(settings: EngineSettings, shape: KvShape, max_model_len: int) -> int:
    free_bytes = int(free_memory_bytes() * settings.memory_share)
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
    else:
        affordable = int(free_bytes * _CPU_POOL_SHARE) // shape.block_bytes
        blocks = max(1, min(affordable, MAX_SEQUENCES * blocks_for(max_model_len)))
    if blocks * shape.block_bytes > free_bytes:
        raise StartupError(
            f"Too little memory: a KV pool of {blocks * BLOCK_TOKENS:,} tokens takes "
            f"{format_bytes(blocks * shape.block_bytes)}, and {format_bytes(free_bytes)} is free "
            f"for this worker. Set --kv-cache-tokens below "
            f"{free_bytes // shape.block_bytes * BLOCK_TOKENS:,}."
        )
    return blocks


def _warm_up(executor: Executor) -> None:
    """Compile every kernel now, so that no request waits for it."""
    for threads in (1, 2):
        executor.kernels.use_threads(threads)
        scheduler = Scheduler(total_blocks=1, step_tokens=1, max_sequences=1)
        scheduler.admit(Job(0, [0], [], Sampling(max_tokens=1, top_p=0.5)))
        executor.collect(executor.launch(scheduler.plan(), lambda layer: None))
