"""A model folder with no weights: a published shape, a long context and a synthetic tokenizer."""

import json
import random
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MAX_CONTEXT_TOKENS = 40_960
_BYTE_TOKENS = sorted(pre_tokenizers.ByteLevel.alphabet())
OPEN_BRACKET_ID = _BYTE_TOKENS.index("[")
TINY_SHAPE: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def read_shape(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_text()))


def write_model(shape: dict[str, Any], folder: Path) -> str:
    """Grammars need a tokenizer. This one has every byte, and then random words."""
    eos_id, rng, tokens = shape["vocab_size"] - 1, random.Random(0), dict.fromkeys(_BYTE_TOKENS)
    while len(tokens) < eos_id:
        letters = rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))
        tokens[rng.choice(["", "Ġ"]) + "".join(letters)] = None
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = shape | {"eos_token_id": eos_id, "max_position_embeddings": MAX_CONTEXT_TOKENS}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
