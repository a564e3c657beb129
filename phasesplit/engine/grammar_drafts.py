"""Drafts for a sequence with a grammar, with the mask that each drafted position needs.

There are three sources, and the likeliest is used. Where the grammar forces a text, such as a JSON
key, the draft is its longest token. Where the reply has met the same mask before, it is the token
that was chosen then. Otherwise it is the proposer's guess, if the grammar allows that.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from llguidance import LLMatcher, LLTokenizer

from phasesplit.engine.scheduling.speculation.draft import Draft

_MAX_DRAFTING_S = 0.0015
"""A sequence whose mask is late misses a step, so a slow grammar gets a short draft."""
_MAX_REMEMBERED_MASKS = 256
_RECENT_CHOICES = 8
_MAX_SPELLINGS = 32
"""A mask that allows more tokens than this is no forced text."""
_LONGEST_SPELLING_PROBABILITY = 0.85


class DraftRequest(NamedTuple):
    guess: Draft
    """From the sequence's proposer, which does not know the grammar."""
    max_tokens: int
    min_probability: float


class _Choice(NamedTuple):
    """The token that was last chosen under a mask, and the chance that the next choice is alike."""

    token_id: int
    probability: float = 0.6
    times_seen: int = 2


class GrammarDrafter:
    """One sequence's. Its methods run on a grammar thread."""

    def __init__(self, vocabulary: LLTokenizer, stop_token_ids: frozenset[int]) -> None:
        self._vocabulary, self._stop_token_ids = vocabulary, stop_token_ids
        self._choices: dict[int, _Choice] = {}
        """By the mask's hash."""
        self._mask_hashes: list[int] = []
        """Those of the last draft's positions."""

    def observe(self, new_ids: Sequence[int]) -> None:
        """Record the tokens that were sampled since the last draft."""
        for mask_hash, token_id in zip(self._mask_hashes, new_ids, strict=False):
            choice = _Choice(token_id)
            if last := self._choices.pop(mask_hash, None):
                count = min(last.times_seen + 1, _RECENT_CHOICES)
                change = ((token_id == last.token_id) - last.probability) / count
                choice = _Choice(token_id, last.probability + change, count)
            self._choices[mask_hash] = choice
        while len(self._choices) > _MAX_REMEMBERED_MASKS:
            del self._choices[next(iter(self._choices))]
        self._mask_hashes = []

    def draft(self, matcher: LLMatcher, mask: bytes, request: DraftRequest) -> Draft:
        """`mask` is the matcher's current one. The matcher is left as it was, or in error."""
        token_ids: list[int] = []
        probabilities, masks, probability = [], [], 1.0
        deadline_s = time.thread_time() + _MAX_DRAFTING_S
        self._mask_hashes = [xxhash.xxh3_64_intdigest(mask)]
        while len(token_ids) < request.max_tokens and time.thread_time() < deadline_s:
            token_id, chance = self._likeliest(mask, token_ids, request.guess)
            probability *= chance
            if probability < request.min_probability or token_id in self._stop_token_ids:
                break
            matcher.consume_token(token_id)
            mask = matcher.compute_bitmask()
            token_ids.append(token_id)
            probabilities.append(probability)
            masks.append(mask)
            self._mask_hashes.append(xxhash.xxh3_64_intdigest(mask))
        if token_ids:
            matcher.rollback(len(token_ids))
            # llguidance keeps its last mask through a rollback, and would return it for another
            # token that reaches the same lexer state. This replaces it.
            matcher.compute_bitmask()
        return Draft(token_ids, probabilities, masks)

    def _likeliest(self, mask: bytes, drafted: list[int], guess: Draft) -> tuple[int, float]:
        """Return an allowed token, and its chance given that the drafted ones are right."""
        if (mask_hash := self._mask_hashes[-1]) not in self._choices and (
            forced := self._forced(mask)
        ):
            self._choices[mask_hash] = forced
        token_id, chance, _ = self._choices.get(mask_hash, _Choice(0, 0.0))
        index = len(drafted)
        if index < len(guess.token_ids) and list(guess.token_ids[:index]) == drafted:
            guessed_id, chances = guess.token_ids[index], [1.0, *guess.probabilities]
            is_allowed = mask[guessed_id // 8] >> guessed_id % 8 & 1
            if is_allowed and chances[index + 1] / chances[index] > chance:
                return guessed_id, chances[index + 1] / chances[index]
        return token_id, chance

    def _forced(self, mask: bytes) -> _Choice | None:
        """The longest allowed token, if all the others are its prefixes."""
        packed = np.frombuffer(mask, np.uint8)
        if not 0 < np.count_nonzero(packed) <= _MAX_SPELLINGS:
            return None
        allowed = [
            8 * i + b for i in packed.nonzero()[0].tolist() for b in range(8) if mask[i] >> b & 1
        ]
        texts = {token_id: self._vocabulary.decode_bytes([token_id]) for token_id in allowed}
        longest = max(reversed(allowed), key=lambda token_id: len(texts[token_id]))
        if not all(map(texts[longest].startswith, texts.values())):
            return None
        return _Choice(longest, 1.0 if len(allowed) == 1 else _LONGEST_SPELLING_PROBABILITY)
