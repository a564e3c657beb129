"""What the host does to launch a step, seen by running the whole model runner on `meta` tensors.

A meta tensor has no values, so anything that would wait for a GPU to produce one raises.
"""

import inspect
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from phasesplit.core.events import Job
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.execution.runtime import Runtime, upload
from phasesplit.engine.execution.sampler import sample
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from tests.cuda.quantized import FORMS
from tests.cuda.test_kernels import CONFIGS

META = torch.device("meta")
BLOCKS = 1024
OPTIONS = {
    "greedy": {"temperature": 0},
    "filters": {"top_k": 9, "top_p": 0.9, "min_p": 0.1},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": 1},
    "biases": {"logit_bias": {4: 1}, "min_tokens": 9, "stop_token_ids": frozenset({2})},
    "logprobs": {"logprobs": 3},
    "grammar": {"grammar": "any"},
}
EVERY_OPTION = {k: v for name, each in OPTIONS.items() if name != "greedy" for k, v in each.items()}


class Operations(TorchDispatchMode):
    """Counts operations and kernel launches, and refuses a copy that would wait for the device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        self.counts[function] += 1
        if function is torch.ops.aten._to_copy.default:
            source, target = arguments[0], options.get("device", arguments[0].device)
            if source.is_meta and target != META and options.get("non_blocking"):
                return torch.zeros(source.shape, dtype=source.dtype)
            self._check_upload(source, target)
        elif function is torch.ops.aten.copy_.default:
            self._check_upload(arguments[1], arguments[0].device)
        return function(*arguments, **options)

    def _check_upload(self, source, target):
        if source.is_cpu and target == META:
            frame = inspect.currentframe()
            while frame and frame.f_code is not upload.__code__:
                frame = frame.f_back
            if not frame:
                raise RuntimeError("A copy from memory that is not pinned waits for the device.")


class MetaWeights:
    def has(self, name):
        return False

    def read(self, name, *shape):
        return torch.empty(shape, device=META)

    def read_matrix(self, name, *shape, transposed=False):
        return self.read(name, *shape)


@pytest.fixture
def operations(monkeypatch):
    mode = Operations()

    def launcher(kernel, grid):
        return lambda *_, **__: mode.counts.update([kernel.__name__])

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    return mode


def meta_runner(graphs, kernels=None, sampler=None, shape="gemma-3-1b"):
    """With `graphs`, steps are padded, and their forward pass runs as it would for a capture."""
    config = read_config(CONFIGS / shape)
    # Keep two attention layers, and the recurrent layers before them.
    attends = [each.attention in config.attention_configs for each in config.layer_configs]
    depth = attends.index(True, attends.index(True) + 1) + 1
    config = replace(config, layer_configs=config.layer_configs[:depth])
    kernels, runtime = kernels or CudaKernels(META, torch.bfloat16, Gpu()), Runtime(META)
    runtime.sampling_device = META
    layout = KvLayout(config.layer_specs(config.max_positions), kernels.dtype.itemsize)
    backend = Backend(kernels, runtime, sampler or CudaSampler())
    runner = ModelRunner(Decoder(config, MetaWeights(), kernels, 512), backend, layout, BLOCKS, 512)
    if graphs:
        runner.capture_graphs(512)
    return runner


def run_steps(runner, operations, streams, options, prompt_tokens=0):
    """Launch three steps, each before the last is committed. Return the third's operations."""
    scheduler = Scheduler(BLOCKS, 512, 256, runner.cache.layout.rules(1024))
    sampling = SamplingParams(9, **options)
    for attempt_id in range(streams):
        sequence = scheduler.admit(Job(attempt_id, [5] * 20, [], sampling))
        scheduler.receive_kv(sequence, SampledToken(7), 0)
        if sampling.grammar:
            sequence.token_mask, sequence.masked_length = b"\1" * 8, 99
    if prompt_tokens:
        scored = replace(sampling, grammar="", prompt_logprobs=2)
        scheduler.admit(Job(streams, [5] * prompt_tokens, [], scored))
    previous = None
    for _ in range(3):
        step = scheduler.plan()
        operations.counts.clear()
        with operations:
            pending = runner.launch(inputs_of(step), lambda layer: None)
        if previous:
            scheduler.commit(previous[0], previous[1].result(), None)
        previous = step, pending
    return operations.counts.copy()


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("shape", sorted(each.name for each in CONFIGS.glob("*/")))
def test_launching_a_mixed_step_never_waits_for_the_device(operations, graphs, shape):
    counts = run_steps(meta_runner(graphs, shape=shape), operations, 5, EVERY_OPTION, 100)
    assert (counts["decode"], counts["_penalize_and_mask"], counts["_choose"]) == (2, 1, 1)


def test_a_value_that_is_read_back_is_noticed(operations):
    runner = meta_runner(False, ReferenceKernels(META, torch.bfloat16))  # It loops over lengths.
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        run_steps(runner, operations, 5, {})


def test_an_upload_from_pageable_memory_is_noticed(operations):
    def careless(logits_of, rows, last_ids):
        return CudaSampler()(lambda span: logits_of(span) + torch.ones(1).to(META), rows, last_ids)

    with pytest.raises(RuntimeError, match="not pinned"):
        run_steps(meta_runner(False, sampler=careless), operations, 5, {})


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_a_decode_step_takes_the_same_operations_for_8_rows_and_256(operations, graphs):
    runner = meta_runner(graphs)
    for options in (*OPTIONS.values(), EVERY_OPTION):
        few, many = (run_steps(runner, operations, rows, options) for rows in (8, 256))
        assert few == many, options
        assert few["_choose"] == 1


def test_a_sampler_that_works_row_by_row_is_noticed(operations):
    runner, options = meta_runner(False, sampler=sample), OPTIONS["penalties"]
    few, more = (run_steps(runner, operations, rows, options).total() for rows in (2, 4))
    assert more > few


@pytest.mark.parametrize(
    ("capability", "form", "outputs", "tokens", "expected"),
    [
        (89, "fp8-rows", 32, 65, True),
        (90, "fp8-rows", 32, 999, True),
        (86, "fp8-rows", 32, 65, False),
        (90, "fp8-rows", 32, 64, False),
        (90, "fp8-rows", 40, 65, False),
        (90, "fp8-blocks", 32, 65, False),
    ],
)
def test_which_products_use_fp8_tensor_cores(
    capability, form, outputs, tokens, expected, operations
):
    kernels = CudaKernels(META, torch.bfloat16, Gpu(capability=capability))
    matrix = kernels.pack(FORMS[form].random(outputs, 200), torch.ones(outputs))
    with operations:  # On `meta`, torch checks the shapes, and nothing can wait for the device.
        out = kernels.linear(torch.empty(tokens, 200, dtype=torch.bfloat16, device=META), matrix)
    assert out.shape == (tokens, outputs)
    assert bool(operations.counts[torch.ops.aten._scaled_mm.default]) == expected
