"""Charges one call to its key's rate limits, and reports them in OpenAI's headers."""

import asyncio
import math
from collections.abc import Sequence
from functools import partial

from phasesplit.core.errors import RateLimited
from phasesplit.rpc.key_list import KeySettings
from router.rate_limits import WINDOW_S, Balance, RateLimits
from router.scheduling.request import Request


class CallQuota:
    """The request is charged before its body is parsed, and its tokens before it is queued."""

    def __init__(self, key: KeySettings, rate_limits: RateLimits) -> None:
        self.headers: dict[str, str] = {}
        """For the response, as of the latest charge."""
        self._key = key
        self._rate_limits = rate_limits
        self._reserved_tokens = 0

    async def charge_request(self) -> None:
        if self._key.rpm:
            await self._charge(1, 0)

    async def reserve_tokens(self, requests: Sequence[Request]) -> None:
        """Charge each prompt once, and each choice's `max_tokens` if the caller gave one."""
        if not self._key.tpm:
            return
        tokens = sum(len(each.prompt_ids) for each in requests if each.first_choice is None)
        for each in requests:
            # Without a resumed reply's earlier tokens, it reserves no more than it did at first.
            tokens += 0 if each.is_open_ended else each.sampling.max_tokens - len(each.resumed_ids)
        charging = asyncio.ensure_future(self._charge(0, tokens))
        try:
            await asyncio.shield(charging)
        except asyncio.CancelledError:  # The scheduler may charge it all the same.
            charging.add_done_callback(partial(self._refund, tokens))
            raise
        self._reserved_tokens = tokens

    def settle(self, used_tokens: int) -> None:
        """Replace the reservation with what the call really used."""
        if self._reserved_tokens:
            self._rate_limits.adjust(self._key.name, used_tokens - self._reserved_tokens)

    def _refund(self, tokens: int, charging: asyncio.Future[None]) -> None:
        if not (charging.cancelled() or charging.exception()):
            self._rate_limits.adjust(self._key.name, -tokens)

    async def _charge(self, requests: int, tokens: int) -> None:
        key = self._key
        balance = await self._rate_limits.charge(key, requests, tokens)
        for unit, limit, used in (
            ("requests", key.rpm, balance.used_requests),
            ("tokens", key.tpm, balance.used_tokens),
        ):
            if limit:
                self.headers[f"x-ratelimit-limit-{unit}"] = str(limit)
                self.headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(limit - used)))
                self.headers[f"x-ratelimit-reset-{unit}"] = format_duration(used / limit * WINDOW_S)
        if not balance.is_accepted:
            raise self._refusal(balance, tokens)

    def _refusal(self, balance: Balance, tokens: int) -> RateLimited:
        key = self._key
        if tokens > key.tpm:
            self.headers["x-should-retry"] = "false"  # OpenAI's clients obey this.
            return RateLimited(
                f"The request is too large for the key {key.name}: its prompt and max_tokens come "
                f"to {tokens} tokens, and the limit is {key.tpm} tokens per minute."
            )
        # The next try must fit both limits, whichever of them refused this one.
        needs = ((balance.used_requests + 1, key.rpm), (balance.used_tokens + tokens, key.tpm))
        wait_s = max((needed - limit) / limit * WINDOW_S for needed, limit in needs if limit)
        self.headers["retry-after"] = str(math.ceil(wait_s))
        self.headers["retry-after-ms"] = str(math.ceil(wait_s * 1000))
        reached = f"{key.rpm} requests per minute"
        if tokens:
            reached = f"{key.tpm} tokens per minute, and the request needs {tokens}"
        return RateLimited(
            f"Rate limit reached for the key {key.name}: the limit is {reached}. "
            f"Try again in {format_duration(wait_s)}."
        )


def format_duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s or 6m0s."""
    if (milliseconds := math.ceil(seconds * 1000)) < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"
