"""Converts requests, their progress and errors to the messages of `frontend.proto`, and back."""

from collections.abc import Sequence
from typing import cast

from phasesplit.core.errors import ERROR_CODES, PhasesplitError
from phasesplit.core.events import Job
from phasesplit.rpc.link_commands import CommandDecoder, CommandEncoder
from phasesplit.v1 import frontend_pb2, inference_pb2
from router.scheduler import Submission
from router.scheduling.request import Request, RequestState, Route

_ERRORS = {kind.__name__: kind for kind in ERROR_CODES}


def encode_submission(submission: Submission, ids: Sequence[int]) -> frontend_pb2.Submission:
    """A request travels as a worker's job does, so that choices share their prompt and grammar."""
    jobs = (
        Job(
            request_id,
            request.prompt_ids,
            [token.token_id for token in request.tokens],
            request.sampling,
            cache_scope=request.cache_scope,
            tiles=request.tiles,
        )
        for request_id, request in zip(ids, submission.requests, strict=True)
    )
    message = frontend_pb2.Submission(
        tenant=submission.tenant,
        jobs=CommandEncoder().encode(jobs),
        deadline_s=submission.deadline_s,
        has_stop_strings=submission.has_stop_strings,
        is_resumed=submission.is_resumed,
        is_admitted=submission.is_admitted,
    )
    previous_first = None
    for request in submission.requests:
        first = request.first_choice or request
        encoded = message.requests.add(
            shares_prompt=first is previous_first,
            is_open_ended=request.is_open_ended,
            num_choices=request.num_choices,
            priority=request.priority,
            progress=encode_progress(request) if submission.is_admitted else None,
        )
        if first is not previous_first:
            encoded.short_hashes.extend(request.short_hashes)
            encoded.image_files.extend(request.image_files)
        previous_first = first
    return message


def decode_submission(message: frontend_pb2.Submission) -> tuple[Submission, list[int]]:
    """Also return the requests' ids."""
    decoder, requests, ids = CommandDecoder(), [], []
    first: Request | None = None
    for command, encoded in zip(message.jobs.commands, message.requests, strict=True):
        job = cast(Job, decoder.decode(command))
        first = first if encoded.shares_prompt else None
        request = Request(
            cast(list[int], job.prompt_ids),  # An array, which the scheduler only reads.
            job.sampling,
            tenant=message.tenant,
            cache_scope=job.cache_scope,
            short_hashes=first.short_hashes if first else list(encoded.short_hashes),
            tiles=job.tiles,
            image_files=first.image_files if first else list(encoded.image_files),
            resumed_ids=job.generated_ids,
            is_open_ended=encoded.is_open_ended,
            num_choices=encoded.num_choices,
            first_choice=first,
            priority=encoded.priority,
        )
        if encoded.HasField("progress"):
            apply_progress(request, encoded.progress)
        first = first or request
        requests.append(request)
        ids.append(job.attempt_id)
    deadline_s = message.deadline_s if message.HasField("deadline_s") else None
    flags = (message.has_stop_strings, message.is_admitted)
    return Submission(message.tenant, requests, message.is_resumed, deadline_s, *flags), ids


def encode_progress(request: Request) -> frontend_pb2.RequestProgress:
    route = request.route
    return frontend_pb2.RequestProgress(
        state=request.state.value,
        state_since_s=request.state_since_s,
        time_in_state_s={state.value: time_s for state, time_s in request.time_in_state_s.items()},
        cached_tokens=request.cached_tokens,
        recoveries=request.recoveries,
        route=inference_pb2.Route(**route._asdict()) if route else None,
    )


def apply_progress(request: Request, progress: frontend_pb2.RequestProgress) -> None:
    request.state, request.state_since_s = RequestState(progress.state), progress.state_since_s
    times_s = sorted(progress.time_in_state_s.items())
    request.time_in_state_s = {RequestState(state): time_s for state, time_s in times_s}
    request.cached_tokens, request.recoveries = progress.cached_tokens, progress.recoveries
    if progress.HasField("route"):
        route = progress.route
        request.reported_route = Route._make(getattr(route, name) for name in Route._fields)


def encode_failure(error: PhasesplitError) -> frontend_pb2.Failure:
    return frontend_pb2.Failure(kind=type(error).__name__, message=str(error))


def decode_failure(failure: frontend_pb2.Failure) -> PhasesplitError:
    return _ERRORS.get(failure.kind, PhasesplitError)(failure.message)
