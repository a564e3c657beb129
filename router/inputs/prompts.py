"""Turns text and conversations into token ids."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from phasesplit.core.errors import ContextLengthExceeded, InvalidRequest, StartupError
from phasesplit.core.images import Tile
from phasesplit.model.source import GGUF_LINK, TOKENIZER_FILES, read_json
from phasesplit.model.vision_config import VisionConfig
from router.inputs.chat.conversation import Conversation
from router.inputs.chat.template import ChatTemplate
from router.inputs.images import ImageLayout
from router.reply_formats import ReplyStart

_SLICE_CHARS = 1 << 15
_TOKENS_PER_CUT = 16
"""Cutting a text in two adds at most about this many tokens."""


class Encoded(NamedTuple):
    token_ids: list[int]
    tiles: Sequence[Tile] = ()
    image_files: Sequence[bytes] = ()
    reply_start: ReplyStart = ReplyStart.IN_CONTENT


Prompt = str | Sequence[int] | Conversation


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

    def __init__(self, folder: Path, vision: VisionConfig | None, chat_template: str = "") -> None:
        """`chat_template` is the source of a template to use instead of the model's."""
        try:
            with _torch_hidden():
                loaded = _load_tokenizer(folder)
                self.tokenizer: Tokenizer = loaded.backend_tokenizer
                self._images = vision and ImageLayout(folder, vision, self.tokenizer)
            if vision and (path := folder / "chat_template.json").exists():
                loaded.chat_template = read_json(path)["chat_template"]
        except Exception as error:  # transformers and tokenizers raise many kinds, even this one.
            cause = _missing_converter(folder) or " ".join(str(error).split())[:300]
            what = "tokenizer or the image processor" if vision else "tokenizer"
            raise StartupError(f"Cannot load the {what} in {folder}: {cause}") from None
        loaded.chat_template = chat_template or loaded.chat_template
        self.template = ChatTemplate(loaded, bool(vision)) if loaded.chat_template else None
        if chat_template and self.template:
            self.template.check_syntax()
        self._bos_token_id = loaded.bos_token_id
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_tokens = {id_: each.content for id_, each in added.items() if each.special}
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    def encode_text(
        self, text: str, limit_tokens: int, add_special_tokens: bool = True
    ) -> list[int]:
        token_ids = self._encode(text, limit_tokens, add_special_tokens)
        # A caller who rendered the template has written BOS already.
        doubled = token_ids[:2] == [self._bos_token_id] * 2
        return token_ids[1:] if doubled and add_special_tokens else token_ids

    def encode_conversation(self, conversation: Conversation, limit_tokens: int) -> Encoded:
        if (files := conversation.image_files) and not self._images:
            raise InvalidRequest("This model takes no images, only text.")
        if not self.template:
            raise InvalidRequest(
                "This model has no chat template. Send text, or start it with --chat-template."
            )
        text, start = self.template.render(conversation)
        # The template writes its own special tokens.
        if not (files and self._images):
            token_ids = self._encode(text, limit_tokens, add_special_tokens=False)
            return Encoded(token_ids, reply_start=start)
        text, counts = self._images.expand(text, files)
        token_ids = self._encode(text, limit_tokens, add_special_tokens=False)
        return Encoded(token_ids, self._images.tiles(token_ids, files, counts), files, start)

    def _encode(self, text: str, limit_tokens: int, add_special_tokens: bool) -> list[int]:
        if len(text) > limit_tokens * self._longest_token_chars:
            raise ContextLengthExceeded(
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
                raise ContextLengthExceeded(
                    f"The prompt has {len(text)} characters, and the first {start + len(piece)} "
                    f"already exceed the limit of {limit_tokens} tokens."
                )

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


def load_encoder(
    folder: Path, vision: VisionConfig | None, chat_template: str = ""
) -> PromptEncoder | None:
    """Without a tokenizer, a model is served on token ids alone."""
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return PromptEncoder(folder, vision, chat_template)
    if chat_template:
        raise StartupError(f"--chat-template needs a tokenizer, and {folder} has none.")
    return None


def _load_tokenizer(folder: Path) -> Any:
    import transformers  # Slow, and not every model has a tokenizer.

    if (folder / GGUF_LINK).is_symlink():
        # For some model types, AutoTokenizer would replace the file's rules with the type's own.
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    # With mistral-common installed, transformers would prefer that to tokenizer.json, and it has
    # neither a chat template nor a streaming decoder.
    return transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False
    )


def _missing_converter(folder: Path) -> str:
    """Why a folder without tokenizer.json failed to load. transformers' message does not say."""
    if (folder / "tokenizer.json").exists():
        return ""
    if (folder / "tokenizer.model").exists() and not find_spec("sentencepiece"):
        return (
            "it has tokenizer.model but no tokenizer.json, and converting it needs sentencepiece. "
            "Run `pip install sentencepiece`."
        )
    if (folder / "tekken.json").exists():
        return "it has tekken.json but no tokenizer.json. Use a copy in transformers' format."
    return ""
