"""The part of start-up that every rank of a worker does: open its device, and load its shard."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from phasesplit.core.errors import StartupError, first_line
from phasesplit.core.host.machine import format_bytes
from phasesplit.core.host.topology import numa_cpus_for
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import Shard, split_kv_heads, split_query_heads
from phasesplit.engine.execution.backends import Backend, choose_backend
from phasesplit.engine.execution.sampler import sample
from phasesplit.engine.settings import (
    EngineSettings,
    KernelChoice,
    KvCacheDtype,
    LoadFormat,
    Quantization,
)
from phasesplit.engine.startup.kernel_check import GPU_SPANS, SPANS, check_kernels
from phasesplit.engine.startup.quantized_check import QuantizedSamples, check_quantized_products
from phasesplit.engine.startup.sampler_check import check_sampler
from phasesplit.kernels.interface import Collectives
from phasesplit.model.config import ModelConfig, read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.formats import open_weights
from phasesplit.model.formats.dummy import open_dummy
from phasesplit.model.formats.on_load import quantize_on_load
from phasesplit.model.layer_config import AttentionConfig, LayerConfig
from phasesplit.model.weights import Weights

MakeBackend = Callable[[], Backend]
"""Tests use it to override the settings' choice. It is pickled for followers."""


@runtime_checkable
class _HasOwnCollectives(Protocol):
    def new_collectives(self, shard: Shard, shared_memory: int) -> Collectives[Any]: ...


class Rank:
    """One rank's device, collectives and shard of the model.

    They are set up in steps, so that rank 0 hears of another rank's failure before it waits for it.
    """

    def __init__(
        self, folder: Path, settings: EngineSettings, rank: int, make_backend: MakeBackend | None
    ) -> None:
        self.folder, self.settings = folder, settings
        self.shard = Shard(rank, settings.tensor_parallel)
        self.config = config = read_config(folder)
        self.max_model_len = settings.context_tokens(config)
        settings.check_model(config)
        dtype = getattr(torch, settings.dtype_for(config))
        self.backend = (
            make_backend()
            if make_backend
            else choose_backend(settings, dtype, config.head_size, rank)
        )
        kernels = self.backend.kernels
        if config.overflows_float16 and kernels.activation_dtype == torch.float16:
            raise StartupError("This model's activations overflow float16. Pass --dtype bfloat16.")
        self.on_cpu = self.backend.runtime.device.type == "cpu"
        self.collectives: Collectives[Any] | None = None

    def layout_of(self, rank: int) -> KvLayout:
        specs = self.config.layer_specs(self.max_model_len)
        is_fp8 = self.settings.kv_cache_dtype == KvCacheDtype.FP8
        value_bytes = 1 if is_fp8 else self.backend.kernels.dtype.itemsize
        return KvLayout(specs, value_bytes, self.shard._replace(rank=rank))

    def connect(self, shared_memory: int) -> None:
        """Set up the collectives. All ranks must call this at the same time."""
        kernels, device = self.backend.kernels, self.backend.runtime.device
        if self.on_cpu:
            # Before the weights are loaded, so that their memory is on this rank's own node.
            os.sched_setaffinity(0, numa_cpus_for(self.shard))
        if isinstance(kernels, _HasOwnCollectives):
            self.collectives = kernels.new_collectives(self.shard, shared_memory)
        else:
            from phasesplit.engine.parallel.collectives import TorchCollectives

            use_nccl = device.type == "cuda" and not self.settings.ranks_share_a_device
            store_path = f"/proc/self/fd/{shared_memory}"
            self.collectives = TorchCollectives(self.shard, device, use_nccl, store_path)

    def load(self, threads: int) -> None:
        kernels = self.backend.kernels
        self.weights = self._open_weights()
        is_tuned, samples = self.settings.kernels != KernelChoice.REFERENCE, QuantizedSamples()
        if is_tuned:
            fp8_kv = self.settings.kv_cache_dtype == KvCacheDtype.FP8
            _compile_and_check(self.backend, _with_own_heads(self.config, self.shard), fp8_kv)
        kernels.use_threads(threads)
        # A GPU compiles a kind of quantized product as it packs the first such matrix.
        with _explaining_compiler_errors(kernels.device) if is_tuned else contextlib.nullcontext():
            shard = (self.max_model_len, self.collectives)
            self.decoder = Decoder(self.config, self.weights, kernels, *shard, samples.add)
            if is_tuned:
                check_quantized_products(kernels, samples)

    def _open_weights(self) -> Weights:
        weights: Weights
        if self.settings.load_format == LoadFormat.DUMMY:
            device = self.backend.runtime.device
            weights = open_dummy(self.config.checkpoint_quantization, device, self.shard)
        else:
            weights = open_weights(str(self.folder), self.folder, self.shard)
        method = self.settings.quantization
        return weights if method == Quantization.NONE else quantize_on_load(weights, method)

    def free_bytes(self) -> int:
        """What is left for this rank's KV pool."""
        is_shared = self.on_cpu or self.settings.ranks_share_a_device
        sharers = self.shard.degree if is_shared else 1
        return self.backend.runtime.free_bytes(self.settings.memory_share / sharers)

    @contextlib.contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            weights_bytes = self.settings.weights_bytes(self.config) // self.shard.degree
            raise StartupError(
                f"Too little memory on {self.backend.runtime.device} for "
                f"{format_bytes(weights_bytes)} of weights, a step and a KV pool. Use a smaller "
                "model, fewer workers on it, a higher --tensor-parallel or a lower --step-tokens."
            ) from None


def _with_own_heads(config: ModelConfig, shard: Shard) -> ModelConfig:
    """GPU kernels are compiled for a number of heads, so a rank checks them with its own."""

    def of_layer(layer: LayerConfig) -> LayerConfig:
        if not isinstance(whole := layer.attention, AttentionConfig):
            return layer
        heads = split_query_heads(whole.heads, whole.kv_heads, shard.degree)[shard.rank]
        kv_heads = split_kv_heads(whole.kv_heads, shard.degree)[shard.rank]
        return replace(layer, attention=replace(whole, heads=len(heads), kv_heads=len(kv_heads)))

    return replace(config, layer_configs=tuple(map(of_layer, config.layer_configs)))


def _compile_and_check(backend: Backend, config: ModelConfig, fp8_kv: bool) -> None:
    kernels, runtime, sampler = backend
    with _explaining_compiler_errors(runtime.device):
        kernels.use_threads(2)  # So that the CPU's thread team is compiled and checked too.
        for spans in (SPANS,) if kernels.device.type == "cpu" else GPU_SPANS:
            check_kernels(kernels, config, spans, fp8_kv)
        if sampler is not sample:
            check_sampler(sampler, runtime.device, kernels.dtype, config.vocab_size)


@contextlib.contextmanager
def _explaining_compiler_errors(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Compilers and drivers raise many kinds.
        raise StartupError(
            f"The kernels cannot run on {device}: {_root_cause(error)} "
            "--kernels reference runs without them, more slowly."
        ) from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, subprocess.CalledProcessError):
        return "the C compiler failed. Triton needs one, and Python's headers."
    # Triton's own errors begin with a source listing, and keep the cause apart.
    return first_line(RuntimeError(getattr(error, "error_message", None) or error))
