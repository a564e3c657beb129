"""The values that go into the model runner for one step, and those that come out.

The scheduler makes the inputs and commits the output, so the runner never touches a `Sequence`.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from phasesplit.core.images import Tile
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.sampling import SampledToken, SamplingParams

MAX_SEQUENCES = 256
"""The most sequences that a worker holds at once, as vLLM's `max_num_seqs`."""


class SamplingRow(NamedTuple):
    """What the sampler needs to choose one sequence's next token."""

    sampling: SamplingParams
    position: int
    """The position of the token to choose, counted from the end of the prompt."""
    prompt_tokens: int
    token_ids: Sequence[int]
    """The sequence's tokens, for penalties. The last is missing if it is still on the device.

    They are not copied. Tokens are only ever appended, and the sampler reads a fixed length.
    """
    token_mask: bytes = b""
    """One bit for each token that the grammar allows. Empty without a grammar."""
    sequence_id: int = 0
    draft_tokens: int = 0
    """How many of the tokens before this position are drafted, and may yet be rejected."""

    def earlier_ids(self) -> Sequence[int]:
        """All of the sequence's tokens but the last."""
        return self.token_ids[: self.prompt_tokens + self.position - 1]

    def uniform(self) -> float:
        """A random number in [0, 1) that depends only on the seed and the position.

        So a request that is resubmitted to another worker samples the same tokens there.
        """
        key = struct.pack("<qQ", self.sampling.seed, self.position)
        return (xxhash.xxh3_64_intdigest(key) >> 11) / 2**53


class ChunkInput(NamedTuple):
    """The positions [start, end) of one sequence, as the model runner sees them."""

    start: int
    end: int
    token_ids: Sequence[int]
    """Empty if the chunk's one token is still on the device, sampled by the previous step."""
    blocks: Sequence[int]
    """The block table, up to `end`: for every 16 tokens, a block of each layer group."""
    sequence_id: int = 0
    sampling_rows: Sequence[SamplingRow] = ()
    """One for each of the chunk's last positions that is sampled from. A draft makes several."""
    images: Sequence[tuple[Tile, Any]] = ()
    """Each image tile that overlaps the chunk, with its embeddings."""
    scored_ids: Sequence[int] = ()
    """For prompt logprobs: the prompt token that follows each position."""
    num_top_logprobs: int = 0
    """For prompt logprobs: how many of the likeliest tokens to return for each position."""
    state_slots: tuple[int, int] = (NO_BLOCK, NO_BLOCK)
    """For recurrent layers: the slots from which it reads its state, and to which it writes it."""


class StepOutput(NamedTuple):
    tokens: Sequence[SampledToken]
    """One for each of the chunks' sampling rows, in order."""
    prompt_scores: Mapping[int, bytes] = {}
    """Prompt logprobs by the chunk's index, in the format of `SampledToken.prompt_scores`."""
