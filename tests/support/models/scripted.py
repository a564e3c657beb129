"""Checkpoints that write given replies, for what no model small enough to test would write.

The layers' output projections are zero, so the next token depends only on the last one. Each reply
is a chain of tokens, linked through the embedding and the head.
"""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.models.checkpoints import EOS, TINY, sentencepiece_tokenizer

_PIECE_CHARS = 5


def write_chat_tokenizer(folder, template, special=(), added=(), pieces=()):
    """`special` tokens are skipped in decoding, and `added` ones are not."""
    tokenizer = sentencepiece_tokenizer([piece.replace(" ", "▁") for piece in pieces])
    tokenizer.normalizer = tokenizer.normalizer[1]  # With no space added before each text.
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    config = TINY | {"vocab_size": len(wrapped), "max_position_embeddings": 4096}
    AutoConfig.for_model("llama", **config).save_pretrained(folder)
    return wrapped


def write_scripted(folder, template, replies, special=(), added=()):
    """`replies` maps a prompt's last token to its reply. The key None stands for any other."""
    controls, taken = [*special, *added], set(sentencepiece_tokenizer().get_vocab())
    chains = {cue: _chain(text, controls, taken) for cue, text in replies.items()}
    pieces = [piece for chain in chains.values() for piece in chain if piece not in controls]
    cues = [cue for cue in replies if cue]
    tokenizer = write_chat_tokenizer(folder, template, [*special, *cues], added, pieces)
    links = {}
    for cue, chain in chains.items():
        spelled = [piece if piece in controls else piece.replace(" ", "▁") for piece in chain]
        ids = tokenizer.convert_tokens_to_ids(spelled)
        links |= zip([cue and tokenizer.convert_tokens_to_ids(cue), *ids], [*ids, EOS], strict=True)
    size = 64 * (len(links) // 64 + 1)
    config = AutoConfig.from_pretrained(folder, hidden_size=size, num_hidden_layers=1, head_dim=16)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0], head[links.pop(None, EOS), 0] = 1, 10
        for state, (token_id, next_id) in enumerate(links.items(), 1):
            embedding[token_id, 0], embedding[token_id, state], head[next_id, state] = 0, 1, 10
    model.save_pretrained(folder)
    return folder


def _chain(text, controls, taken):
    """Cut a reply into tokens. None can occur twice, so a repeated control token is spelled out."""
    chain, pending = [], ""
    for run in re.split(f"({'|'.join(map(re.escape, controls)) or '(?!)'})", text):
        is_token = run in controls and run not in taken
        for character in "" if is_token else run:
            pending += character
            is_new = pending.replace(" ", "▁") not in taken and pending not in controls
            if len(pending) >= _PIECE_CHARS and is_new:
                taken.add(pending.replace(" ", "▁"))
                chain, pending = [*chain, pending], ""
        if is_token:
            chain, pending = [*_with_rest(chain, pending, controls, taken), run], ""
            taken.add(run)
    return _with_rest(chain, pending, controls, taken)


def _with_rest(chain, rest, controls, taken):
    # A piece of one character would also be used in prompts.
    while (
        (len(rest) == 1 or rest.replace(" ", "▁") in taken) and chain and chain[-1] not in controls
    ):
        chain, rest = chain[:-1], chain[-1] + rest
    assert rest.replace(" ", "▁") not in taken, f"{rest!r} cannot be a token of its own"
    taken.update([rest.replace(" ", "▁")] * bool(rest))
    return [*chain, rest] if rest else chain
