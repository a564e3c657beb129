"""The host's time for a decode step, with the GPU's driver stubbed out. It needs no GPU.

The real engine plans, launches, commits and reports each step. Graph replays and Triton launches do
nothing. Other operations run on tiny CPU tensors, so each costs about its dispatch. With two steps
in flight, the GPU stays busy only while its own step takes longer than this.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.gpu.model import TINY_SHAPE, write_model
from benchmarks.gpu.steps import QWEN_DEFAULTS, Case, time_cases
from benchmarks.support.tables import table
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.execution.runtime import Forward, Runtime
from phasesplit.engine.settings import Dtype, EngineSettings, KernelChoice, LoadFormat
from phasesplit.engine.startup.loading import load_engine
from phasesplit.kernels.cuda import sampling
from phasesplit.kernels.reference import ReferenceKernels

_ROUNDS = 9
# As many layers as Llama-3-8B. Tiny heads keep the KV pool small, though it is never touched.
_SHAPE = TINY_SHAPE | {"num_hidden_layers": 32, "head_dim": 2}
_CASES = (
    Case("256 x 1,024, greedy", (1024,) * 256),
    Case("256 x 8,192, greedy", (8192,) * 256),
    Case("256 x 8,192, top-k, top-p, penalty", (8192,) * 256, sampling=QWEN_DEFAULTS),
    Case("8 x 8,192, top-k, top-p, penalty", (8192,) * 8, sampling=QWEN_DEFAULTS),
)


class _StubRuntime(Runtime):
    steps_in_flight = 2
    uses_graphs = True

    def capture(self, forward: Forward) -> Forward:
        return lambda on_layers_stored: None


class _StubKernel:
    """Zeroes one of its arguments, in place of the kernel that would have written it."""

    def __init__(self, output_index: int) -> None:
        self._output_index = output_index

    def __getitem__(self, grid: object) -> object:
        return lambda *arguments, **_: arguments[self._output_index].zero_()


def measure_host_time() -> str:
    cpu = torch.device("cpu")
    backend = Backend(ReferenceKernels(cpu, torch.float32), _StubRuntime(cpu), CudaSampler())
    settings = EngineSettings(
        "cpu",
        Dtype.FLOAT32,
        kernels=KernelChoice.REFERENCE,  # This skips the start-up check, which stubs would fail.
        load_format=LoadFormat.DUMMY,
        kv_cache_tokens=256 * (8192 + 128),
        threads=1,
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.multiple(sampling, _penalize_and_mask=_StubKernel(1), _choose=_StubKernel(2)),
    ):
        engine = load_engine(write_model(_SHAPE, Path(scratch, "model")), settings, lambda: backend)
        times_s = time_cases(engine, _CASES, _ROUNDS)
    first_s = times_s[_CASES[0].label]
    rows = [(label, f"{s * 1e3:.2f}", f"{s / first_s:.2f}") for label, s in times_s.items()]
    return table([("Host time of a decode step, driver stubbed", "ms", "Ratio"), *rows])
