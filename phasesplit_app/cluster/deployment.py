"""The actors of one server: starts them, resizes the pools, and keeps the router informed."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from ray.exceptions import RayError

from phasesplit import Reply
from phasesplit.core.errors import StartupError, first_line
from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.cluster.actors import RouterActor, RouterView, spawn
from phasesplit_app.cluster.keeper import Keeper, explained, unless_frozen
from phasesplit_app.cluster.launch import Launch
from phasesplit_app.cluster.sites import Site
from router.scheduling.cluster_state import Role
from router.settings import Ports
from router.workers.spec import State

_TICK_S = 0.25
_ROUTER_GONE_AFTER_S = 60.0
_CONNECT_WITHIN_S = 30.0


class Deployment:
    """Lives in the `serve` process. Ray ends the actors when that process ends."""

    def __init__(
        self, site: Site, launch: Launch, timeout_s: float, say: Callable[[str], None]
    ) -> None:
        self._site = site
        self._timeout_s = timeout_s
        self._say = say
        self._router = spawn(RouterActor, site.router_seat, launch)
        # Workers have no use for callers' keys.
        self._launch = replace(launch, router=replace(launch.router, callers=CallerAccess()))
        self._ports = launch.router.ports
        self._sizes: Mapping[Role, int] = {}
        self._keepers: dict[str, Keeper] = {}
        self._numbers = {role: itertools.count() for role in Role}
        self._said: dict[str, str] = {}
        self._serving = False

    async def start(self, sizes: Mapping[Role, int]) -> dict[str, str]:
        """Wait until every actor is up, and return the addresses for callers."""
        self._resize(sizes, {})
        router = asyncio.create_task(self._start_router())
        try:
            while not (router.done() and router.result() and self._all_started()):
                await asyncio.sleep(_TICK_S)
                self._narrate()
                if router.done() and router.result():
                    await explained("the head node", self._exchange())  # For `status`.
                for name, keeper in self._keepers.items():
                    if keeper.spec.failed:
                        raise StartupError(f"{name} {keeper.spec.detail}")
        finally:
            router.cancel()
        return router.result()

    async def first_request(self) -> tuple[str, Reply]:
        deadline_s = time.monotonic() + _CONNECT_WITHIN_S
        while "connecting" in (await self._exchange()).states.values():
            if time.monotonic() > deadline_s:
                raise StartupError(
                    "The router cannot reach every worker; the lines above say why. "
                    "Check the firewall between the nodes, and the workers' certificate."
                )
            await asyncio.sleep(0.05)
        first: tuple[str, Reply] = await explained(
            "the router", self._router.first_request.remote()
        )
        self._serving = True
        return first

    async def supervise(self) -> None:
        """Run until cancelled."""
        heard_at_s, trouble = time.monotonic(), ""
        while time.monotonic() - heard_at_s < _ROUTER_GONE_AFTER_S:
            await asyncio.sleep(_TICK_S)
            self._narrate()
            try:
                async with asyncio.timeout(_ROUTER_GONE_AFTER_S):
                    view = await self._exchange()
            except (RayError, TimeoutError) as error:
                trouble = first_line(getattr(error, "cause", None) or error)
                continue  # Ray is restarting it.
            heard_at_s = time.monotonic()
            if view.asked_sizes is not None:
                self._resize(view.asked_sizes, view.states)
            self._remove_those_gone(view.states)
        raise StartupError(f"The router has been gone for {_ROUTER_GONE_AFTER_S:g} s: {trouble}")

    async def finish_requests(self, timeout_s: float) -> None:
        if self._serving:
            await self._router.finish_requests.remote(timeout_s)

    async def _start_router(self) -> dict[str, str]:
        try:
            ip, node = await explained("the head node", self._router.node.remote())
            ports: Ports = await explained(node, self._router.ensure_started.remote(self._ports))
        except StartupError as error:
            raise StartupError(f"router {error}") from None
        self._ports = ports
        self._say("router is up")
        host = self._launch.router.host
        return ports.on(ip if host in ("0.0.0.0", "::") else host)

    async def _exchange(self) -> RouterView:
        specs = [keeper.spec for keeper in self._keepers.values()]
        news = (specs, self._sizes if self._serving else None, self._site.max_workers)
        router = self._router
        while not (view := await unless_frozen("router", router, router.exchange.remote(*news))):
            await router.ensure_started.remote(self._ports)
            self._say("router is up again")
        for spec in specs:
            self._keepers[spec.name].note_state(spec.address, view.states[spec.name])
        return cast(RouterView, view)

    def _all_started(self) -> bool:
        return all(keeper.spec.address for keeper in self._keepers.values())

    def _resize(self, sizes: Mapping[Role, int], states: Mapping[str, State]) -> None:
        self._sizes = sizes
        for role, size in sizes.items():
            pool = [name for name, keeper in self._keepers.items() if keeper.spec.role == role]
            fit = [name for name in pool if states[name] in ("ready", "starting", "connecting")]
            # Those that serve already are kept first, and of them the oldest.
            kept = sorted(fit, key=lambda name: states[name] != "ready")[:size]
            for name in pool:
                self._keepers[name].set_leaving(name not in kept)
            for number in itertools.islice(self._numbers[role], size - len(kept)):
                name = f"{role}-{number}"
                self._keepers[name] = Keeper(name, role, self._site, self._launch, self._timeout_s)

    def _remove_those_gone(self, states: Mapping[str, State]) -> None:
        for name, state in states.items():
            if self._keepers[name].spec.leaving and state not in ("ready", "draining"):
                self._keepers.pop(name).task.cancel()
                self._said.pop(name, None)
                self._say(f"{name} has left")

    def _narrate(self) -> None:
        for name, keeper in self._keepers.items():
            if keeper.task.done():
                keeper.task.result()  # It ends only through a bug, which must not stay hidden.
            spec = keeper.spec
            news = f"{name} is up" if spec.address else f"{name}: {spec.detail}"
            if (spec.address or spec.detail) and news != self._said.get(name):
                self._said[name] = news
                if self._serving or not spec.failed:
                    self._say(news)
