"""Turns text and conversations into token ids."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer

from phasesplit.core.errors import InvalidRequest, StartupError
from phasesplit.model.source import TOKENIZER_FILES
from router.tool_prompts import spelled_out

MAX_MESSAGES = 10_000


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


Prompt = str | Sequence[int] | Conversation


def check_message_count(count: int) -> None:
    if not 1 <= count <= MAX_MESSAGES:
        raise InvalidRequest(f"There are {count} messages. Send 1 to {MAX_MESSAGES}.")


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers imports torch if it can, at a cost of seconds and hundreds of megabytes.

    It remembers the answer, so this process can load none of its models afterwards.
    """
    if "torch" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


class PromptEncoder:
    """Safe to call from several threads, and tokenizing releases the GIL."""

    def __init__(self, folder: Path) -> None:
        try:
            with _torch_hidden():
                from transformers import AutoTokenizer  # Slow, and not every model has one.

                self._templates = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer: Tokenizer = self._templates.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many kinds, even this one.
            cause = " ".join(str(error).split())[:300]
            raise StartupError(f"Cannot load the tokenizer in {folder}: {cause}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    def encode_text(
        self, text: str, limit_tokens: int, add_special_tokens: bool = True
    ) -> list[int]:
        token_ids = self._encode(text, limit_tokens, add_special_tokens)
        # A caller who rendered the template has written BOS already.
        doubled = token_ids[:2] == [self._templates.bos_token_id] * 2
        return token_ids[1:] if doubled and add_special_tokens else token_ids

    def encode_conversation(self, conversation: Conversation, limit_tokens: int) -> list[int]:
        if not self._templates.chat_template:
            raise InvalidRequest("This model has no chat template. Send text, not messages.")
        turns, tools = conversation.messages, conversation.tools
        check_message_count(len(turns))
        if not all(turn["role"] for turn in turns):
            raise InvalidRequest('Every message needs a role, such as "user".')
        if "tools" not in str(self._templates.chat_template):
            turns, tools = spelled_out(turns, tools), None
        try:
            text = self._templates.apply_chat_template(
                turns, tools, tokenize=False, add_generation_prompt=True
            )
        except (jinja2.TemplateError, ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(f"The chat template refused: {str(error)[:300]}") from None
        # The template writes its own special tokens.
        return self._encode(text, limit_tokens, add_special_tokens=False)

    def _encode(self, text: str, limit_tokens: int, add_special_tokens: bool) -> list[int]:
        if len(text) > limit_tokens * self._longest_token_chars:
            raise InvalidRequest(
                f"The prompt has {len(text)} characters, "
                f"which cannot fit the limit of {limit_tokens} tokens."
            )
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


def load_encoder(folder: Path) -> PromptEncoder | None:
    """Without a tokenizer, a model is served on token ids alone."""
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return PromptEncoder(folder)
    return None
