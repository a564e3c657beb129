"""Converts the commands and reports of `core/events.py` to protobuf messages, and back."""

from collections.abc import Iterable
from dataclasses import fields
from typing import cast

from phasesplit.core import events
from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, SampledToken, SamplingParams, TokenLogprob
from phasesplit.core.step_cost import StepCostModel, StepLimits
from phasesplit.v1 import inference_pb2, worker_pb2

LinkCommand = events.Job | events.Cancel | events.Release | StepLimits

_OPTIONS = {field.name for field in fields(SamplingParams)} - {"grammar", "prompt_logprobs"}
"""The sampling parameters that travel in the public API's `Options` message."""
_JOB_FIELDS = {field.name for field in fields(events.Job)} - {"attempt_id", "sampling", "tiles"}
"""The fields of a job that are the same in its message."""


def encode_commands(commands: Iterable[LinkCommand]) -> worker_pb2.Commands:
    message = worker_pb2.Commands()
    for command in commands:
        match command:
            case StepLimits():
                message.commands.add(limits=worker_pb2.StepLimits(**command._asdict()))
            case events.Job():
                message.commands.add(attempt_id=command.attempt_id, job=_encode_job(command))
            case events.Release():
                message.commands.add(attempt_id=command.attempt_id, release=True)
            case events.Cancel():
                message.commands.add(attempt_id=command.attempt_id, cancel=True)
    return message


def _encode_job(job: events.Job) -> worker_pb2.Job:
    return worker_pb2.Job(
        options=inference_pb2.Options(**{name: getattr(job.sampling, name) for name in _OPTIONS}),
        grammar=job.sampling.grammar,
        prompt_logprobs=job.sampling.prompt_logprobs,
        tiles=map(_encode_tile, job.tiles),
        **{name: getattr(job, name) for name in _JOB_FIELDS},
    )


def decode_command(message: worker_pb2.Command) -> LinkCommand:
    if message.HasField("limits"):
        return StepLimits._make(getattr(message.limits, name) for name in StepLimits._fields)
    if not message.HasField("job"):
        return (events.Release if message.release else events.Cancel)(message.attempt_id)
    job, options = message.job, message.job.options
    values = {name: getattr(options, name) for name in _OPTIONS}
    values["logit_bias"] = dict(options.logit_bias)
    values["stop_token_ids"] = frozenset(options.stop_token_ids)
    values["logprobs"] = options.logprobs if options.HasField("logprobs") else None
    values["prompt_logprobs"] = job.prompt_logprobs if job.HasField("prompt_logprobs") else None
    sampling = SamplingParams(**values, grammar=job.grammar)
    tiles = [Tile(t.digest, t.number, range(t.start, t.stop), t.bidirectional) for t in job.tiles]
    plain = {name: getattr(job, name) for name in _JOB_FIELDS}
    plain |= {"prompt_ids": list(job.prompt_ids), "generated_ids": list(job.generated_ids)}
    return events.Job(message.attempt_id, sampling=sampling, tiles=tiles, **plain)


def _encode_tile(tile: Tile) -> worker_pb2.Tile:
    digest, number, span, bidirectional = tile
    return worker_pb2.Tile(
        digest=digest, number=number, start=span.start, stop=span.stop, bidirectional=bidirectional
    )


def encode_report(report: events.Report) -> worker_pb2.Report:
    message = worker_pb2.Report(
        load=worker_pb2.WorkerLoad(**report.load._asdict()),
        cost_model=report.cost_model,
        cached_blocks=report.cached_blocks,
        added_hashes=report.added_hashes,
        removed_hashes=report.removed_hashes,
    )
    for event in report.events:
        encoded = message.events.add(attempt_id=event.attempt_id)
        match event:
            case events.Token():
                encoded.token.position = event.position
                encoded.token.sampled.CopyFrom(encode_sampled(event.sampled))
                encoded.token.finish_reason = event.finish_reason or ""
            case events.Accepted():
                encoded.accepted = True
            case events.KvReceived():
                encoded.kv_received_bytes = event.kv_bytes
            case events.Ended():
                encoded.ended.reason = worker_pb2.Ended.Reason.Value(event.reason.name)
                encoded.ended.detail = event.detail
    return message


def decode_report(message: worker_pb2.Report) -> events.Report:
    load = message.load
    return events.Report(
        [_decode_event(event) for event in message.events],
        events.WorkerLoad._make([getattr(load, name) for name in events.WorkerLoad._fields]),
        StepCostModel(*message.cost_model),
        message.cached_blocks,
        message.added_hashes,
        message.removed_hashes,
    )


def _decode_event(event: worker_pb2.Event) -> events.Event:
    match event.WhichOneof("kind"):
        case "token":
            token = event.token
            reason = cast(FinishReason | None, token.finish_reason or None)
            sampled = decode_sampled(token.sampled)
            return events.Token(event.attempt_id, token.position, sampled, reason)
        case "accepted":
            return events.Accepted(event.attempt_id)
        case "kv_received_bytes":
            return events.KvReceived(event.attempt_id, event.kv_received_bytes)
    return events.Ended(event.attempt_id, events.EndReason(event.ended.reason), event.ended.detail)


def encode_sampled(sampled: SampledToken) -> worker_pb2.SampledToken:
    logprob = encode_logprob(sampled.logprob) if sampled.logprob else None
    return worker_pb2.SampledToken(
        token_id=sampled.token_id,
        logprob=logprob,
        prompt_scores=sampled.prompt_scores,
        cached_tokens=sampled.cached_tokens,
    )


def decode_sampled(message: worker_pb2.SampledToken) -> SampledToken:
    logprob = None
    if message.HasField("logprob"):
        logprob = decode_logprob(message.token_id, message.logprob)
    return SampledToken(message.token_id, logprob, message.prompt_scores, message.cached_tokens)


def encode_logprob(entry: TokenLogprob) -> inference_pb2.TokenLogprob:
    return inference_pb2.TokenLogprob(
        logprob=entry.logprob, top_token_ids=entry.top.keys(), top_logprobs=entry.top.values()
    )


def decode_logprob(token_id: int, message: inference_pb2.TokenLogprob) -> TokenLogprob:
    top = dict(zip(message.top_token_ids, message.top_logprobs, strict=True))
    return TokenLogprob(token_id, message.logprob, top)
