"""Real workers and a real router over real gRPC, in this process and without Ray."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import replace
from functools import cache
from unittest.mock import Mock
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from phasesplit import Client
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.rpc.credentials import CallerAccess, WorkerAccess
from phasesplit_app.worker import Worker, start_engine
from router.scheduling.cluster_state import Slo
from router.scheduling.policies import PolicyName
from router.scheduling.worker_state import Role
from router.settings import Ports, RouterSettings
from router.workers.spec import WorkerSpec

SETTINGS = EngineSettings("cpu", dtype=Dtype.FLOAT32, kv_cache_tokens=4096, threads=1)


@cache
def event_loop():
    # gRPC's asyncio layer is happiest with one loop to a process.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop()).result()


def eventually(condition, timeout_s=30):
    """Wait for a condition. The limit only keeps a failing test from hanging."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.005)
    return result


def act_as_separate_hosts(monkeypatch):
    """Make direct transfers use sockets, by failing to find shared memory as another host does."""
    refuse = Mock(side_effect=ConnectionRefusedError)
    monkeypatch.setattr("phasesplit.kv_transfer.direct.transport.connect_shared_memory", refuse)


class Gate:
    """While closed, holds a worker's engine thread at the start of a step, as a slow step would."""

    def __init__(self, worker):
        self.waiting = False
        self._open = threading.Event()
        self._open.set()
        self.open, self.close = self._open.set, self._open.clear
        launch = worker.engine.runner.launch

        def gated_launch(*arguments):
            self.waiting = not self._open.is_set()
            while not self._open.wait(0.2):
                worker.engine.watchdog.advance()
            self.waiting = False
            return launch(*arguments)

        worker.engine.runner.launch = gated_launch


class Cluster:
    def __init__(
        self,
        model,
        prefill=1,
        decode=1,
        mixed=0,
        max_queued=1024,
        backend=None,
        callers=None,
        workers=None,
        policy="adaptive",
        prefix_cache=True,
        slo=(0, 0),
        chat_template="",
        **settings,
    ):
        """The defaults are the product's. `backend()` makes each worker's kernels and runtime."""
        self._backend = backend
        self.model = str(model)
        self.access, self.specs = workers or WorkerAccess(), {}
        routing = RouterSettings(
            ports=Ports(0, 0),
            max_queued=max_queued,
            policy=PolicyName(policy),
            prefix_cache=prefix_cache,
            slo=Slo(*slo),
            chat_template=chat_template,
            preload_sandbox=False,  # It takes seconds, and most tests never use it.
            callers=callers or CallerAccess(),
            workers=self.access,
        )
        self.settings = replace(SETTINGS, **settings)
        self.workers, self.gates, self._tasks = {}, {}, {}

        self._routing = routing
        self.start_router()
        self.address = f"127.0.0.1:{self.router.ports.grpc}"
        self.url = f"http://127.0.0.1:{self.router.ports.http}"
        self.client = Client(self.address, api_key=next(iter(routing.callers.api_keys), ""))
        for role, count in zip(Role, (prefill, decode, mixed), strict=True):
            for index in range(count):
                self.add_worker(f"{role}-{index}")
        if mixed or (prefill and decode):
            run(self.router.wait_until_ready())

    def start_router(self):
        """After `stop("router")`, the new one takes the same ports."""
        from router.server import Router  # The kernels' tests run without its dependencies.

        async def start():
            self.router = Router(self.model, self._routing)
            self._tasks["router"] = asyncio.create_task(self.router.run())
            await self.router.registry.update(list(self.specs.values()))

        run(start())
        self._routing = replace(self._routing, ports=self.router.ports)
        self.dispatcher = self.router.service.dispatcher

    def add_worker(self, name, model=None, access=None, port=0, **settings):
        """Start a worker in the role that its name begins with."""
        settings = replace(self.settings, **settings)
        engine = start_engine(str(model or self.model), settings, self._backend)

        async def start():
            worker = Worker(engine, "127.0.0.1", port, access or self.access, settings.kv_transport)
            self._tasks[name] = asyncio.create_task(worker.run())
            return worker

        worker = self.workers[name] = run(start())
        self.gates[name] = Gate(worker)
        self.point(name, worker.port)
        return worker

    def openai(self, api_key="none"):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def http(self, path, body=None, key="", context=None):
        """Return the status, the headers and the text. A body that is not bytes goes as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        url = self.url.replace("http", "https") if context else self.url
        try:
            response = urlopen(Request(url + path, data, headers), context=context)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def point(self, name, port):
        role = Role(name.partition("-")[0])
        self.specs[name] = WorkerSpec(name, role, f"127.0.0.1:{port}")
        run(self.router.registry.update(list(self.specs.values())))

    def stop(self, name):
        async def cancel():
            task = self._tasks.pop(name)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        run(cancel())
        self.workers.pop(name, None)

    async def _status(self):
        return self.router.service.status()

    def state_of(self, name):
        return next(worker for worker in run(self._status()).workers if worker.name == name)

    def is_idle(self):
        status = run(self._status())
        loads = list(self.dispatcher.cluster.workers.values())
        schedulers = [worker.engine.scheduler for worker in self.workers.values()]
        return not (
            status.queued
            or self.dispatcher.active
            or any(worker.running or worker.used_blocks for worker in status.workers)
            or any(any(load.load) or load.borrowed_for for load in loads)
            or any(
                each.sequences or each.pool.used_blocks or each.kv.states.pool.used_blocks
                for each in schedulers
            )
            or any(worker.engine._transfers for worker in self.workers.values())
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for gate in self.gates.values():
            gate.open()
        try:
            if kind is None:
                eventually(self.is_idle)  # So every test also checks that nothing leaked.
        finally:
            self.client.close()
            for name in list(self._tasks):
                self.stop(name)


class FixedSplit(Cluster):
    """Splits every request and transfers all its KV, whatever the timing or earlier requests."""

    def __init__(self, *arguments, policy="static", prefix_cache=False, **settings):
        super().__init__(*arguments, policy=policy, prefix_cache=prefix_cache, **settings)
