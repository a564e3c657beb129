"""Each Triton kernel against the reference: on the GPU if there is one, or else interpreted."""

import pytest
import torch

from phasesplit.core.errors import StartupError
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.startup.kernel_check import check_kernels
from phasesplit.kernels.cuda.backend import CudaKernels, Gpu
from phasesplit.kernels.interface import Batch
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from phasesplit.model.vision_config import VisionConfig
from tests.support.cluster import Cluster
from tests.support.models.checkpoints import FAMILIES, WINDOW, random_prompt, write_checkpoint
from tests.support.models.configs import CONFIGS, reshaped
from tests.support.models.forward import Forward
from tests.support.models.gpu_like import GpuLikeRuntime

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
LLAMA = read_config(CONFIGS / "llama-3-8b")
SMALL = reshaped(LLAMA, heads=2, kv_heads=1, head_size=64, hidden_size=100, intermediate_size=1100)

# (cached, new) tokens. Blocks hold 16 tokens, and tiles 16 to 128. Free slots hold NaN.
DECODING = ((0, 1), (15, 1), (16, 1), (63, 1), (64, 1), (300, 1))
RAGGED = ((17, 1), (0, 2), (15, 17), (40, 1), (64, 16), (100, 129))
SHORT = ((70, 1), (3, 1), (60, 9), (0, 17))


def kernels_for(dtype, multiprocessors=4):
    return CudaKernels(DEVICE, dtype, Gpu(multiprocessors, 99 << 10))


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and not HAS_GPU:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    return request.param


@pytest.mark.parametrize("window", [0, 50])
def test_a_ragged_batch_with_cached_context(dtype, window):
    check_kernels(kernels_for(dtype), reshaped(SMALL, window=window), RAGGED)


@pytest.mark.parametrize("window", [0, 1, 64, 200])
@pytest.mark.parametrize("multiprocessors", [1, 132], ids=["few splits", "many splits"])
def test_decoding_at_block_edges(dtype, multiprocessors, window):
    check_kernels(kernels_for(dtype, multiprocessors), reshaped(SMALL, window=window), DECODING)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(6, 2, 80), (2, 2, 128), (2, 1, 256), (2, 1, 512), (20, 1, 64), (2, 1, 10)],
)
def test_head_sizes_and_groups(dtype, heads, kv_heads, head_size):
    config = reshaped(SMALL, heads=heads, kv_heads=kv_heads, head_size=head_size)
    check_kernels(kernels_for(dtype), config, SHORT)


@pytest.mark.parametrize("window", [0, 30])
def test_gemmas_norms_and_activation_and_an_image_that_attends_both_ways(dtype, window):
    gemma = read_config(CONFIGS / "gemma-3-1b")
    vision = VisionConfig("gemma3", 0, 1, (), bidirectional=True, parameters=0)
    sizes = {"heads": 2, "head_size": 80, "hidden_size": 100, "intermediate_size": 1100}
    check_kernels(
        kernels_for(dtype), reshaped(gemma, **sizes, vision=vision, window=window), RAGGED[2:]
    )


def test_gated_delta_net_with_chunks_shorter_and_longer_than_its_history(dtype):
    sizes = {"key_heads": 1, "key_size": 40, "value_heads": 2, "value_size": 32}
    config = reshaped(
        read_config(CONFIGS / "qwen3.5-0.8b"), **sizes, hidden_size=64, intermediate_size=64
    )
    check_kernels(kernels_for(dtype), config, ((9, 1), (3, 2), (0, 1), (5, 17)))


@pytest.mark.parametrize(
    ("method", "name"),
    [("linear", "matrix product"), ("gate", "activation"), ("attend", "attention")],
)
@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_control_one_wrong_row_fails_the_check_by_name(method, name, factor):
    kernels = ReferenceKernels(DEVICE, torch.float32)
    right = getattr(kernels, method)

    def wrong(*arguments):
        out = right(*arguments)
        out[-1] *= factor
        return out

    setattr(kernels, method, wrong)
    with pytest.raises(StartupError, match=f"The {name} kernel is wrong"):
        check_kernels(kernels, SMALL, SHORT)


def test_the_references_window_holds_that_many_tokens_with_the_newest():
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    cache = kernels.new_cache(KvLayout([KvSpec(1, 2)], 4), blocks=1)
    cache.rows[0][:, 0], cache.rows[0][:, 1] = 0, torch.arange(16.0)[:, None, None]
    last = [torch.tensor(each) for each in ([0], [9], [9], [[9]], [0, 1], [10], [[[0]]], [])]
    # Equal keys weigh equally, so the result is the mean of the positions in the window.
    out = kernels.attend(torch.ones(1, 1, 2), Batch(*last, 1, 1), cache, 0, window=4)
    assert out.tolist() == [[(6 + 7 + 8 + 9) / 4] * 2]


@pytest.mark.parametrize(
    "name",
    [
        "qwen3 with a window",
        "gemma3",
        "granitemoe",
        "gpt_oss",
        "qwen3_5_moe",
        "gemma4 with shared KV",
    ],
)
def test_other_families_have_transformers_logits(tmp_path, name):
    depth = {} if "layer_types" in FAMILIES[name] else {"num_hidden_layers": 2}
    checkpoint = write_checkpoint(tmp_path, **FAMILIES[name], **depth)
    prompt = random_prompt(WINDOW + 5)
    actual = Forward(checkpoint, kernels_for(torch.float32)).logits(prompt, WINDOW + 4)
    torch.testing.assert_close(actual, checkpoint.logits(prompt), atol=2e-3, rtol=0)


@pytest.mark.skipif(HAS_GPU, reason="test_on_gpu.py does this for real")
def test_a_tiny_model_generates_transformers_tokens_through_the_kernels(tiny, monkeypatch):
    # The tests above have done the start-up check, which is slow in the interpreter.
    monkeypatch.setattr("phasesplit.engine.startup.rank.check_kernels", lambda *_: None)

    def backend():
        return Backend(kernels_for(torch.float32), GpuLikeRuntime(), CudaSampler())

    prompts = [random_prompt(length) for length in (30, 5, 14)]
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    # One worker, because the interpreter is not safe on two threads.
    with Cluster(tiny, 0, 0, 1, backend=backend, step_tokens=24) as cluster:
        streams = [cluster.client.stream(prompt, **options) for prompt in prompts]
        replies = [[token for chunk in each for token in chunk.token_ids] for each in streams]
    assert replies == [tiny.greedy(prompt, 6) for prompt in prompts]
