"""What the router does for a caller, whichever front end the caller came through."""

from pathlib import Path

from phasesplit.core.errors import Unavailable
from phasesplit.v1 import inference_pb2
from router.generation import Generation
from router.links import Links
from router.policy import Policy
from router.validation import Validator


class RouterService:
    def __init__(self, model: str, folder: Path, policy: Policy, max_queued: int) -> None:
        self._model = model
        self._validator = Validator(folder)
        self.links = Links(self._validator.config.fingerprint(), policy, max_queued)

    @property
    def can_serve(self) -> bool:
        return self.links.dispatcher.ledger.capacity_tokens > 0

    async def prepare(self, request: inference_pb2.GenerateRequest) -> Generation:
        links, encoder = self.links, self._validator.encoder
        if not links.capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        links.dispatcher.check_room()  # Before the cost of tokenizing.
        valid = await self._validator.validate(request, links.max_model_len, links.capacity_tokens)
        return Generation(valid, links.dispatcher, encoder.tokenizer if encoder else None)

    def status(self) -> inference_pb2.StatusResponse:
        dispatcher = self.links.dispatcher
        status = inference_pb2.StatusResponse(model=self._model, queued=len(dispatcher.queue))
        for member in self.links.members.values():
            worker = status.workers.add(
                name=member.name,
                role=member.role,
                state=member.state,
                address=member.address,
                pid=member.pid,
            )
            if load := dispatcher.ledger.workers.get(member.name):
                worker.running = load.running + len(load.promised_blocks)
                worker.used_blocks = load.claimed_blocks
                worker.total_blocks = load.total_blocks
        return status
