"""What the router does for a caller, whichever front end the caller came through."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.v1.inference_pb2 import StatusResponse
from router.api.call import ApiCall
from router.inputs.prompts import Prompt
from router.inputs.validation import RequestOptions, Validator
from router.outputs.generation import Generation
from router.outputs.metrics import Metrics
from router.scheduling.policies import PolicyName
from router.settings import RouterSettings
from router.workers.registry import WorkerRegistry


class RouterService:
    def __init__(self, model: str, folder: Path, settings: RouterSettings) -> None:
        self.model_names = settings.model_names or (model,)
        self.validator = Validator(folder, settings.prefix_cache)
        self.registry = WorkerRegistry(self.validator.config.fingerprint(), settings)
        self._policy = settings.policy
        self._dispatcher = self.registry.dispatcher
        self.metrics = Metrics(self._dispatcher, self.status, settings.log_requests)

    @property
    def can_serve(self) -> bool:
        return self._dispatcher.cluster.capacity_tokens > 0

    def call(self, api: str, tenant: bytes, timeout_s: float | None = None) -> ApiCall:
        return ApiCall(api, self.metrics, tenant, timeout_s)

    async def start(
        self, call: ApiCall, prompts: Sequence[Prompt], ask: RequestOptions, choices: int = 1
    ) -> None:
        """Queue `choices` replies to each prompt in turn, once every one is known to be valid."""
        dispatcher, encoder = self._dispatcher, self.validator.encoder
        if not dispatcher.peak_capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        is_resumed, context_tokens = bool(ask.resume), self.registry.max_model_len
        if ask.resume and ask.resume.started.model_digest != self.registry.model_digest:
            raise InvalidRequest("The stream cannot be resumed, as it began on another model.")
        dispatcher.queue.check_room(call.tenant, is_resumed)  # Before the cost of tokenizing.
        # A resumed request has fitted before, perhaps on a worker that has not rejoined yet.
        limits = (context_tokens, context_tokens if is_resumed else dispatcher.peak_capacity_tokens)
        tokenizer = encoder.tokenizer if encoder else None
        requests = await self.validator.validate(prompts, ask, call.tenant, *limits)
        # Nothing is awaited from here on, so no other call can slip in.
        dispatcher.queue.check_room(call.tenant, is_resumed)
        for valid in requests:
            for choice in range(choices):
                seed = (valid.sampling.seed + choice + 2**63) % 2**64 - 2**63
                own = replace(valid, sampling=replace(valid.sampling, seed=seed))
                generation = Generation(own, dispatcher, tokenizer, self.metrics, call.began_s)
                if call.deadline_s is not None and not is_resumed:
                    left_s = call.deadline_s - time.monotonic()
                    dispatcher.check_deadline(generation.request, left_s, valid.min_output_tokens)
                call.start(generation, is_first_choice=not choice)

    def status(self) -> StatusResponse:
        status = StatusResponse(model=self.model_names[0], queued=len(self._dispatcher.queue))
        status.vocab_size = self.validator.config.vocab_size
        status.policy = self._policy
        if self._policy is PolicyName.ADAPTIVE:
            status.ttft_s, status.token_gap_s = self._dispatcher.cluster.slo
        for name, connection in self.registry.connections.items():
            worker = status.workers.add(
                name=name,
                role=connection.spec.role,
                pool=connection.spec.role,
                state=connection.state,
                detail=connection.detail,
                address=connection.spec.address,
                pid=connection.hello.pid,
            )
            if load := connection.worker:
                worker.role, worker.borrowed = load.role, bool(load.borrowed_for)
                worker.running, worker.used_blocks = load.load.sequences, load.load.blocks
                worker.total_blocks, worker.cached_blocks = load.total_blocks, load.cached_blocks
                worker.prompt_tokens, worker.cached_tokens = load.prompt_tokens, load.cached_tokens
        return status
