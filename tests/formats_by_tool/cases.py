"""The checkpoints that `writers.py` writes: for each of its tools, the cases and their settings."""

from tests.support.models.checkpoints import REAL_MODEL, random_prompt

PROMPT = random_prompt(40)
REFERENCE_FILE = "reference.logits"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
CHAT_CASE = "SmolLM2 W4A16"
_EXPERTS = {"sizes": {"moe_intermediate_size": 128}}
_SHARED = {"sizes": _EXPERTS["sizes"] | {"shared_expert_intermediate_size": 128}}
_ROUTERS = ["re:.*gate$", "re:.*router.*", "re:.*in_proj_[ab]$"]


def _group(targets, **weights):
    return {"targets": targets, "weights": weights}


CASES = {
    "llmcompressor": {
        **{
            scheme: {"scheme": scheme}
            for scheme in (
                *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"),
                *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"),
            )
        },
        "GPTQ with actorder weight": {"scheme": "W4A16", "method": "gptq", "actorder": "weight"},
        "several groups": {
            "ignore": ["model.layers.1.self_attn.k_proj"],
            "config_groups": {
                "a": _group(["re:.*(q|gate)_proj"], num_bits=4, group_size=32),
                "b": _group(["re:.*(k|up)_proj"], num_bits=8, strategy="channel", symmetric=False),
                "c": _group(["re:.*(v|o)_proj"], num_bits=4, group_size=64, symmetric=False),
                "d": _group(["re:.*down_proj"], num_bits=8, type="float", strategy="channel"),
            },
        },
        "W4A16 mixtral": {"scheme": "W4A16", "family": "mixtral", "ignore": _ROUTERS},
        "W4A16 qwen3_moe": {"scheme": "W4A16", "family": "qwen3_moe", "ignore": _ROUTERS}
        | _EXPERTS,
        "W4A16 granitemoe": {"scheme": "W4A16", "family": "granitemoe", "ignore": _ROUTERS},
        "W4A16 qwen3_5": {"scheme": "W4A16", "family": "qwen3_5", "ignore": _ROUTERS},
        "FP8 qwen3_5_moe": {"scheme": "FP8_DYNAMIC", "family": "qwen3_5_moe", "ignore": _ROUTERS},
        "FP8 gemma4": {"scheme": "FP8_DYNAMIC", "family": "gemma4 with experts"}
        | {"ignore": _ROUTERS},
        "W4A16 fused": {"scheme": "W4A16_ASYM", "family": "granitemoe", "fused": True}
        | {"ignore": _ROUTERS},
        "W8A16 fused": {
            "family": "gemma4 with experts",
            "fused": True,
            "ignore": _ROUTERS,
            "config_groups": {"a": _group(["Linear"], num_bits=8, strategy="channel")},
        },
        CHAT_CASE: {
            "family": REAL_MODEL,
            "config_groups": {"a": _group(["Linear"], num_bits=4, group_size=32, symmetric=False)},
        },
    },
    "compressed_tensors_with_act_order": {
        "symmetric": {"num_bits": 4, "group_size": 32, "actorder": "group"},
        "asymmetric": {"num_bits": 4, "group_size": 32, "actorder": "group", "symmetric": False},
    },
    "gptqmodel": {
        "4 bits": {"bits": 4, "group_size": 32, "desc_act": False},
        "4 bits, desc_act, asymmetric": {"bits": 4, "group_size": 32, "desc_act": True}
        | {"sym": False},
        "4 bits, v2, asymmetric": {"bits": 4, "group_size": 64, "sym": False, "format": "gptq_v2"},
        "8 bits, no groups, asymmetric": {"bits": 8, "group_size": -1, "sym": False}
        | {"act_group_aware": False},
        "dynamic": {"bits": 4, "group_size": 32, "sizes": {"attention_bias": True}}
        | {"dynamic": {r"+:.*(k|down)_proj": {"bits": 8, "group_size": 64}, r"-:.*o_proj": {}}},
        "qwen3_moe": {"bits": 4, "group_size": 32, "family": "qwen3_moe"} | _EXPERTS,
    },
    "autoawq": {
        "groups of 32": {"group_size": 32, "family": "qwen2"},
        "no groups": {"group_size": -1},
        "qwen3_moe": {"group_size": 64, "family": "qwen3_moe"} | _EXPERTS,
    },
    "transformers_fp8": {
        "blocks": {"family": "qwen3"},
        "per tensor": {"family": "ministral3", "weight_block_size": None},
        "E8M0 scales": {"weight_block_size": (32, 64), "scale_fmt": "ue8m0"},
        "qwen3_moe": {"family": "qwen3_moe", "weight_block_size": (32, 32)} | _EXPERTS,
        "qwen3_5_moe": {"family": "qwen3_5_moe", "weight_block_size": (16, 32)} | _SHARED,
        "gemma4": {"family": "gemma4 with experts", "weight_block_size": (16, 32)} | _EXPERTS,
    },
    "torchao_mxfp4": {"gpt-oss": {"family": "gpt_oss"}},
}
