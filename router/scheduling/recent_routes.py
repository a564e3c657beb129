"""How far the router has been splitting requests, and why, for `status` and the live page."""

import math

from router.scheduling.placement import Reason

_WINDOW_S = 10.0
_MIN_TOKENS = 0.5
_MIN_SHOWN_SHARE = 0.005
_CAUSES = {
    Reason.PREFILL_BEHIND: "were prefilled on decode workers, to protect the TTFT",
    Reason.DECODE_BEHIND: "were decoded on prefill workers, as the decode pool was full or slow",
    Reason.HISTORY: "ran on the decode worker that had their conversation cached",
    Reason.MIXED: "ran on mixed workers",
    Reason.POOL_EMPTY: "ran in one pool, as the other had no worker",
    Reason.NO_KV_TRANSFER: "ran on one worker, as KV transfers were failing",
}


class RecentRoutes:
    """The prompt tokens that have been placed for each reason. They fade over the window."""

    def __init__(self, now_s: float) -> None:
        self._tokens = dict.fromkeys((Reason.SPLIT, *_CAUSES), 0.0)
        self._ticked_s = now_s

    def add(self, reason: Reason, prompt_tokens: int) -> None:
        """A migration or a request for one token is not counted, since it has only one phase."""
        if reason in self._tokens:
            self._tokens[reason] += prompt_tokens

    def tick(self, now_s: float) -> None:
        kept, self._ticked_s = math.exp((self._ticked_s - now_s) / _WINDOW_S), now_s
        self._tokens = {reason: tokens * kept for reason, tokens in self._tokens.items()}

    def share(self, reason: Reason) -> float:
        total = sum(self._tokens.values())
        return self._tokens[reason] / total if total >= _MIN_TOKENS else 0.0

    def summary(self) -> str:
        """A sentence for people, or nothing if there has been no recent request."""
        shares = {reason: self.share(reason) for reason in self._tokens}
        if not any(shares.values()):
            return ""
        parts = [f"{shares[Reason.SPLIT]:.0%} of recent prompt tokens were split"]
        for reason in sorted(_CAUSES, key=shares.__getitem__, reverse=True):
            if shares[reason] >= _MIN_SHOWN_SHARE:
                parts.append(f"{shares[reason]:.0%} {_CAUSES[reason]}")
        return "; ".join(parts) + "."
