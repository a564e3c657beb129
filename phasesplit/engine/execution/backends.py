"""Chooses the device and its kernels, or says why they cannot be used."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from phasesplit.core.errors import StartupError, first_line
from phasesplit.engine.execution.runtime import CudaRuntime, Runtime
from phasesplit.engine.execution.sampler import Sampler, sample
from phasesplit.engine.settings import EngineSettings, KernelChoice
from phasesplit.kernels.interface import Kernels
from phasesplit.kernels.reference import ReferenceKernels

_USE_REFERENCE = "--kernels reference runs without them, more slowly."


class Backend(NamedTuple):
    kernels: Kernels[Any, Any, Any]
    runtime: Runtime
    sampler: Sampler = sample


def choose_backend(
    settings: EngineSettings, dtype: torch.dtype, head_size: int, rank: int = 0
) -> Backend:
    name = _device_of_rank(settings, rank)
    tuned = settings.kernels != KernelChoice.REFERENCE
    device = _open_device(name)
    # Ranks on one GPU use gloo, whose collectives cannot be captured in a graph.
    graphs = tuned and not settings.ranks_share_a_device
    runtime = CudaRuntime(device, graphs) if device.type == "cuda" else Runtime(device)
    if not tuned:
        return Backend(ReferenceKernels(device, dtype), runtime)
    if device.type == "cuda":
        return _cuda_backend(runtime, dtype, head_size)
    if device.type == "cpu":
        from phasesplit.kernels.cpu.backend import CpuKernels  # Only this path needs numba.

        return Backend(CpuKernels(dtype), runtime)
    raise StartupError(f"There are no tuned kernels for {device}. {_USE_REFERENCE}")


def _device_of_rank(settings: EngineSettings, rank: int) -> str:
    """Unless each has its own name, the ranks take consecutive GPUs."""
    names, degree = settings.devices, settings.tensor_parallel
    if len(names) > 1:
        return names[rank]
    kind, _, index = (name := _device_name(names[0])).partition(":")
    if degree == 1 or kind != "cuda" or not (index or "0").isdecimal():
        return name
    first, gpus = int(index or 0), torch.cuda.device_count()
    if 0 < gpus < first + degree:
        raise StartupError(
            f"A tensor-parallel degree of {degree} needs the GPUs {first} to {first + degree - 1}, "
            f"and this worker sees {gpus}. Lower the degree, or check CUDA_VISIBLE_DEVICES."
        )
    return f"cuda:{first + rank}"


def _device_name(asked: str) -> str:
    if asked != "auto":
        return asked
    # A card that torch cannot use is a fault to report, not a reason to serve slowly.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_card = any(Path("/dev").glob("nvidia[0-9]*")) and not is_hidden
    return "cuda" if has_card or torch.cuda.is_available() else "cpu"


def _open_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.backends.cuda.is_built():
        raise StartupError(
            f"torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch, or pass --device cpu."
        )
    try:
        device = torch.empty(1, device=name).device  # Starts the driver, and settles the index.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise StartupError(
            f"Cannot use the device {name!r}: {first_line(error)} "
            "Check its name and its driver, or pass --device cpu."
        ) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _cuda_backend(runtime: Runtime, dtype: torch.dtype, head_size: int) -> Backend:
    device = runtime.device
    try:
        from phasesplit.engine.execution.cuda_sampler import CudaSampler
        from phasesplit.kernels.cuda.backend import MAX_HEAD_SIZE, CudaKernels, Gpu
    except ImportError as error:
        raise StartupError(f"The GPU kernels need Triton: {error}. {_USE_REFERENCE}") from None
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise StartupError(
            f"The GPU kernels need compute capability 8.0, and the {card.name} has "
            f"{card.major}.{card.minor}. {_USE_REFERENCE}"
        )
    if head_size > MAX_HEAD_SIZE:
        raise StartupError(
            f"The GPU kernels take heads of up to {MAX_HEAD_SIZE}, and this model's are "
            f"{head_size}. {_USE_REFERENCE}"
        )
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    gpu = Gpu(card.multi_processor_count, shared_bytes, 10 * card.major + card.minor)
    return Backend(CudaKernels(device, dtype, gpu), runtime, CudaSampler())
