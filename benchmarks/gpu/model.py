"""A model folder with no weights: a published shape, a long context and a synthetic tokenizer."""

import json
import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MAX_CONTEXT_TOKENS = 40_960
_BYTE_TOKENS = sorted(pre_tokenizers.ByteLevel.alphabet())
OPEN_BRACKET_ID = _BYTE_TOKENS.index("[")


def write_model(shape: Path, folder: Path) -> str:
    """Grammars need a tokenizer. This one has every byte, and then random words."""
    config = json.loads((shape / "config.json").read_text())
    eos_id, rng, tokens = config["vocab_size"] - 1, random.Random(0), dict.fromkeys(_BYTE_TOKENS)
    while len(tokens) < eos_id:
        letters = rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))
        tokens[rng.choice(["", "Ġ"]) + "".join(letters)] = None
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config |= {"eos_token_id": eos_id, "max_position_embeddings": MAX_CONTEXT_TOKENS}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
