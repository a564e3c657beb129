"""Uploads a job's images on a separate connection, so that they do not delay other commands."""

import asyncio
import logging
from collections.abc import Sequence
from weakref import WeakValueDictionary

import grpc

from phasesplit.core.errors import Unavailable, first_line
from phasesplit.core.events import Images
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from router.scheduling.dispatcher import Dispatcher

_TIMEOUT_S, _RETRY_AFTER_S = 30.0, 1.0
_MAX_TRIES = 6
"""These outlast the heartbeat's timeout, so a lost worker's request is resubmitted, not failed."""

_log = logging.getLogger(__name__)


class ImageUploader:
    def __init__(self, address: str, access: WorkerAccess, dispatcher: Dispatcher) -> None:
        self._address = address
        self._access = access
        self._dispatcher = dispatcher
        self._channel: grpc.aio.Channel | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._upload_lock = asyncio.Lock()
        """One upload at a time, because each makes a copy of its files."""
        self._prompt_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        """By `id(files)`. A prompt's choices take turns, so that only the first has to upload."""

    def send(self, images: Images) -> None:
        task = asyncio.create_task(self._deliver(images))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._channel:
            await self._channel.close()

    async def _deliver(self, images: Images) -> None:
        """Get the images to the worker, or fail their request with the cause."""
        try:
            async with self._prompt_locks.setdefault(id(images.files), asyncio.Lock()):
                cause = await self._upload_with_retries(images)
        except Exception as error:
            _log.exception("Sending images to %s failed", self._address)
            cause = first_line(error)
        if cause:
            message = f"The images could not be sent to a worker: {cause}"
            self._dispatcher.fail_attempt(images.attempt_id, Unavailable(message))

    async def _upload_with_retries(self, images: Images) -> str:
        """Return the last error, or "" if a try succeeded."""
        for tries in range(_MAX_TRIES):
            if tries:
                await asyncio.sleep(_RETRY_AFTER_S)
            try:
                if await self._put(images.attempt_id, files=()):
                    async with self._upload_lock:
                        await self._put(images.attempt_id, images.files)
                return ""
            except grpc.aio.AioRpcError as error:
                cause = (error.details() or error.code().name)[:300]
                _log.warning("Cannot send images to %s: %s", self._address, cause)
        return cause

    async def _put(self, attempt_id: int, files: Sequence[bytes]) -> bool:
        """Return whether the attempt still needs its files."""
        if attempt_id not in self._dispatcher.active:
            return False
        self._channel = self._channel or open_worker_channel(self._address, self._access)
        put = worker_pb2_grpc.WorkerStub(self._channel).PutImages
        message = worker_pb2.Images(attempt_id=attempt_id, files=files)
        reply = await put(message, timeout=_TIMEOUT_S, metadata=self._access.metadata)  # type: ignore[misc]
        return bool(reply.needs_files)
