"""Uploads a job's images on a separate connection, so that they do not delay other commands."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from phasesplit.core.events import Images
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.v1 import worker_pb2, worker_pb2_grpc

_TIMEOUT_S, _RETRY_AFTER_S = 30.0, 1.0

_log = logging.getLogger(__name__)


class ImageUploader:
    def __init__(
        self, address: str, access: WorkerAccess, is_active: Callable[[int], bool]
    ) -> None:
        self._address = address
        self._access = access
        self._is_active = is_active
        self._channel: grpc.aio.Channel | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        """One upload at a time, because each makes a copy of its files."""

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
        """Retry while the attempt is active. If the worker is lost, its link ends the attempt."""
        self._channel = self._channel or open_worker_channel(self._address, self._access)
        put = worker_pb2_grpc.WorkerStub(self._channel).PutImages
        async with self._lock:
            while self._is_active(images.attempt_id):
                message = worker_pb2.Images(attempt_id=images.attempt_id, files=images.files)
                try:
                    await put(message, timeout=_TIMEOUT_S, metadata=self._access.metadata)  # type: ignore[misc]
                    return
                except grpc.aio.AioRpcError as error:
                    _log.warning("Cannot send images to %s: %s", self._address, error.details())
                await asyncio.sleep(_RETRY_AFTER_S)
