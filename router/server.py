"""The processes that serve callers: a whole router, or one front end of a separate scheduler.

That scheduler's process is `link.server.SchedulerServer`, which loads neither API nor tokenizer.
"""

import asyncio

from phasesplit.model import source
from router.api.front_end import FrontEnd
from router.link.client import RemoteScheduler
from router.rate_limits import RateLimiter
from router.scheduler import SchedulerService
from router.settings import RouterSettings

_POLL_S = 0.02


class Router:
    """The default: the front end and the scheduler in one process, with no hop between them."""

    def __init__(self, model: str, settings: RouterSettings, name: str = "") -> None:
        """`name` is the model's name in `status`, for when `model` is only a local folder."""
        folder = source.locate(model)
        self.service = SchedulerService(name or model, folder, settings)
        self.registry = self.service.registry
        self.front_end = FrontEnd(name or model, folder, settings, self.service, RateLimiter())
        self.set_keys = self.front_end.auth.set_keys
        self.ports = self.front_end.ports
        self.finish_requests = self.front_end.finish_requests

    async def run(self) -> None:
        """Serve until cancelled."""
        try:
            await self.front_end.run(self.service.tick)
        finally:
            await self.registry.update([])

    async def wait_until_ready(self) -> None:
        await self.front_end.wait_for_sandbox()
        await self.service.wait_for_workers()
        await self.front_end.update_health()


class FrontEndServer:
    """One of the processes of `--frontends`. `settings` has the ports that they all share."""

    def __init__(
        self, model: str, settings: RouterSettings, name: str, own_name: str, socket_path: str
    ) -> None:
        self.scheduler = RemoteScheduler(own_name, socket_path, settings.log_requests)
        self.front_end = FrontEnd(
            name or model, source.locate(model), settings, self.scheduler, self.scheduler
        )
        self.set_keys = self.front_end.auth.set_keys
        self.finish_requests = self.front_end.finish_requests

    async def run(self) -> None:
        """Serve until cancelled."""
        async with self.scheduler.connected():
            await self.front_end.run(self.scheduler.tick)

    async def wait_until_ready(self) -> None:
        await self.front_end.listening.wait()
        await self.front_end.wait_for_sandbox()
        while self.scheduler.unready_reason:
            await asyncio.sleep(_POLL_S)
        await self.front_end.update_health()
