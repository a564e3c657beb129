"""The part of serving a call that HTTP and gRPC share. It also builds the router's components."""

import secrets
import time
from dataclasses import replace
from pathlib import Path

from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.core.events import Command
from phasesplit.v1.inference_pb2 import StatusResponse
from router.api.call import ApiCall
from router.inputs.options import RequestOptions
from router.inputs.prompts import Conversation, Prompt
from router.inputs.validation import Validator
from router.outputs.detokenizer import Detokenizer
from router.outputs.generation import Generation
from router.outputs.metrics import Metrics
from router.scheduling.cluster_state import ClusterState
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Request
from router.settings import RouterSettings
from router.workers.registry import WorkerRegistry


class RouterService:
    def __init__(self, model: str, folder: Path, settings: RouterSettings) -> None:
        self.model_names = settings.model_names or (model,)
        self.validator = Validator(folder, settings.prefix_cache)
        self._policy_name, policy = settings.policy, POLICIES[settings.policy]
        cluster = ClusterState(policy.allows_borrowing, settings.slo)
        # Attempt ids start at random, so that a restarted router does not reuse any.
        self.dispatcher = Dispatcher(
            cluster, policy, self._send, time.monotonic, secrets.randbits(62), settings.max_queued
        )
        fingerprint = self.validator.config.fingerprint()
        self.registry = WorkerRegistry(self.dispatcher, fingerprint, settings.workers)
        self.metrics = Metrics(self.dispatcher, self.status, settings.log_requests)

    @property
    def can_serve(self) -> bool:
        return self.dispatcher.cluster.capacity_tokens > 0

    def call(self, api: str, tenant: bytes, timeout_s: float | None = None) -> ApiCall:
        return ApiCall(api, self.metrics, tenant, timeout_s)

    async def start(self, call: ApiCall, prompts: list[Prompt], options: RequestOptions) -> None:
        """Validate all the prompts, and then queue `options.n` requests for each."""
        dispatcher = self.dispatcher
        if not dispatcher.peak_capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        is_resumed, context_tokens = options.model_digest is not None, self.registry.max_model_len
        if is_resumed and options.model_digest != self.registry.model_digest:
            raise InvalidRequest("The stream cannot be resumed, as it began on another model.")
        dispatcher.queue.check_room(call.tenant, is_resumed)  # Before the cost of tokenizing.
        # A resumed request has fitted before, perhaps on a worker that has not rejoined yet.
        limits = (context_tokens, context_tokens if is_resumed else dispatcher.peak_capacity_tokens)
        requests = await self.validator.validate(prompts, options, call.tenant, *limits)
        # Nothing is awaited from here on, so no other call can fill the queue meanwhile.
        dispatcher.queue.check_room(call.tenant, is_resumed)
        for prompt, first in zip(prompts, requests, strict=True):
            for index in range(options.n):
                seed = (first.sampling.seed + index + 2**63) % 2**64 - 2**63  # Wraps as an int64.
                request = replace(first, sampling=replace(first.sampling, seed=seed))
                if call.deadline_s is not None and not is_resumed:
                    left_s = call.deadline_s - time.monotonic()
                    dispatcher.check_deadline(request, left_s, bool(options.stop))
                text = (self._detokenizer(prompt, request), options.stop)
                generation = Generation(request, dispatcher, *text, self.metrics, call.began_s)
                call.start(generation, is_first_choice=not index)

    def status(self) -> StatusResponse:
        status = StatusResponse(model=self.model_names[0], queued=len(self.dispatcher.queue))
        status.vocab_size = self.validator.config.vocab_size
        status.policy = self._policy_name
        if self._policy_name is PolicyName.ADAPTIVE:
            status.ttft_s, status.token_gap_s = self.dispatcher.cluster.slo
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

    def _detokenizer(self, prompt: Prompt, request: Request) -> Detokenizer | None:
        # A completion continues its prompt, so it keeps a SentencePiece token's leading space. A
        # chat reply drops that space, unless a grammar has already matched it.
        continues_prompt = request.sampling.grammar or not isinstance(prompt, Conversation)
        preceding_ids = request.prompt_ids if continues_prompt else []
        encoder = self.validator.encoder
        return Detokenizer(encoder.tokenizer, preceding_ids) if encoder else None

    def _send(self, worker_name: str, command: Command) -> None:
        self.registry.connections[worker_name].send(command)
