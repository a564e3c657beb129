"""Drafts by suffix matching, also known as prompt lookup or n-gram speculation.

It finds the longest suffix of the sequence that occurs earlier in it, and proposes what followed.
"""

from array import array

from phasesplit.engine.scheduling.speculation.draft import Draft

_MIN_MATCH_TOKENS, _MAX_MATCH_TOKENS = 2, 16
_PRIOR_ACCEPTANCE = (0.3, 0.5, 0.7, 0.9)
"""The chance that a match continues, if it has 2 to 3, 4 to 7, 8 to 15, or 16 or more tokens."""
_PRIOR_TOKENS = 4
"""The prior counts as this many observed tokens."""
_RECENT_TOKENS = 48
"""Acceptance is averaged over about this many tokens."""
_SEARCHED_TOKENS_PER_STEP = 4096
"""A search reads the whole sequence, so a longer one is searched less often."""
_MAX_SEARCH_ROUNDS = 24


class SuffixProposer:
    """It checks every prediction against the real token, whether or not it was sent as a draft.

    So a stream whose drafts would fail pays nothing to learn that, and one that begins to copy
    is noticed within a few tokens.
    """

    def __init__(self) -> None:
        self._source = 0
        """The index of the token that followed the match, which predicts the next. 0 if none."""
        self._match_tokens = 0
        self._seen_tokens = 0
        self._next_search_length = 0
        self._acceptance = list(_PRIOR_ACCEPTANCE)
        self._observed_tokens = [_PRIOR_TOKENS] * len(_PRIOR_ACCEPTANCE)

    def propose(self, token_ids: "array[int]", max_tokens: int, min_probability: float) -> Draft:
        self._follow_match(token_ids)
        length = self._seen_tokens = len(token_ids)
        if not self._source and length >= self._next_search_length:
            self._source, self._match_tokens = _longest_match(token_ids)
            self._next_search_length = length + 1 + length // _SEARCHED_TOKENS_PER_STEP
        drafted, probabilities, probability = [], [], 1.0
        for index in range(max_tokens if self._source else 0):
            probability *= self._acceptance[_bucket(self._match_tokens + index)]
            if probability < min_probability:
                break
            # A copy that reaches the end of the sequence goes on into its own draft.
            drafted.append(token_ids[self._source + index % (length - self._source)])
            probabilities.append(probability)
        return Draft(drafted, probabilities)

    def _follow_match(self, token_ids: "array[int]") -> None:
        """Extend the match over the new tokens, and learn from each."""
        for index in range(self._seen_tokens, len(token_ids)):
            if not self._source:
                return
            is_right, bucket = (
                token_ids[index] == token_ids[self._source],
                _bucket(self._match_tokens),
            )
            count = self._observed_tokens[bucket] = min(
                self._observed_tokens[bucket] + 1, _RECENT_TOKENS
            )
            self._acceptance[bucket] += (is_right - self._acceptance[bucket]) / count
            self._source = self._source + 1 if is_right else 0
            self._match_tokens += 1


def _bucket(match_tokens: int) -> int:
    return min(match_tokens, _MAX_MATCH_TOKENS).bit_length() - 2


def _longest_match(token_ids: "array[int]") -> tuple[int, int]:
    """Return the end and the length of the latest of the longest matches, or (0, 0)."""
    data, size = token_ids.tobytes(), token_ids.itemsize
    best, tokens, limit = (0, 0), _MIN_MATCH_TOKENS, len(data) - size
    # A longer match cannot end later than a shorter one, so all rounds read the data once in all.
    for _ in range(_MAX_SEARCH_ROUNDS):
        if tokens > _MAX_MATCH_TOKENS or (at := data.rfind(data[-tokens * size :], 0, limit)) < 0:
            break
        limit = at + tokens * size
        if at % size:  # These bytes straddle tokens.
            limit -= 1
        else:
            best, tokens = (limit // size, tokens), tokens + 1
    return best
