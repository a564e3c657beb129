"""What the router does for a caller, whichever front end the caller came through."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from phasesplit.core.errors import Unavailable
from phasesplit.v1.inference_pb2 import GenerateRequest, GenerateResponse, Started, StatusResponse
from router.generation import Generation
from router.membership import Membership
from router.policy import POLICIES
from router.settings import RouterSettings
from router.validation import Validator


class RouterService:
    def __init__(self, model: str, folder: Path, settings: RouterSettings) -> None:
        self._model = model
        self._validator = Validator(folder)
        self.membership = Membership(
            self._validator.config.fingerprint(),
            POLICIES[settings.policy],
            settings.max_queued,
            settings.workers,
        )
        self._dispatcher = self.membership.dispatcher

    @property
    def can_serve(self) -> bool:
        return self._dispatcher.ledger.capacity_tokens > 0

    async def generate(
        self, request: GenerateRequest, send: Callable[[GenerateResponse], Awaitable[object]]
    ) -> None:
        """Cancelling this stops the work."""
        dispatcher, encoder = self._dispatcher, self._validator.encoder
        if not dispatcher.peak_capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        dispatcher.check_room()  # Before the cost of tokenizing.
        valid = await self._validator.validate(
            request, self.membership.max_model_len, dispatcher.peak_capacity_tokens
        )
        with Generation(valid, dispatcher, encoder.tokenizer if encoder else None) as generation:
            await send(GenerateResponse(started=Started(seed=valid.sampling.seed)))
            async for chunk in generation.chunks():
                await send(GenerateResponse(chunk=chunk))
            await send(GenerateResponse(finished=generation.summary()))

    def status(self) -> StatusResponse:
        status = StatusResponse(model=self._model, queued=len(self._dispatcher.queue))
        status.vocab_size = self._validator.config.vocab_size
        for name, link in self.membership.links.items():
            worker = status.workers.add(
                name=name,
                role=link.listing.role,
                state=link.state,
                detail=link.detail,
                address=link.listing.address,
                pid=link.hello.pid,
            )
            if load := link.load:
                worker.running = load.running + len(load.promised_blocks)
                worker.used_blocks = load.claimed_blocks
                worker.total_blocks = load.total_blocks
        return status
