"""Generates random prompts that share exactly the prefixes that the workload specifies."""

import hashlib
import secrets

import numpy as np

from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.loadtest.workloads.workload import RequestSpec, Workload

DEFAULT_VOCAB_SIZE = 32_000

# With a leading space, each of these words is one token in common vocabularies.
_WORDS = (  # noqa: SIM905
    "time year day way man thing world life hand part child eye place work week case point number "
    "group problem fact water room mother area money story month right study book job word side "
    "kind head house service friend father power hour game line end member law car city name team "
    "idea body back face level office door health person art war history"
).split()


class PromptGenerator:
    """Makes the prompts of one run.

    Each generator has a random salt, so a run never hits the prefix cache left by an earlier run.
    """

    def __init__(self, workload: Workload, vocab_size: int | None) -> None:
        """If `vocab_size` is None, synthetic prompts are words instead of token ids."""
        self._workload = workload
        self._vocab_size = vocab_size
        self._salt = secrets.token_hex(16)

    def make(self, index: int, item: RequestSpec) -> Prompt | Messages:
        """Return a synthetic prompt or, for a real one, its text behind a short salted tag."""
        if item.prompt is not None:
            tag = " ".join(_as_words(self._random(f"tag {item.repeat}", 4))) + "\n"
            if isinstance(item.prompt, str):
                return tag + item.prompt
            first, *others = item.prompt
            return [{**first, "content": tag + first["content"]}, *others]
        return self.words(index, item) if self._vocab_size is None else self.token_ids(index, item)

    def words(self, index: int, item: RequestSpec) -> str:
        return " ".join(_as_words(self._prompt_bytes(index, item)))

    def token_ids(self, index: int, item: RequestSpec) -> list[int]:
        vocab_size = self._vocab_size or DEFAULT_VOCAB_SIZE
        # Avoid both ends of the vocabulary, where the special tokens are.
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
        """Return four bytes per token. For one key, a short result is a prefix of a longer one."""
        return hashlib.shake_128(f"{self._salt} {key}".encode()).digest(4 * tokens)


def _as_words(data: bytes) -> list[str]:
    return [_WORDS[byte % len(_WORDS)] for byte in data[::4]]
