"""The router's workers: who is listed, who may join, and who is leaving."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.events import Command
from phasesplit.core.fingerprint import Fingerprint, differences, digest
from phasesplit.v1 import worker_pb2
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES
from router.settings import RouterSettings
from router.workers.connection import Link
from router.workers.spec import Listing, missing_phase

DRAIN_GRACE_S = 30.0


class Membership:
    def __init__(self, model: Fingerprint, settings: RouterSettings) -> None:
        self.links: dict[str, Link] = {}
        self.max_model_len = 0
        self.model_digest = ""
        # A random start keeps a restarted router's attempts apart from its predecessor's.
        self.dispatcher = Dispatcher(
            POLICIES[settings.policy],
            self._send,
            time.monotonic,
            secrets.randbits(62),
            settings.max_queued,
            settings.objective,
        )
        self._model = model
        self._first_worker: Fingerprint = {}
        self._access = settings.workers

    async def update(self, listings: Sequence[Listing]) -> None:
        """Make the workers exactly these. One with a new address gets a new link."""
        addresses = {listing.name: listing.address for listing in listings}
        for name, link in list(self.links.items()):
            if addresses.get(name) != link.listing.address:
                await link.close()
                if name not in addresses:
                    del self.links[name]
        for listing in listings:
            known = self.links.get(listing.name)
            if known and known.listing.address == listing.address:
                if known.listing.leaving and not listing.leaving:
                    known.drain(None)
                known.listing = listing
            else:
                link = Link(listing, self.dispatcher, self._access, self._objection_to)
                self.links[listing.name] = link

    def drain(self, name: str, grace_s: float | None) -> Link:
        """Begin to drain a worker, or with None, put it back to work."""
        link = self.links.get(name)
        if link is None:
            raise InvalidRequest(
                f"There is no worker {name[:100]!r}. `phasesplit status` lists them."
            )
        if grace_s is not None and not link.load:
            raise InvalidRequest(f"{name} is {link.state}, and has nothing to drain.")
        if grace_s is not None and not self._can_spare(link, self.dispatcher.ledger.borrows):
            raise InvalidRequest(f"No other worker could take over from {name}. Add one first.")
        link.drain(None if grace_s is None else time.monotonic() + grace_s)
        return link

    def tick(self) -> None:
        for name, link in self.links.items():
            if link.listing.leaving and link.state == "ready" and self._can_spare(link, False):
                self.drain(name, DRAIN_GRACE_S)
            if link.load and link.evict_at_s is not None and time.monotonic() >= link.evict_at_s:
                self.dispatcher.evict(link.load)
        self.dispatcher.tick()

    def _can_spare(self, link: Link, one_pool_will_do: bool) -> bool:
        others = [
            each for each in self.links.values() if each is not link and each.state == "ready"
        ]
        has_both = missing_phase(Counter(each.listing.role for each in others)) is None
        return has_both or (one_pool_will_do and bool(others))

    def _send(self, name: str, command: Command) -> None:
        self.links[name].send(command)

    def _objection_to(self, hello: worker_pb2.Hello) -> str:
        if mismatch := differences(self._model, hello.fingerprint):
            return f"its model is not the router's: {mismatch}"
        # The first worker settles what the router's config cannot: weights, dtype and length.
        if mismatch := differences(self._first_worker, hello.fingerprint):
            return f"it differs from the other workers: {mismatch}"
        self._first_worker, self.max_model_len = dict(hello.fingerprint), hello.max_model_len
        self.model_digest = digest(self._first_worker)
        return ""
