"""A draft, and the interface of whatever proposes one."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

MAX_DRAFT_TOKENS = 15
"""With the token before it, a draft fills at most one KV block."""


class Draft(NamedTuple):
    """A guess at a sequence's next tokens. A wrong one costs time, and changes no result."""

    token_ids: Sequence[int] = ()
    probabilities: Sequence[float] = ()
    """For each token, the estimated chance that it and all those before it are accepted."""
    masks: Sequence[bytes] = ()
    """With a grammar: the mask that follows each token."""

    def first(self, tokens: int) -> "Draft":
        return Draft(self.token_ids[:tokens], self.probabilities[:tokens], self.masks[:tokens])


NO_DRAFT = Draft()


class Proposer(Protocol):
    """Drafts for one sequence, and sees no other. A draft head would implement this."""

    def propose(self, token_ids: "array[int]", max_tokens: int, min_probability: float) -> Draft:
        """Guess what follows `token_ids`, which only grow from one call to the next."""
