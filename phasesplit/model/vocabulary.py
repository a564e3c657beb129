"""A model's tokens as bytes, in the form that grammars are matched against."""

import contextlib
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from phasesplit.model.config import read_config, read_generation_defaults

_LIMITS = LLParserLimits(verbose_errors=False)


def load_vocabulary(folder: Path) -> LLTokenizer | None:
    """None if the model cannot follow a grammar. This holds the GIL, so do it at start-up."""
    size, path = read_config(folder).vocab_size, folder / "tokenizer.json"
    eos_ids = sorted(
        id_ for id_ in read_generation_defaults(folder).eos_token_ids if 0 <= id_ < size
    )
    # None is the tokenizer's own size. Gemma 3 1B's has an image token that the model lacks.
    for tokens in (size, None) if eos_ids else ():
        with contextlib.suppress(OSError, ValueError):
            return LLTokenizer(path.read_text("utf-8"), tokens, eos_ids)
    return None


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """May take seconds, without the GIL. A fault shows in the matcher's `get_error`."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
