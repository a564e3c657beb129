"""Builds an engine from a model and an operator's settings."""

import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from phasesplit.core.errors import StartupError, first_line
from phasesplit.core.kv_layout import KvLayout
from phasesplit.core.machine import format_bytes, keep_freed_memory
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit.core.topology import free_memory_bytes
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.backends import Backend, choose_backend
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.execution.sampler import sample
from phasesplit.engine.host_resources import HostResources, ThreadBudget
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.settings import (
    EngineSettings,
    KernelChoice,
    KvCacheDtype,
    LoadFormat,
    Quantization,
)
from phasesplit.engine.startup.kernel_check import GPU_SPANS, SPANS, check_kernels
from phasesplit.engine.startup.kv_sizing import host_pool_bytes, size_pool
from phasesplit.engine.startup.sampler_check import check_sampler
from phasesplit.engine.startup.warm_up import measure_cost_model, run_largest_step
from phasesplit.kv_transfer.frames import LAYOUT
from phasesplit.model import source
from phasesplit.model.config import ModelConfig, read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.formats import open_weights
from phasesplit.model.formats.on_load import quantize_on_load
from phasesplit.model.vision import VisionEncoder
from phasesplit.model.vocabulary import load_vocabulary
from phasesplit.model.weights import DummyWeights, Weights

Result = TypeVar("Result")

_CPU_PROBE_TOKENS = 48


def load_engine(model: str, settings: EngineSettings, backend: Backend | None = None) -> Engine:
    """Load a model and warm it up. Tests pass `backend` to override the settings' choice."""
    folder = source.locate(model)
    config = read_config(folder)
    dtype = getattr(torch, settings.dtype_for(config))
    backend = backend or choose_backend(settings, dtype, config.head_size)
    try:
        return _build(model, folder, config, settings, backend)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"Too little memory on {backend.runtime.device} for "
            f"{format_bytes(settings.weights_bytes(config))} of weights, a step and a KV pool. "
            "Use a smaller model, fewer workers on it, or a lower --step-tokens."
        ) from None


def _build(
    model: str, folder: Path, config: ModelConfig, settings: EngineSettings, backend: Backend
) -> Engine:
    kernels, runtime, _ = backend
    max_model_len = settings.context_tokens(config)
    if config.overflows_float16 and kernels.activation_dtype == torch.float16:
        raise StartupError("This model's activations overflow float16. Pass --dtype bfloat16.")
    on_cpu = runtime.device.type == "cpu"
    if on_cpu:
        settings.check_host_memory(config)
    host = HostResources(settings.threads) if on_cpu else None
    threads = host or ThreadBudget(settings.threads or 1)
    thread = ThreadPoolExecutor(1, "engine")

    def on_thread(work: Callable[..., Result], *arguments: object) -> Result:
        """Warm up on the thread that will run the steps, since cuBLAS sets up each thread."""
        thread.submit(kernels.use_threads, threads.guaranteed())
        return thread.submit(work, *arguments).result()

    weights: Weights
    if settings.load_format == LoadFormat.DUMMY:
        weights = DummyWeights(runtime.device)
    else:
        weights = open_weights(model, folder)
    if settings.quantization != Quantization.NONE:
        weights = quantize_on_load(weights, settings.quantization)
    if settings.kernels != KernelChoice.REFERENCE:
        _compile_and_check(backend, config)
    kernels.use_threads(threads.available())
    decoder = Decoder(config, weights, kernels, max_model_len)
    vision = None
    if config.vision:
        is_tuned_cpu = on_cpu and settings.kernels != KernelChoice.REFERENCE
        vision = VisionEncoder(
            folder,
            config.vision,
            weights,
            runtime.device,
            kernels.activation_dtype,
            cpu_kernels_dtype=kernels.dtype if is_tuned_cpu else None,
        )
    value_bytes = 1 if settings.kv_cache_dtype == KvCacheDtype.FP8 else kernels.dtype.itemsize
    layout = KvLayout(config.layer_specs(max_model_len), value_bytes)
    step_tokens = settings.step_tokens or runtime.default_step_tokens
    # On a CPU the largest step would take seconds, and its memory fits in the pool's margin.
    largest_tokens = 1 if on_cpu else step_tokens
    on_thread(run_largest_step, decoder, backend, layout, largest_tokens, MAX_SEQUENCES)
    free_bytes = runtime.free_bytes(settings.memory_share)
    if vision:
        free_bytes = max(0, free_bytes - vision.needed_bytes)
    default_bytes = host_pool_bytes(free_memory_bytes(), host.pools()) if host else free_bytes
    budget = (min(default_bytes, free_bytes), free_bytes, runtime.device)
    pool = size_pool(layout, settings.kv_cache_tokens, max_model_len, *budget)
    if host:
        host.claim_pool(pool.size_bytes)
    # An image tile that attends both ways is computed whole, even if it exceeds the token budget.
    tile_tokens = config.vision.tile_tokens if config.vision and config.vision.bidirectional else 0
    rules = layout.rules(runtime.steps_in_flight * max(step_tokens, tile_tokens))
    scheduler = Scheduler(pool.blocks, step_tokens, pool.max_sequences, rules)
    runner = ModelRunner(
        decoder, backend, layout, pool.blocks, scheduler.kv.states.pool.total_blocks
    )
    if runtime.uses_graphs:
        runner.capture_graphs(step_tokens)
    vocabulary = load_vocabulary(folder)
    keep_freed_memory()
    fingerprint = {
        **config.fingerprint(),
        "weights": f"{weights.digest() % 2**64:016x}",
        "dtype": str(settings.dtype_for(config)),
        "quantization": str(settings.quantization),
        "kv_cache_dtype": str(settings.kv_cache_dtype),
        "max_model_len": str(max_model_len),
        "kv_layout": LAYOUT,
    }
    probe_tokens = min(_CPU_PROBE_TOKENS if on_cpu else step_tokens, max_model_len - 2)
    scheduler.cost_model = on_thread(measure_cost_model, runner, config, pool.blocks, probe_tokens)
    return Engine(scheduler, runner, fingerprint, threads, vocabulary, vision, thread)


def _compile_and_check(backend: Backend, config: ModelConfig) -> None:
    kernels, runtime, sampler = backend
    try:
        kernels.use_threads(2)  # So that the CPU's thread team is compiled and checked too.
        for spans in (SPANS,) if kernels.device.type == "cpu" else GPU_SPANS:
            check_kernels(kernels, config, spans)
        if sampler is not sample:
            check_sampler(sampler, runtime.device, kernels.dtype, config.vocab_size)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Compilers and drivers raise many kinds.
        raise StartupError(
            f"The kernels cannot run on {runtime.device}: {_root_cause(error)} "
            "--kernels reference runs without them, more slowly."
        ) from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, subprocess.CalledProcessError):
        return "the C compiler failed. Triton needs one, and Python's headers."
    # Triton's own errors begin with a source listing, and keep the cause apart.
    return first_line(RuntimeError(getattr(error, "error_message", None) or error))
