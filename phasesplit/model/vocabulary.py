"""Loads the tokenizer for llguidance, and compiles grammars for structured output."""

import contextlib
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from phasesplit.model.config import read_config, read_generation_defaults

_LIMITS = LLParserLimits(verbose_errors=False)


def load_vocabulary(folder: Path) -> LLTokenizer | None:
    """Return None if the model lacks what grammars need: a tokenizer.json and an EOS token.

    Loading holds the GIL, so call this at start-up.
    """
    size, path = read_config(folder).vocab_size, folder / "tokenizer.json"
    eos_ids = sorted(
        id_ for id_ in read_generation_defaults(folder).eos_token_ids if 0 <= id_ < size
    )
    # Try the model's vocabulary size, and then the tokenizer's own (None). The tokenizer may be
    # larger: Gemma 3 1B's has an image token that the model lacks.
    for tokens in (size, None) if eos_ids else ():
        with contextlib.suppress(OSError, ValueError):
            return LLTokenizer(path.read_text("utf-8"), tokens, eos_ids)
    return None


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar. This may take seconds, and releases the GIL.

    An invalid grammar does not raise: check the matcher's `get_error`.
    """
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
