"""The part of serving a call that HTTP and gRPC share. It also builds the router's components."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from phasesplit.core.errors import Unavailable
from phasesplit.core.events import Command
from phasesplit.v1.inference_pb2 import StatusResponse
from router import limits
from router.api.call import ApiCall
from router.api.uploads import UploadBudget
from router.inputs.preprocessor import Preprocessor
from router.inputs.validation import CallContext, TextOptions, Validator, ValidCall
from router.outputs.detokenizer import Detokenizer, StopStrings
from router.outputs.generation import Generation
from router.outputs.metrics import Metrics
from router.outputs.parsing.reply_parser import ReplyParser
from router.scheduling.cluster_state import ClusterState
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.placement import Reason
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Request
from router.settings import RouterSettings
from router.workers.registry import WorkerRegistry

Result = TypeVar("Result")
Parser = Callable[[Validator, bytearray, CallContext], Result]
"""Turns a body into a result. It is a module's function, so that the sandbox can run it."""

_PARSER_MODULES = ("router.api.grpc_api", "router.api.http.parsers")


class RouterService:
    def __init__(self, model: str, folder: Path, settings: RouterSettings) -> None:
        self.model_names = settings.model_names or (model,)
        self.uploads = UploadBudget()
        self.preprocessor = Preprocessor(
            folder, settings.prefix_cache, settings.chat_template, _PARSER_MODULES
        )
        self.validator = self.preprocessor.validator
        encoder = self.validator.encoder
        self._special_ids = frozenset(encoder.special_tokens if encoder else ())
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

    async def parse(self, parser: Parser[Result], data: bytearray, tenant: bytes) -> Result:
        """Run a parser inline, on a thread or in the sandbox. This empties `data`, to free it."""
        registry, capacity_tokens = self.registry, self.dispatcher.peak_capacity_tokens
        model = (self.model_names, registry.model_digest)
        context = CallContext(tenant, registry.max_model_len, capacity_tokens, *model)
        with self.uploads.hold(tenant) as resize:
            resize(len(data))
            parse = partial(_call_parser, parser, data, context)
            result = await self.preprocessor.run(parse, len(data), tenant)
        data.clear()
        return result

    async def start(
        self, call: ApiCall, parser: Parser[tuple[ValidCall, Result]], data: bytearray
    ) -> Result:
        """Parse a body, and queue a request for each choice. Return the parser's second result."""
        dispatcher = self.dispatcher
        if not dispatcher.peak_capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        # Refuse before the cost of parsing. Only a gRPC call may turn out to be a resumed one.
        dispatcher.queue.check_room(call.tenant, is_resumed=call.api == "grpc")
        valid, result = await self.parse(parser, data, call.tenant)
        if grammar := valid.grammar:
            with self.uploads.hold(call.tenant) as resize:
                size_bytes = len(grammar.text) + sum(map(len, grammar.schemas.values()))
                resize(size_bytes + sum(request.size_bytes for request in valid.requests))
                await self.preprocessor.check_grammar(grammar, call.tenant)
        # Nothing is awaited from here on, so no other call can fill the queue meanwhile.
        dispatcher.queue.check_room(call.tenant, valid.is_resumed)
        choices, text = len(valid.requests) * valid.n, valid.text
        max_unread_tokens = max(limits.MIN_UNREAD_TOKENS, limits.MAX_UNREAD_TOKENS // choices)
        for validated in valid.requests:
            first_choice = None
            for index in range(valid.n):
                seed = (
                    validated.sampling.seed + index + 2**63
                ) % 2**64 - 2**63  # Wraps as an int64.
                request = replace(
                    validated, sampling=replace(validated.sampling, seed=seed), num_choices=valid.n
                )
                request.first_choice, first_choice = first_choice, first_choice or request
                if call.deadline_s is not None and not valid.is_resumed:
                    left_s = call.deadline_s - time.monotonic()
                    dispatcher.check_deadline(request, left_s, bool(text.stop))
                generation = Generation(
                    request,
                    dispatcher,
                    self._detokenizer(request, text),
                    StopStrings(text.stop, text.include_stop, text.stop_only_texts),
                    ReplyParser(text.reply) if text.reply else None,
                    max_unread_tokens,
                    self.metrics,
                    call.began_s,
                )
                call.start(generation, is_first_choice=not index)
        return result

    def status(self) -> StatusResponse:
        status = StatusResponse(model=self.model_names[0], queued=len(self.dispatcher.queue))
        status.vocab_size = self.validator.config.vocab_size
        status.policy = self._policy_name
        cluster, routes = self.dispatcher.cluster, self.dispatcher.recent_routes
        status.pending_prompt_tokens = cluster.pending_prompt_tokens
        status.predicted_wait_s = cluster.predicted_wait_s
        status.split_share, status.split_summary = routes.share(Reason.SPLIT), routes.summary()
        if self._policy_name is PolicyName.ADAPTIVE:
            status.ttft_s, status.token_gap_s = cluster.slo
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
            if state := connection.worker:
                worker.role, worker.borrowed = state.role, bool(state.borrowed_for)
                worker.running, worker.used_blocks = state.load.sequences, state.load.blocks
                worker.total_blocks, worker.cached_blocks = state.total_blocks, state.cached_blocks
                worker.prompt_tokens, worker.cached_tokens = (
                    state.prompt_tokens,
                    state.cached_tokens,
                )
        for sender, receiver, rate in cluster.kv_links():
            link = status.kv_links.add(sender=sender.name, receiver=receiver.name)
            link.transport, link.bytes_per_s = rate.transport, rate.bytes_per_s
        return status

    def _detokenizer(self, request: Request, text: TextOptions) -> Detokenizer | None:
        if not (encoder := self.validator.encoder):
            return None
        hidden_ids = frozenset() if text.shown_ids is None else self._special_ids
        if text.shown_ids:
            hidden_ids -= text.shown_ids
        preceding_ids = request.prompt_ids if text.continues_prompt else []
        return Detokenizer(encoder.tokenizer, preceding_ids, hidden_ids)

    def _send(self, worker_name: str, command: Command) -> None:
        self.registry.connections[worker_name].send(command)


def _call_parser(
    parser: Parser[Result], data: bytearray, context: CallContext, validator: Validator
) -> Result:
    return parser(validator, data, context)
