"""The sharded CUDA path: row-parallel products and `torch.distributed`, in two real processes."""

import pytest
import torch
from torch import distributed

from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.settings import KernelChoice
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.checkpoints import (
    FAMILIES,
    random_prompt,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.gpu_like import GpuLikeRuntime

GPUS = torch.cuda.device_count()
GREEDY = {"temperature": 0, "ignore_eos": True}
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3}
MODELS = {
    "experts with biases": FAMILIES["gpt_oss"] | UNEVEN | {"num_hidden_layers": 2},
    "hybrid": FAMILIES["qwen3_5_moe"] | {"num_key_value_heads": 1},
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    write_tokenizer(tmp_path)
    yield write_checkpoint(tmp_path, **MODELS[request.param])
    if distributed.is_initialized():
        distributed.destroy_process_group()


def interpreted():
    kernels = CudaKernels(torch.device("cpu"), torch.float32, Gpu(4, 99 << 10))
    return Backend(kernels, GpuLikeRuntime(), CudaSampler())


def assert_transformers_tokens(cluster, model, lengths, tokens):
    prompts = [random_prompt(length) for length in lengths]
    streams = [cluster.client.stream(prompt, max_tokens=tokens, **GREEDY) for prompt in prompts]
    replies = [[token for chunk in each for token in chunk.token_ids] for each in streams]
    assert replies == [model.greedy(prompt, tokens) for prompt in prompts]
    # A refused transfer would be recovered from, with the same tokens.
    assert not any(each.reply.route.recoveries for each in streams)


@pytest.mark.skipif(GPUS > 0, reason="the tests below do this for real")
@pytest.mark.parametrize("model", ["experts with biases"], indirect=True)
def test_the_interpreted_kernels_over_gloo(model):
    # The kernels come from `interpreted`. This setting only skips their slow start-up check.
    settings = {"kernels": KernelChoice.REFERENCE, "tensor_parallel": 2, "step_tokens": 16}
    with Cluster(model, 0, 0, 1, backend=interpreted, max_model_len=32, **settings) as cluster:
        assert_transformers_tokens(cluster, model, (18, 5), tokens=3)


@pytest.mark.parametrize(
    ("device", "gpus"),
    [("cpu", 0), ("cuda:0,cuda:0", 1), ("cuda", 2)],
    ids=["reference kernels over gloo", "one GPU over gloo", "two GPUs over NCCL"],
)
@pytest.mark.parametrize("sharded", ["prefill-0", "decode-0"])
def test_a_split_between_one_rank_and_two(model, sharded, device, gpus, request):
    if gpus > GPUS:
        pytest.skip(f"it needs {gpus} GPU(s)")
    if not gpus and (sharded == "prefill-0") == ("hybrid" in request.node.name):
        pytest.skip("without a GPU, each model runs in one direction")
    kernels = KernelChoice.AUTO if gpus else KernelChoice.REFERENCE
    with FixedSplit(model, 0, 0, kernels=kernels, device=device.split(",")[0]) as cluster:
        for name in ("prefill-0", "decode-0"):
            ranks = {"tensor_parallel": 2, "device": device} if name == sharded else {}
            cluster.add_worker(name, **ranks)
        eventually(lambda: len(cluster.dispatcher.cluster.workers) == 2)
        assert_transformers_tokens(cluster, model, (1, 17, 130), tokens=20)
