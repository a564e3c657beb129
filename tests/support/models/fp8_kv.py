"""Runs a back end's cache write and attention on an FP8 KV cache, for comparison with a formula."""

import torch

from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.kv_layout import KvLayout, KvSpec
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.inputs import build_batch, slots_of
from phasesplit.engine.execution.runtime import upload

FP8 = torch.float8_e4m3fn


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def rounding_cases():
    """Every bfloat16, which includes every tie, and the float32 numbers on each side of it."""
    bits = torch.arange(-(2**15), 2**15)[:, None] * 2**16 + torch.tensor([0, 1, 2**16 - 1, 99])
    return bits.int().view(torch.float32).flatten().nan_to_num(0, torch.inf, -torch.inf)


def run_attention(kernels, contexts, qkv, heads, window=0):
    """Store `qkv`'s KV with no rotation, and attend. Return the output, and each sequence's KV.

    `contexts` has (cached KV in FP8 as [tokens, 2, KV heads, size], new tokens) for each sequence.
    """
    device, (_, _, kv_heads, size) = kernels.device, contexts[0][0].shape
    lengths = [len(cached) + new for cached, new in contexts]
    blocks = sum(map(blocks_for, lengths))
    free = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).tolist()
    cache = kernels.new_cache(KvLayout([KvSpec(kv_heads, size)], 1), blocks)
    stored = torch.full((blocks * BLOCK_TOKENS, 2, kv_heads, size), 0xFF, dtype=torch.uint8)  # NaN
    step = []
    for (cached, new), length in zip(contexts, lengths, strict=True):
        own = [free.pop() for _ in range(blocks_for(length))]
        step.append(ChunkInput(len(cached), length, [0] * new, own))
        stored[slots_of(own)[: len(cached)]] = cached.view(torch.uint8)
    stored, slots = stored.to(device), torch.arange(len(stored), dtype=torch.int32, device=device)
    cache.copy([0], slots, stored.view(-1), store=True)

    batch = build_batch(step).map(lambda each: kernels.from_torch(upload(each, device)))
    rope = torch.tensor([1.0, 0.0]).repeat_interleave(size // 2).repeat(max(lengths), 1)
    assert qkv.shape[1] == (heads + 2 * kv_heads) * size
    qkv = kernels.from_torch(qkv.to(kernels.activation_dtype, copy=True))
    queries = kernels.rotate_and_store(qkv, kernels.from_torch(rope), batch, cache, 0)
    out = kernels.to_torch(kernels.attend(queries, batch, cache, 0, window)).float().cpu()
    cache.copy([0], slots, stored.view(-1), store=False)
    return out, [stored.cpu()[slots_of(each.blocks)[: each.end]].view(FP8) for each in step]


def random_step(spans, heads, kv_heads, size):
    """Inputs for `run_attention` that every dtype holds. In FP8, some are subnormal or too big."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        values = torch.randint(-64, 65, shape, generator=generator) / 32
        return values / 2 ** torch.randint(8, shape, generator=generator)

    contexts = [(to_fp8(random(cached, 2, kv_heads, size)), new) for cached, new in spans]
    qkv = random(sum(new for _, new in spans), (heads + 2 * kv_heads) * size)
    qkv[:, : heads * size] *= 8
    qkv[-1, -2:] = torch.tensor([-512, 4096])
    return contexts, qkv


def assert_attention_is_right(kernels, spans, heads, kv_heads, size, window, tolerance):
    contexts, qkv = random_step(spans, heads, kv_heads, size)
    out, stored = run_attention(kernels, contexts, qkv, heads, window)
    new_tokens = [new for _, new in spans]
    parts = zip(contexts, qkv.split(new_tokens), out.split(new_tokens), stored, strict=True)
    for (cached, new), rows, actual, actual_kv in parts:
        new_kv = to_fp8(rows[:, heads * size :]).view(new, 2, kv_heads, size)
        kv = torch.cat([cached.double(), new_kv.double()])
        assert torch.equal(actual_kv.double(), kv)
        keys, values = kv.repeat_interleave(heads // kv_heads, dim=2).unbind(1)
        queries = rows[:, : heads * size].view(new, heads, size).double()
        ages = torch.arange(len(cached), len(kv))[:, None] - torch.arange(len(kv))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / size**0.5
        scores[:, (ages < 0) | (ages >= (window or len(kv)))] = -torch.inf
        expected = torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1)
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
