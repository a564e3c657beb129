"""The values that the client returns. inference.proto documents each of their fields."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar, cast

import grpc

from phasesplit.core.errors import OWN_TIMEOUT_PREFIX, PhasesplitError, Timeout, Unavailable
from phasesplit.core.sampling import FinishReason, TokenLogprob
from phasesplit.rpc.status_codes import ERROR_OF
from phasesplit.rpc.worker_messages import decode_logprob
from phasesplit.v1 import inference_pb2

Dataclass = TypeVar("Dataclass")


@dataclass(frozen=True)
class Usage:
    """Token counts. `cached_tokens` are the prompt tokens that hit the prefix cache."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Route:
    """The workers that served a request's last attempt, and why they were chosen."""

    prefill_worker: str
    decode_worker: str
    kv_bytes: int
    recoveries: int
    reason: str


@dataclass(frozen=True)
class Timing:
    """The seconds that a request spent in each stage, measured by the router."""

    queue_s: float
    prefill_s: float
    transfer_s: float
    decode_s: float


@dataclass(frozen=True)
class ToolCall:
    """A call of a function. `arguments` is JSON text.

    In a chunk it has only the new part of the arguments, and only the first has `id` and `name`.
    """

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Chunk:
    """The text and tokens generated since the previous chunk of a stream."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """A finished request's output."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"]
    logprobs: list[TokenLogprob] | None
    seed: int
    usage: Usage
    route: Route
    timing: Timing
    request_id: str
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    """The part of `usage.completion_tokens` that was reasoning."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message in OpenAI's form, to append to the conversation."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning_content, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            k: v for k, v in optional.items() if v
        }


@dataclass(frozen=True)
class WorkerStatus:
    """One worker's state and load."""

    name: str
    role: str
    state: str
    address: str
    pid: int
    running: int
    used_blocks: int
    total_blocks: int
    detail: str
    pool: str
    borrowed: bool
    cached_blocks: int
    prompt_tokens: int
    cached_tokens: int
    tensor_parallel: int = 0


@dataclass(frozen=True)
class PoolStatus:
    """The number of workers that a pool should have, and the range in which it is autoscaled."""

    name: str
    size: int
    min_size: int
    max_size: int


@dataclass(frozen=True)
class KvLinkStatus:
    """How KV moves from one worker to another, and its recent rate."""

    sender: str
    receiver: str
    transport: str
    bytes_per_s: float


@dataclass(frozen=True)
class Status:
    """The server's queue, routing policy and workers. `token_gap_s` is the ITL SLO."""

    model: str
    queued: int
    workers: list[WorkerStatus]
    vocab_size: int
    policy: str
    ttft_s: float
    token_gap_s: float
    pending_prompt_tokens: int = 0
    predicted_wait_s: float = 0.0
    split_share: float = 0.0
    split_summary: str = ""
    kv_links: tuple[KvLinkStatus, ...] = ()
    pools: tuple[PoolStatus, ...] = ()
    restart_pending: tuple[str, ...] = ()
    restart_error: str = ""


class ReplyBuilder:
    """Gathers a stream's messages into a reply."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._started = inference_pb2.Started()
        self._finished: inference_pb2.Finished | None = None

    @property
    def is_finished(self) -> bool:
        return self._finished is not None

    @property
    def token_ids(self) -> list[int]:
        return [token_id for chunk in self._chunks for token_id in chunk.token_ids]

    def add(self, response: inference_pb2.GenerateResponse) -> Chunk | None:
        match response.WhichOneof("event"):
            case "chunk":
                message = response.chunk
                logprobs = list(map(decode_logprob, message.token_ids, message.logprobs))
                calls = [_from_proto(ToolCall, each) for each in message.tool_calls]
                token_ids, reasoning = list(message.token_ids), message.reasoning_content
                self._chunks.append(
                    Chunk(message.text, token_ids, logprobs or None, reasoning, calls)
                )
                return self._chunks[-1]
            case "started":
                self._started = response.started
            case "finished":
                self._finished = response.finished
        return None

    def reply(self) -> Reply:
        finished, chunks = self._finished, self._chunks
        if finished is None:
            raise PhasesplitError("There is no reply until the stream has been read to its end.")
        return Reply(
            text="".join(chunk.text for chunk in chunks),
            token_ids=self.token_ids,
            finish_reason=cast(FinishReason, finished.finish_reason),
            logprobs=[entry for chunk in chunks for entry in chunk.logprobs or ()] or None,
            seed=self._started.seed,
            request_id=self._started.request_id,
            usage=_from_proto(Usage, finished.usage),
            route=_from_proto(Route, finished.route),
            timing=_from_proto(Timing, finished.timing),
            reasoning_content="".join(chunk.reasoning_content for chunk in chunks),
            tool_calls=self._tool_calls(),
            reasoning_tokens=finished.usage.reasoning_tokens,
        )

    def _tool_calls(self) -> list[ToolCall]:
        pieces = (piece for chunk in self._chunks for piece in chunk.tool_calls)
        calls = (list(run) for _, run in itertools.groupby(pieces, lambda piece: piece.index))
        return [replace(run[0], arguments="".join(p.arguments for p in run)) for run in calls]


def decode_status(message: inference_pb2.StatusResponse) -> Status:
    workers = [_from_proto(WorkerStatus, worker) for worker in message.workers]
    kv_links = tuple(_from_proto(KvLinkStatus, link) for link in message.kv_links)
    pools = tuple(_from_proto(PoolStatus, pool) for pool in message.pools)
    status = replace(_from_proto(Status, message), workers=workers, kv_links=kv_links)
    return replace(status, pools=pools, restart_pending=tuple(message.restart_pending))


def typed_error(error: grpc.RpcError, address: str) -> PhasesplitError:
    """Convert a gRPC error to the matching phasesplit exception."""
    kind, detail = ERROR_OF.get(error.code(), PhasesplitError), error.details()
    if kind is Unavailable:
        detail = f"The server at {address} is unavailable: {detail}"
    elif kind is Timeout and not (detail or "").startswith(OWN_TIMEOUT_PREFIX):
        detail = "The request did not finish within its timeout."
    return kind(detail)


@contextmanager
def typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise typed_error(error, address) from None


def _from_proto(cls: type[Dataclass], message: Any) -> Dataclass:
    """Build a dataclass from the message's fields of the same names."""
    names = [each.name for each in fields(cast(Any, cls))]
    return cls(**{name: getattr(message, name) for name in names})
