"""A `Cluster` whose router is a scheduler and two front ends, all in this process."""

import asyncio
import tempfile
from dataclasses import replace
from types import SimpleNamespace

from router.link.framing import socket_in
from router.link.server import SchedulerServer
from router.server import FrontEndServer
from router.shared_ports import PortReservation
from tests.support.cluster import Cluster, run


class FrontEndCluster(Cluster):
    """`stop("router")` and `start_router()` stop and start only the scheduler."""

    front_ends = ()

    def start_router(self):
        run(self._start())
        self.dispatcher = self.router.service.dispatcher

    async def _start(self):
        if not self.front_ends:
            self._folder = tempfile.TemporaryDirectory()
            self._reservation = PortReservation(self._routing.host, self._routing.ports)
            self._routing = replace(self._routing, ports=self._reservation.ports, frontends=2)
        path = socket_in(self._folder.name)
        scheduler = SchedulerServer(self.model, self._routing, "", path)
        self._tasks["router"] = asyncio.create_task(scheduler.run())
        await scheduler.registry.update(list(self.specs.values()))
        if not self.front_ends:
            names = ("frontend-0", "frontend-1")
            self.front_ends = [
                FrontEndServer(self.model, self._routing, "", n, path) for n in names
            ]
            for name, server in zip(names, self.front_ends, strict=True):
                self._tasks[name] = asyncio.create_task(server.run())

        async def wait_until_ready():
            for server in (scheduler, *self.front_ends):
                await server.wait_until_ready()

        self.router = SimpleNamespace(
            ports=self._routing.ports,
            service=scheduler.service,
            registry=scheduler.registry,
            front_end=self.front_ends[0].front_end,
            wait_until_ready=wait_until_ready,
        )

    def is_idle(self):
        return super().is_idle() and not any(each.scheduler._requests for each in self.front_ends)

    def __exit__(self, *exception):
        try:
            super().__exit__(*exception)
        finally:
            self._reservation.close()
            self._folder.cleanup()
