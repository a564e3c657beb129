"""Turns text and conversations into token ids."""

import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from phasesplit.core.errors import InvalidRequest, StartupError
from phasesplit.core.images import Tile
from phasesplit.model.source import TOKENIZER_FILES, read_json
from phasesplit.model.vision_config import VisionConfig
from router.inputs.images import ImageLayout
from router.inputs.tools import with_tools_as_text
from router.limits import MAX_MESSAGES

_SLICE_CHARS = 1 << 15
_TOKENS_PER_CUT = 16
"""Cutting a text in two adds at most about this many tokens."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """Each `content` is a string or, with images, a list of strings and image files."""
    tools: list[dict[str, Any]] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def image_files(self) -> list[bytes]:
        contents = (each["content"] for each in self.messages if isinstance(each["content"], list))
        return [part for content in contents for part in content if isinstance(part, bytes)]


class Encoded(NamedTuple):
    token_ids: list[int]
    tiles: Sequence[Tile] = ()
    image_files: Sequence[bytes] = ()


Prompt = str | Sequence[int] | Conversation


def content_of(role: str, parts: list[str | bytes]) -> str | list[str | bytes]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts) and role != "user":
        raise InvalidRequest(f"Only a user's message may have images, and not {role[:100]!r}.")
    return parts if len(texts) < len(parts) else "\n".join(texts)


def check_message_count(count: int) -> None:
    if not 1 <= count <= MAX_MESSAGES:
        raise InvalidRequest(f"There are {count} messages. Send 1 to {MAX_MESSAGES}.")


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """Keep transformers from importing torch, which costs seconds and hundreds of megabytes.

    transformers remembers that torch was missing, so this process cannot load its models
    afterwards.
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

    def __init__(self, folder: Path, vision: VisionConfig | None) -> None:
        try:
            with _torch_hidden():
                from transformers import AutoTokenizer  # Slow, and not every model has one.

                self._templates = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                self.tokenizer: Tokenizer = self._templates.backend_tokenizer
                self._images = vision and ImageLayout(folder, vision, self.tokenizer)
            if vision and (path := folder / "chat_template.json").exists():
                self._templates.chat_template = read_json(path)["chat_template"]
        except Exception as error:  # transformers and tokenizers raise many kinds, even this one.
            cause = " ".join(str(error).split())[:300]
            what = "tokenizer or the image processor" if vision else "tokenizer"
            raise StartupError(f"Cannot load the {what} in {folder}: {cause}") from None
        # Callers may not set these template variables: transformers would take them as its own
        # arguments, and one of them replaces the template.
        self._reserved = {
            "messages",
            *inspect.signature(self._templates.apply_chat_template).parameters,
        }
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

    def encode_conversation(self, conversation: Conversation, limit_tokens: int) -> Encoded:
        if (files := conversation.image_files) and not self._images:
            raise InvalidRequest("This model takes no images, only text.")
        if reserved := sorted(self._reserved & conversation.template_arguments.keys()):
            raise InvalidRequest(f"chat_template_kwargs cannot set {reserved[0]}.")
        if not self._templates.chat_template:
            raise InvalidRequest("This model has no chat template. Send text, not messages.")
        turns, tools = conversation.messages, conversation.tools
        check_message_count(len(turns))
        if not all(turn["role"] for turn in turns):
            raise InvalidRequest('Every message needs a role, such as "user".')
        if "tools" not in str(self._templates.chat_template):
            turns, tools = with_tools_as_text(turns, tools), None
        if self._images:  # Some of these models' templates know content only as parts.
            turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
        try:
            text = self._templates.apply_chat_template(
                turns,
                tools,
                tokenize=False,
                add_generation_prompt=True,
                **conversation.template_arguments,
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and its input can break it anyhow.
            raise InvalidRequest(f"The chat template refused: {str(error)[:300]}") from None
        # The template writes its own special tokens.
        if not (files and self._images):
            return Encoded(self._encode(text, limit_tokens, add_special_tokens=False))
        text, counts = self._images.expand(text, files)
        token_ids = self._encode(text, limit_tokens, add_special_tokens=False)
        return Encoded(token_ids, self._images.tiles(token_ids, files, counts), files)

    def _encode(self, text: str, limit_tokens: int, add_special_tokens: bool) -> list[int]:
        if len(text) > limit_tokens * self._longest_token_chars:
            raise InvalidRequest(
                f"The prompt has {len(text)} characters, "
                f"which cannot fit the limit of {limit_tokens} tokens."
            )
        # Tokenizing takes hundreds of bytes for each token, so first count a long text in slices.
        if len(text.encode()) > max(2 * limit_tokens, _SLICE_CHARS):
            self._refuse_if_too_long(text, limit_tokens)
        return self._tokenize(text, add_special_tokens)

    def _refuse_if_too_long(self, text: str, limit_tokens: int) -> None:
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            piece = text[start : start + _SLICE_CHARS]
            tokens += len(self._tokenize(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if tokens > limit_tokens:
                raise InvalidRequest(
                    f"The prompt has {len(text)} characters, and the first {start + len(piece)} "
                    f"already exceed the limit of {limit_tokens} tokens."
                )

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


def _as_parts(content: str | list[str | bytes]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in ([content] if isinstance(content, str) else content)
    ]


def load_encoder(folder: Path, vision: VisionConfig | None) -> PromptEncoder | None:
    """Without a tokenizer, a model is served on token ids alone."""
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return PromptEncoder(folder, vision)
    return None
