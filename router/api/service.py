"""The part of serving a call that HTTP and gRPC share: parsing it, and submitting its requests."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from phasesplit.core.errors import Unavailable
from router import limits
from router.api.auth import Caller
from router.api.call import ApiCall
from router.api.call_log import CallLog
from router.api.quota import CallQuota
from router.api.uploads import UploadBudget
from router.inputs.preprocessor import Preprocessor
from router.inputs.validation import CallContext, TextOptions, Validator, ValidCall
from router.outputs.detokenizer import Detokenizer, StopStrings
from router.outputs.generation import Generation
from router.outputs.parsing.reply_parser import ReplyParser
from router.outputs.write_queue import WriteQueue
from router.rate_limits import RateLimits
from router.scheduler import Scheduler, Submission
from router.scheduling.request import Request
from router.settings import RouterSettings
from router.tracing.settings import start_tracer

Result = TypeVar("Result")
Parser = Callable[[Validator, bytearray, CallContext], Result]
"""Turns a body into a result. It is a module's function, so that the sandbox can run it."""

_PARSER_MODULES = ("router.api.grpc_api", "router.api.http.parsers")


class RouterService:
    def __init__(
        self,
        model: str,
        folder: Path,
        settings: RouterSettings,
        scheduler: Scheduler,
        rate_limits: RateLimits,
    ) -> None:
        self.model_names = settings.model_names or (model,)
        self.scheduler = scheduler
        self.metrics = scheduler.call_metrics
        tracer = start_tracer(settings.callers.traces, self.model_names[0])
        self.log = CallLog(self.metrics, tracer)
        self._rate_limits = rate_limits
        processes = max(1, settings.frontends)  # They divide the limits on memory and cores.
        self.uploads = UploadBudget(processes)
        self.preprocessor = Preprocessor(
            folder, settings.prefix_cache, settings.chat_template, _PARSER_MODULES, processes
        )
        self.validator = self.preprocessor.validator
        encoder = self.validator.encoder
        self._special_ids = frozenset(encoder.special_tokens if encoder else ())
        self.write_queue = WriteQueue()

    def call(self, api: str, caller: Caller, timeout_s: float | None = None) -> ApiCall:
        quota = CallQuota(caller.key, self._rate_limits)
        return ApiCall(api, caller, quota, timeout_s, self.log.add)

    async def parse(self, parser: Parser[Result], data: bytearray, tenant: bytes) -> Result:
        """Run a parser inline, on a thread or in the sandbox. This empties `data`, to free it."""
        max_model_len, capacity_tokens, digest = self.scheduler.info
        context = CallContext(tenant, max_model_len, capacity_tokens, self.model_names, digest)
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
        scheduler = self.scheduler
        if not scheduler.info.peak_capacity_tokens:
            raise Unavailable("The router is still waiting for its first workers.")
        # Refuse before the cost of parsing. Only a gRPC call may turn out to be a resumed one.
        await scheduler.check_room(call.tenant, is_resumed=call.api == "grpc")
        await call.quota.charge_request()
        valid, result = await self.parse(parser, data, call.tenant)
        if grammar := valid.grammar:
            with self.uploads.hold(call.tenant) as resize:
                size_bytes = len(grammar.text) + sum(map(len, grammar.schemas.values()))
                resize(size_bytes + sum(request.size_bytes for request in valid.requests))
                await self.preprocessor.check_grammar(grammar, call.tenant)
        requests, text = list(_choices(valid)), valid.text
        await call.quota.reserve_tokens(requests)
        max_unread_tokens = max(limits.MIN_UNREAD_TOKENS, limits.MAX_UNREAD_TOKENS // len(requests))
        generations = [
            Generation(
                request,
                scheduler.control,
                self._detokenizer(request, text),
                StopStrings(text.stop, text.include_stop, text.stop_only_texts),
                ReplyParser(text.reply) if text.reply else None,
                max_unread_tokens,
                self.metrics,
                self.write_queue,
                call.began_s,
            )
            for request in requests
        ]
        call.submitted_s = time.monotonic()
        await scheduler.submit(
            Submission(call.tenant, requests, valid.is_resumed, call.deadline_s, bool(text.stop))
        )
        for generation in generations:
            call.add(generation)
        return result

    def _detokenizer(self, request: Request, text: TextOptions) -> Detokenizer | None:
        if not (encoder := self.validator.encoder):
            return None
        hidden_ids = frozenset() if text.shown_ids is None else self._special_ids
        if text.shown_ids:
            hidden_ids -= text.shown_ids
        preceding_ids = request.prompt_ids if text.continues_prompt else []
        return Detokenizer(encoder.tokenizer, preceding_ids, hidden_ids)


def _choices(valid: ValidCall) -> Iterator[Request]:
    """`n` requests for each prompt, with consecutive seeds."""
    for validated in valid.requests:
        first_choice = None
        for index in range(valid.n):
            seed = (validated.sampling.seed + index + 2**63) % 2**64 - 2**63  # Wraps as an int64.
            sampling = replace(validated.sampling, seed=seed)
            request = replace(validated, sampling=sampling, num_choices=valid.n)
            request.first_choice, first_choice = first_choice, first_choice or request
            yield request


def _call_parser(
    parser: Parser[Result], data: bytearray, context: CallContext, validator: Validator
) -> Result:
    return parser(validator, data, context)
