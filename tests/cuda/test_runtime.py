"""`CudaRuntime` itself, on stand-ins for CUDA's streams, events and graphs."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from phasesplit.core.events import Job, Token
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.execution import cuda_graphs
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.inputs import slots_of
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.execution.runtime import CudaRuntime
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import inputs_of
from phasesplit.engine.settings import KernelChoice
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.kernels.reference import ReferenceKernels, TorchCache
from phasesplit.model.config import read_config
from phasesplit.model.decoder import Decoder
from phasesplit.model.weights import FileWeights
from tests.cuda.stand_in import CPU, StandInCuda
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import random_prompt, write_checkpoint
from tests.support.models.vision import file_of, picture, write_idefics

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_LAYERS_PER_GRAPH", 1)
    return StandInCuda(monkeypatch)


class TrackedCache(TorchCache):
    """Streams use different slots of the cache at once, so its accesses are reported by slot."""

    def __init__(self, cuda, layout, blocks):
        super().__init__(layout, blocks, 0, CPU, torch.float32)
        self._launch = cuda.launch

    def regions(self, layers, slots):
        return [(self, layer, slot) for layer in layers for slot in slots.tolist()]

    def copy(self, layers, slots, rows, store, *heads):
        work, regions = partial(super().copy, layers, slots, rows, store, *heads), self.regions
        if store:
            self._launch("scatter", work, [slots, rows], (), lambda: ((), regions(layers, slots)))
        else:
            self._launch("gather", work, [slots], [rows], lambda: (regions(layers, slots), ()))


class TrackedKernels(ReferenceKernels):
    """The reference kernels, with each one that touches the cache as a single launch."""

    def __init__(self, cuda):
        super().__init__(CPU, torch.float32)
        self._cuda = cuda

    def new_cache(self, layout, blocks, state_slots=0):
        return TrackedCache(self._cuda, layout, blocks)

    def rotate_and_store(self, qkv, rope, batch, cache, layer):
        def regions():
            return (), cache.regions([layer], batch.slots[0])

        work = partial(super().rotate_and_store, qkv, rope, batch, cache, layer)
        return self._cuda.launch("store", work, [qkv, batch.slots], [qkv], regions)

    def attend(self, queries, batch, cache, layer, *options):
        def work():
            # The reference cannot take a padding sequence's empty context.
            padded = replace(batch, context_lengths=batch.context_lengths.clamp(min=1))
            return ReferenceKernels.attend(self, queries, padded, cache, layer, *options)

        def regions():
            tables = zip(
                batch.block_tables[0].tolist(), batch.context_lengths.tolist(), strict=True
            )
            contexts = (slots_of(blocks)[:length] for blocks, length in tables)
            return [region for each in contexts for region in cache.regions([layer], each)], ()

        used = [queries, batch.block_tables, batch.context_lengths]
        return self._cuda.launch("attend", work, used, (), regions)


def split_cluster(model, cuda, step_tokens=16):
    def backend():
        return Backend(TrackedKernels(cuda), CudaRuntime(CPU, graphs=True))

    settings = {"kernels": KernelChoice.REFERENCE, "max_model_len": 256}
    return FixedSplit(model, backend=backend, step_tokens=step_tokens, **settings)


def test_split_requests_have_no_race_between_streams_or_with_the_host(tiny, cuda):
    prompts = [random_prompt(length) for length in (40, 3, 17, 25)]
    with split_cluster(tiny, cuda) as cluster, ThreadPoolExecutor(5) as pool:
        cuda.lag_s, cuda.replays = 0.05, 0
        generate = partial(cluster.client.generate, max_tokens=6, logprobs=1, **GREEDY)
        # With a grammar, the forward pass and the sampling are launched apart.
        guided = pool.submit(cluster.client.generate, [5, 9], regex="[0-9]{5}")
        replies = list(pool.map(generate, prompts))
        assert guided.result().text.isdigit()
    assert not cuda.races, str(cuda.races[0])
    assert [reply.token_ids for reply in replies] == [tiny.greedy(each, 6) for each in prompts]
    streams = cuda.streams_by_operation
    assert all((streams["gather"], streams["scatter"], cuda.replays))
    assert not (streams["gather"] | streams["scatter"]) & streams["store"]


def test_images_are_encoded_on_their_own_stream_and_their_steps_are_not_learned(tmp_path, cuda):
    model, image = write_idefics(tmp_path), picture()
    with split_cluster(model, cuda, step_tokens=256) as cluster:
        cuda.lag_s, scheduler = 0.05, cluster.workers["prefill-0"].engine.scheduler
        before, messages = scheduler.cost_model, [{"role": "user", "content": [file_of(image)]}]
        scheduler.plan = partial(plan_once_encoded, scheduler, scheduler.plan)
        reply = cluster.client.chat(messages, max_tokens=2, **GREEDY)
        assert scheduler.cost_model == before
        cluster.client.generate([5, 6], max_tokens=2, **GREEDY)
        assert scheduler.cost_model != before
    assert not cuda.races, str(cuda.races[0])
    assert reply.token_ids == model.greedy(model.inputs(image), 2)[0]
    streams = cuda.streams_by_operation
    (encoder_stream,) = streams["aten::native_layer_norm"] | streams["aten::layer_norm"]
    assert encoder_stream not in streams["store"]


def plan_once_encoded(scheduler, plan):
    """So that the text before an image does not get a step of its own."""
    sequences = scheduler.sequences.values()
    waiting = (s for s in sequences if s.is_prefilling and len(s.embeddings) < len(s.job.tiles))
    return [] if any(waiting) else plan()


@pytest.mark.parametrize(
    ("worker", "stream", "operation"),
    [
        ("prefill-0", "compute", "gather"),
        ("prefill-0", "copy", "numpy"),
        ("decode-0", "copy", "attend"),
        ("decode-0", "compute", "tolist"),
    ],
)
def test_the_sanitizer_finds_a_stream_that_is_not_waited_for(tiny, cuda, worker, stream, operation):
    def submit_without_waiting(work):
        with cuda.stream(careless._stream):
            work()
        done = Future()
        done.set_result(None)
        return done

    with split_cluster(tiny, cuda) as cluster:
        careless = getattr(cluster.workers[worker].engine.runner.runtime, stream)
        careless.submit = submit_without_waiting
        cluster.client.generate(random_prompt(5), max_tokens=2, **GREEDY)
    assert operation in {race.current_access.operator for race in cuda.races}


class FrozenLengths(CudaKernels):
    """Reads a batch's context lengths on the host, which a graph does only at its capture."""

    def attend(self, queries, batch, *rest):
        lengths = torch.tensor(batch.context_lengths.tolist(), dtype=torch.int32)
        return super().attend(queries, replace(batch, context_lengths=lengths), *rest)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_gpu.py does this for real")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "is_right"), [(CudaKernels, True), (FrozenLengths, False)])
def test_graphs_of_the_triton_kernels_freeze_no_value(tmp_path, cuda, monkeypatch, kind, is_right):
    from triton.runtime.interpreter import InterpretedFunction

    def run(kernel, *arguments, **options):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        work = partial(interpret, kernel, *arguments, **options)
        # The interpreter is slow, so the kernels are skipped until the graphs are captured.
        cuda.launch(kernel.__name__, lambda: runner.graphs and work(), tensors, tensors)

    interpret = InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", run)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_checkpoint(tmp_path, num_hidden_layers=2, **heads)
    config, kernels = read_config(tmp_path), kind(CPU, torch.float32, Gpu(1, 99 << 10))
    decoder = Decoder(config, FileWeights(list(tmp_path.glob("*.safetensors"))), kernels, 64)
    layout = KvLayout(config.layer_specs(64), 4)
    runner = ModelRunner(decoder, Backend(kernels, CudaRuntime(CPU, graphs=True)), layout, 8)
    runner.capture_graphs(16)
    # Steps with one prefill, two, and decodes beside one; then decodes alone, with padding.
    prompts, scheduler = [random_prompt(length) for length in (3, 9, 20)], Scheduler(8, 16, 3)
    for attempt_id, prompt in enumerate(prompts):
        scheduler.admit(Job(attempt_id, prompt, [], SamplingParams(5, temperature=0)))
    while step := scheduler.plan():
        before = cuda.replays
        scheduler.commit(step, runner.launch(inputs_of(step), lambda layer: None).result(), None)
        assert cuda.replays > before
    tokens = [event for event in scheduler.events if isinstance(event, Token)]
    replies = [[t.sampled.token_id for t in tokens if t.attempt_id == each] for each in range(3)]
    assert (replies == [model.greedy(prompt, 5) for prompt in prompts]) == is_right


@pytest.mark.parametrize(
    ("free_gib", "share", "expected_gib"),
    # Of 40 GiB, this worker holds 10 and its context 1, and 6% of its share is kept back.
    [(29, 1, 29 - 2.4), (29, 0.5, 20 - 11 - 1.2), (5, 0.5, 5 - 1.2), (29, 0.25, 0)],
)
def test_the_kv_pool_gets_what_is_left_of_a_workers_share(cuda, free_gib, share, expected_gib):
    cuda.mem_get_info = lambda device: (free_gib << 30, 40 << 30)
    cuda.memory_reserved = lambda device: 10 << 30
    assert CudaRuntime(CPU, graphs=True).free_bytes(share) / 2**30 == pytest.approx(expected_gib)
