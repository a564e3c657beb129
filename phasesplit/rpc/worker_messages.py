"""Turns commands and reports into the link's protobuf messages, and back."""

from collections.abc import Iterable
from dataclasses import fields
from typing import cast

from phasesplit.core import events
from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, Sampled, Sampling, TokenLogprob
from phasesplit.core.step_cost import Pace, StepRules
from phasesplit.v1 import inference_pb2, worker_pb2

LinkCommand = events.Job | events.Cancel | StepRules

_OPTIONS = {field.name for field in fields(Sampling)} - {"grammar", "prompt_logprobs"}


def encode_commands(commands: Iterable[LinkCommand]) -> worker_pb2.Commands:
    message = worker_pb2.Commands()
    for command in commands:
        if isinstance(command, StepRules):
            message.commands.add(rules=worker_pb2.StepRules(**command._asdict()))
            continue
        job = None
        if isinstance(command, events.Job):
            values = vars(command.sampling)
            job = worker_pb2.Job(
                prompt_ids=command.prompt_ids,
                generated_ids=command.generated_ids,
                options=inference_pb2.Options(**{name: values[name] for name in _OPTIONS}),
                grammar=command.sampling.grammar,
                prompt_logprobs=command.sampling.prompt_logprobs,
                hands_off=command.hands_off,
                kv_source=command.kv_source,
                cache_scope=command.cache_scope,
                is_spare_copy=command.is_spare_copy,
                tenant=command.tenant,
                turn=command.turn,
                tiles=map(_encode_tile, command.tiles),
            )
        message.commands.add(attempt_id=command.attempt_id, job=job)
    return message


def decode_command(message: worker_pb2.Command) -> LinkCommand:
    if message.HasField("rules"):
        return StepRules._make(getattr(message.rules, name) for name in StepRules._fields)
    if not message.HasField("job"):
        return events.Cancel(message.attempt_id)
    job, options = message.job, message.job.options
    values = {name: getattr(options, name) for name in _OPTIONS}
    values["logit_bias"] = dict(options.logit_bias)
    values["stop_token_ids"] = frozenset(options.stop_token_ids)
    values["logprobs"] = options.logprobs if options.HasField("logprobs") else None
    values["prompt_logprobs"] = job.prompt_logprobs if job.HasField("prompt_logprobs") else None
    return events.Job(
        message.attempt_id,
        list(job.prompt_ids),
        list(job.generated_ids),
        Sampling(**values, grammar=job.grammar),
        job.hands_off,
        job.kv_source,
        job.cache_scope,
        job.is_spare_copy,
        job.tenant,
        job.turn,
        [Tile(t.digest, t.number, range(t.start, t.stop), t.two_way) for t in job.tiles],
    )


def _encode_tile(tile: Tile) -> worker_pb2.Tile:
    digest, number, span, two_way = tile
    return worker_pb2.Tile(
        digest=digest, number=number, start=span.start, stop=span.stop, two_way=two_way
    )


def encode_report(report: events.Report) -> worker_pb2.Report:
    message = worker_pb2.Report(
        load=worker_pb2.Load(**report.load._asdict()),
        pace=report.pace,
        cached_blocks=report.cached_blocks,
        gained_tags=report.gained_tags,
        lost_tags=report.lost_tags,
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
        events.Load._make([getattr(load, name) for name in events.Load._fields]),
        Pace(*message.pace),
        message.cached_blocks,
        message.gained_tags,
        message.lost_tags,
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


def encode_sampled(sampled: Sampled) -> worker_pb2.Sampled:
    logprob = encode_logprob(sampled.logprob) if sampled.logprob else None
    return worker_pb2.Sampled(
        token_id=sampled.token_id,
        logprob=logprob,
        prompt_scores=sampled.prompt_scores,
        cached_tokens=sampled.cached_tokens,
    )


def decode_sampled(message: worker_pb2.Sampled) -> Sampled:
    logprob = None
    if message.HasField("logprob"):
        logprob = decode_logprob(message.token_id, message.logprob)
    return Sampled(message.token_id, logprob, message.prompt_scores, message.cached_tokens)


def encode_logprob(entry: TokenLogprob) -> inference_pb2.TokenLogprob:
    return inference_pb2.TokenLogprob(
        logprob=entry.logprob, top_token_ids=entry.top.keys(), top_logprobs=entry.top.values()
    )


def decode_logprob(token_id: int, message: inference_pb2.TokenLogprob) -> TokenLogprob:
    top = dict(zip(message.top_token_ids, message.top_logprobs, strict=True))
    return TokenLogprob(token_id, message.logprob, top)
