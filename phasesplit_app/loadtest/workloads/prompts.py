"""Makes up prompts that share exactly what the workload says they share."""

import hashlib
import secrets

import numpy as np

from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload

DEFAULT_VOCAB_SIZE = 32_000

# After a space, each is one token in the usual vocabularies.
_WORDS = (  # noqa: SIM905
    "time year day way man thing world life hand part child eye place work week case point number "
    "group problem fact water room mother area money story month right study book job word side "
    "kind head house service friend father power hour game line end member law car city name team "
    "idea body back face level office door health person art war history"
).split()


class PromptGenerator:
    """Each instance has a random salt, so no run finds another's prompts in a server's cache."""

    def __init__(self, workload: Workload, vocab_size: int | None) -> None:
        """With no `vocab_size`, made-up prompts are words and not token ids."""
        self._workload = workload
        self._vocab_size = vocab_size
        self._salt = secrets.token_hex(16)

    def make(self, index: int, item: RequestSpec) -> Prompt | Messages:
        if item.prompt is not None:
            tag = " ".join(_as_words(self._random(f"tag {item.repeat}", 4))) + "\n"
            if isinstance(item.prompt, str):
                return tag + item.prompt
            first, *others = item.prompt
            return [{**first, "content": tag + first["content"]}, *others]
        if self._vocab_size is None:
            return " ".join(_as_words(self._prompt_bytes(index, item)))
        return self.token_ids(index, item)

    def token_ids(self, index: int, item: RequestSpec) -> list[int]:
        vocab_size = self._vocab_size or DEFAULT_VOCAB_SIZE
        # Special tokens lie at either end of a vocabulary.
        lowest, span = vocab_size // 32, max(1, vocab_size * 29 // 32)
        words = np.frombuffer(self._prompt_bytes(index, item), np.uint32)
        token_ids: list[int] = (words % span + lowest).tolist()
        return token_ids

    def _prompt_bytes(self, index: int, item: RequestSpec) -> bytes:
        lengths = self._workload.block_lengths(item)
        blocks = zip(item.prefix_blocks, lengths, strict=True)
        data = b"".join(
            self._random(f"block {item.repeat} {block}", size) for block, size in blocks
        )
        return data + self._random(f"own {index}", item.prompt_tokens - sum(lengths))

    def _random(self, key: str, tokens: int) -> bytes:
        """Four bytes a token. A shorter draw under one key is the start of a longer one."""
        return hashlib.shake_128(f"{self._salt} {key}".encode()).digest(4 * tokens)


def _as_words(data: bytes) -> list[str]:
    return [_WORDS[byte % len(_WORDS)] for byte in data[::4]]
