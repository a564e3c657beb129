"""An engine's settings. This module imports nothing heavy, so that the CLI starts quickly."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from phasesplit.core.errors import StartupError
from phasesplit.core.host.machine import format_bytes
from phasesplit.core.host.topology import free_memory_bytes
from phasesplit.model.config import ModelConfig
from phasesplit.model.layer_config import AttentionConfig

WORKER_OVERHEAD_BYTES = 700_000_000
"""The memory that each rank of a CPU worker needs in addition to its weights and its KV pool."""
DEFAULT_KV_CACHE_DIR_GB = 20.0


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class Quantization(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


_BITS_PER_WEIGHT = {Quantization.INT8: 8.25, Quantization.INT4: 5.0, Quantization.FP8: 8.1}
"""With the scales. For int4 this allows for the embeddings, which are in int8."""


class KvCacheDtype(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"


class LoadFormat(StrEnum):
    AUTO = "auto"
    DUMMY = "dummy"


class KernelChoice(StrEnum):
    AUTO = "auto"
    REFERENCE = "reference"


class KvTransportChoice(StrEnum):
    GRPC = "grpc"
    DIRECT = "direct"


@dataclass(frozen=True)
class EngineSettings:
    device: str = "auto"
    """"auto", a device name that torch knows, or such a name for each rank, with commas."""
    dtype: Dtype = Dtype.AUTO
    quantization: Quantization = Quantization.NONE
    kernels: KernelChoice = KernelChoice.AUTO
    load_format: LoadFormat = LoadFormat.AUTO
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    """The token budget of one step, as vLLM's `max_num_batched_tokens`."""
    threads: int | None = None
    kv_transport: KvTransportChoice = KvTransportChoice.GRPC
    kv_cache_dtype: KvCacheDtype = KvCacheDtype.AUTO
    tensor_parallel: int = 1
    """The number of ranks in the worker. `threads` is for each of them."""
    memory_share: float = 1.0
    """The part of the device's memory that is this engine's, when several share it."""
    speculation: bool = True
    kv_cache_dir: Path | None = None
    """The folder of the KV tier, on the worker's host."""
    kv_cache_dir_gb: float = DEFAULT_KV_CACHE_DIR_GB

    @property
    def devices(self) -> list[str]:
        return self.device.replace(",", " ").split() or [self.device]

    @property
    def ranks_share_a_device(self) -> bool:
        return len(set(self.devices)) < len(self.devices)

    def check_model(self, config: ModelConfig) -> None:
        """Raise if these settings cannot run this model. It needs only the config."""
        self.context_tokens(config)
        if (stored := config.checkpoint_quantization) and self.quantization != Quantization.NONE:
            raise StartupError(
                f"--quantization {self.quantization} needs an unquantized checkpoint, and this one "
                f"is already quantized ({stored.name}). Leave the flag out."
            )
        degree = self.tensor_parallel
        if len(self.devices) not in (1, degree):
            raise StartupError(
                f"--device names {len(self.devices)} devices, and the tensor-parallel degree is "
                f"{degree}. Name one for each rank, or only the first."
            )
        blocks = [layer.attention for layer in config.layer_configs]
        most = min(b.heads if isinstance(b, AttentionConfig) else b.key_heads for b in blocks)
        if degree > most:
            raise StartupError(
                f"The tensor-parallel degree is {degree}, but a layer of this model has only "
                f"{most} heads to divide among the ranks. Use at most {most}."
            )

    def dtype_for(self, config: ModelConfig) -> Dtype:
        """Default to the checkpoint's own 16-bit type, or to bfloat16 if it is wider."""
        if self.dtype != Dtype.AUTO:
            return self.dtype
        return Dtype.FLOAT16 if config.stored_dtype == Dtype.FLOAT16 else Dtype.BFLOAT16

    def weights_bytes(self, config: ModelConfig) -> int:
        quantized, bits = config.parameters, _BITS_PER_WEIGHT.get(self.quantization, 0)
        if stored := config.checkpoint_quantization:
            quantized, bits = config.quantized_parameters, stored.bits_per_weight
        if self.kernels == KernelChoice.REFERENCE:  # They dequantize every matrix.
            bits = 0
        unquantized = config.parameters - (quantized if bits else 0)
        value_bytes = 4 if self.dtype_for(config) == Dtype.FLOAT32 else 2
        return int(quantized * bits / 8) + unquantized * value_bytes

    def context_tokens(self, config: ModelConfig) -> int:
        if (self.max_model_len or 0) > config.max_positions:
            raise StartupError(
                f"--max-model-len is {self.max_model_len}, but the model has only "
                f"{config.max_positions} positions. Lower it, or leave it out."
            )
        return self.max_model_len or config.max_positions

    def check_host_memory(self, config: ModelConfig, workers: int = 1) -> int:
        """Raise unless this many CPU workers fit in memory. Return how many would fit."""
        worker_bytes = self.weights_bytes(config) + self.tensor_parallel * WORKER_OVERHEAD_BYTES
        if (needed_bytes := workers * worker_bytes) > (free_bytes := free_memory_bytes()):
            raise StartupError(
                f"Too little memory: {workers} worker(s) need {format_bytes(needed_bytes)} for "
                f"this model, and {format_bytes(free_bytes)} is free. "
                "Use a smaller model or fewer workers."
            )
        return free_bytes // worker_bytes
