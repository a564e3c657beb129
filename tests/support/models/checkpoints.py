"""Tiny random checkpoints written by transformers, which is also the reference for them."""

import copy
import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 320
BOS, EOS = 1, 2

_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('Unknown role') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
    "{% if enable_thinking is defined and not enable_thinking %} no thinking{% endif %}"
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def __str__(self):
        return str(self.folder)

    @cached_property
    def reference(self):
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    @torch.no_grad()
    def logits(self, token_ids):
        return self.reference(torch.tensor([token_ids])).logits[0]

    def greedy(self, prompt, count, **options):
        """transformers' greedy tokens, with no stop at EOS unless the options name one."""
        options = {"eos_token_id": [], "pad_token_id": 0, **options}
        ids = torch.tensor([prompt])
        output = self.reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            **options,
        )
        return output[0, len(prompt) :].tolist()


TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # With the usual small weights, a tiny model's tokens ignore the KV altogether.
    "initializer_range": 0.3,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
WINDOW = 24
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
_QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 32, "moe_intermediate_size": 40}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1},
}
EXPERT_FAMILIES = {
    "granitemoe": {"model_type": "granitemoe", **_EXPERTS}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "logits_scaling": 1.5}
    # With an epsilon this large, the logits depend on the residual's scale.
    | {"residual_multiplier": 0.22, "rms_norm_eps": 0.01},
    "mixtral": {"model_type": "mixtral", **_EXPERTS},
    "qwen3_moe": _QWEN3_MOE | {"num_experts": 9, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen3_moe with a dense layer and a window": _QWEN3_MOE
    | {"num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [1], **_QWEN_WINDOW},
    "gpt_oss": {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": WINDOW, **_EXPERTS}
    | {"swiglu_limit": 3.0},
}
FAMILIES = {
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "mistral without a window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2 with a window": {"model_type": "qwen2", **_QWEN_WINDOW},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3 with a window": {"model_type": "qwen3", "head_dim": 32, **_QWEN_WINDOW},
    "gemma3": GEMMA,
    # Tied, a tiny Gemma repeats one token whatever came before.
    "gemma3 untied": GEMMA | {"tie_word_embeddings": False},
    "ministral3": MINISTRAL3,
    **EXPERT_FAMILIES,
}


def write_checkpoint(
    folder, seed=0, dtype=torch.float32, shard_size="1GB", model_type="llama", **overrides
):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(TINY | overrides))
    model = unsettled(AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return Checkpoint(Path(folder))


@torch.no_grad()
def unsettled(model):
    """Norms start at one and biases at zero, which hides mistakes."""
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += torch.randn_like(parameter) * 0.2
    return model


def sentencepiece_tokenizer(more_pieces=()):
    """In the style of Llama 2: a marker for spaces, a leading space, BOS, and byte fallback.

    `more_pieces` have no merges, so a model can write them but no prompt contains them.
    """
    words = [
        "▁",
        *"abcdefghijklmnopqrstuvwxyz",
        *(f"▁{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"),
    ]
    words += ["▁th", "▁the", "▁an", "▁and", "in", "ing", "er", "▁is"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    assert len(pieces) == VOCAB_SIZE
    merges = [(word[:-1], word[-1]) for word in words if len(word) > 1]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *more_pieces])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return tokenizer


def write_tokenizer(folder):
    PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)


def random_prompt(length, seed=0):
    generator = random.Random(f"{length} {seed}")
    return [generator.randrange(3, VOCAB_SIZE) for _ in range(length)]


def edit_json(path, **changes):
    """A change to ... removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if v is not ...}))
