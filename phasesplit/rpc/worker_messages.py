"""Converts a worker's reports and sampled tokens to protobuf messages, and back."""

import struct
from collections.abc import Iterable
from typing import cast

from phasesplit.core import events
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sampling import FinishReason, SampledToken, TokenLogprob
from phasesplit.core.step_cost import StepCostModel
from phasesplit.v1 import inference_pb2, worker_pb2

_PACKED_TOKEN = struct.Struct("<3Q")


def encode_report(report: events.Report) -> worker_pb2.Report:
    message = worker_pb2.Report(
        load=worker_pb2.WorkerLoad(**report.load._asdict()),
        cost_model=report.cost_model,
        cached_blocks=report.cached_blocks,
        idle_hashes=report.idle_hashes,
        used_hashes=report.used_hashes,
        removed_hashes=report.removed_hashes,
        backlog_tokens=report.backlog_tokens,
        counts=report.counts if any(report.counts) else (),
        tier=worker_pb2.TierReport(**report.tier._asdict()) if report.tier else None,
    )
    packed: list[bytes] = []
    unpacked_ids: set[int] = set()  # Packed tokens are read first, so none may follow these events.
    for event in report.events:
        if (
            type(event) is events.Token
            and _is_plain(event)
            and event.attempt_id not in unpacked_ids
        ):
            token_id = event.sampled.token_id
            packed.append(_PACKED_TOKEN.pack(event.attempt_id, event.position, token_id))
            continue
        unpacked_ids.add(event.attempt_id)
        encoded = message.events.add(attempt_id=event.attempt_id)
        match event:
            case events.Token():
                encoded.token.position = event.position
                encoded.token.sampled.CopyFrom(encode_sampled(event.sampled))
                encoded.token.finish_reason = event.finish_reason or ""
            case events.Accepted():
                encoded.accepted = True
            case events.KvReceived():
                link = worker_pb2.KvLink(**event.link._asdict()) if event.link else None
                encoded.kv_received.CopyFrom(
                    worker_pb2.KvReceived(kv_bytes=event.kv_bytes, link=link)
                )
            case events.Ended():
                encoded.ended.reason = worker_pb2.Ended.Reason.Value(event.reason.name)
                encoded.ended.detail = event.detail
    message.packed_tokens = b"".join(packed)
    return message


def _is_plain(token: events.Token) -> bool:
    sampled = token.sampled
    has_extras = sampled.logprob or sampled.prompt_scores or sampled.cached_tokens
    return bool(token.position) and not (token.finish_reason or has_extras)


def decode_packed_tokens(message: worker_pb2.Report) -> Iterable[tuple[int, int, int]]:
    """The attempt id, position and token id of each. They come before the report's events."""
    return _PACKED_TOKEN.iter_unpack(message.packed_tokens)


def decode_report(message: worker_pb2.Report) -> events.Report:
    """All but the packed tokens, since making an event of each would cost more than relaying it."""
    load = message.load
    return events.Report(
        [_decode_event(event) for event in message.events],
        events.WorkerLoad._make([getattr(load, name) for name in events.WorkerLoad._fields]),
        StepCostModel(*message.cost_model),
        message.cached_blocks,
        message.idle_hashes,
        message.used_hashes,
        message.removed_hashes,
        message.backlog_tokens,
        events.WorkerCounts(*message.counts) if message.counts else events.NO_COUNTS,
        _decode_tier(message.tier) if message.HasField("tier") else None,
    )


def _decode_tier(message: worker_pb2.TierReport) -> events.TierReport:
    return events.TierReport._make(getattr(message, name) for name in events.TierReport._fields)


def _decode_event(event: worker_pb2.Event) -> events.Event:
    match event.WhichOneof("kind"):
        case "token":
            token = event.token
            reason = cast(FinishReason | None, token.finish_reason or None)
            sampled = decode_sampled(token.sampled)
            return events.Token(event.attempt_id, token.position, sampled, reason)
        case "accepted":
            return events.Accepted(event.attempt_id)
        case "kv_received":
            kv_bytes, link = event.kv_received.kv_bytes, event.kv_received.link
            decoded = (
                events.KvLink(link.source, link.transport, link.took_s) if link.source else None
            )
            return events.KvReceived(event.attempt_id, kv_bytes, decoded)
    return events.Ended(event.attempt_id, events.EndReason(event.ended.reason), event.ended.detail)


def decode_cache_rules(message: worker_pb2.CacheRules) -> CacheRules:
    return CacheRules(
        tuple(message.windows) or (0,), message.has_state, message.max_inflight_tokens
    )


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
