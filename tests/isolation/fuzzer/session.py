"""Starts a server, sends it generated calls, and collects the faults that they cause."""

import asyncio
import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import aiohttp
import grpc
from yarl import URL

from phasesplit.rpc.credentials import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from tests.isolation.fuzzer.calls import Call, generate_call
from tests.support.processes import Server

HANG_S = 120
_API_KEYS = ("first-key-of-the-fuzzer", "second-key-of-the-fuzzer", "third-key-of-the-fuzzer")
_ADMIN_KEY = "admin-key-of-the-fuzzer"
_FAULTY_STATUSES = ("UNKNOWN", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_PLAIN_CALL = Call("POST", "/v1/completions", b'{"prompt": "a", "max_tokens": 2}')


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    tracebacks: list[str] = field(default_factory=list)
    """The first in each log. They are no faults: gRPC logs one for some cancelled calls."""
    durations_s: Counter[str] = field(default_factory=Counter)


class Fault(Exception):
    """An answer that no input may cause."""


@contextmanager
def servers(model):
    """Yield a router, a prefill worker and a decode worker, each in a process of its own."""
    keys = {API_KEY_VARIABLE: ",".join(_API_KEYS), ADMIN_KEY_VARIABLE: _ADMIN_KEY}
    engine = ("--device", "cpu", "--threads", 1, "--kv-cache-tokens", 32768)
    with ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(Server("worker", model, "--port", 0, *engine)) for _ in range(2)
        )
        pools = ("--prefill", prefill.address, "--decode", decode.address)
        flags = ("--port", 0, "--no-log-requests", *pools)
        router = stack.enter_context(Server("router", model, *flags, env=os.environ | keys))
        assert router.address
        yield {"router": router, "prefill": prefill, "decode": decode}


def fuzz(model, seed, indexes, duration_s=float("inf")):
    """Send the calls with these indexes, until they run out, time is up or a process dies."""
    with servers(model) as processes:
        report = asyncio.run(_send_all(processes, seed, iter(indexes), duration_s))
        for name, server in processes.items():
            if (status := server.process.poll()) is not None:
                report.faults.append(f"The {name} exited with {status}: {server.log[-2000:]}")
            elif (start := server.log.find("Traceback")) >= 0:
                report.tracebacks.append(f"The {name} logged: {server.log[start : start + 4000]}")
    return report


async def _send_all(processes, seed, indexes, duration_s):
    report, deadline_s, router = Report(), time.monotonic() + duration_s, processes["router"]

    async def send(name, call, key):
        began_s = time.monotonic()
        try:
            async with asyncio.timeout(call.leave_after_s or HANG_S):
                if call.method == "gRPC":
                    outcome = await _send_grpc(channel, call, key)
                else:
                    outcome = await _send_http(session, router.url, call, key)
        except TimeoutError:
            outcome = "left"
            if not call.leave_after_s:
                report.faults.append(f"{name}: no answer in {HANG_S} s: {call}")
        except (Fault, aiohttp.ClientError) as error:
            outcome = "fault"
            report.faults.append(f"{name}: {repr(error)[:500]}: {call}")
        report.outcomes[outcome] += 1
        report.durations_s[f"{name}: {outcome}"] = time.monotonic() - began_s

    async def caller(key):
        for index in indexes:
            await send(f"--seed {seed} --call {index}", generate_call(seed, index), key)
            has_crashed = any(each.process.poll() is not None for each in processes.values())
            if has_crashed or time.monotonic() > deadline_s:
                return

    # One connection a call, because the server may close one after a malformed request.
    connector = aiohttp.TCPConnector(force_close=True)
    async with (
        aiohttp.ClientSession(connector=connector) as session,
        grpc.aio.insecure_channel(router.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        await asyncio.gather(*map(caller, _API_KEYS))
        served = report.outcomes["HTTP 200"]
        await send("The last call", _PLAIN_CALL, _API_KEYS[0])
        if report.outcomes["HTTP 200"] == served:
            report.faults.append("The server no longer serves a plain call.")
    return report


async def _send_http(session, base_url, call, key):
    url = URL(base_url + call.path, encoded=True)
    headers = {"Authorization": f"Bearer {key}", **call.headers}
    body = aiohttp.BytesPayload(call.body) if len(call.body) < 1 << 20 else _chunks(call.body)
    async with session.request(call.method, url, data=body, headers=headers) as response:
        content = await response.read()
    # A stream has already sent its 200, so it reports a failure in an event.
    is_stream = response.content_type == "text/event-stream"
    if response.status >= 500 or (is_stream and b':"server_error"' in content[-1000:]):
        raise Fault(response.status, content[-300:])
    return f"HTTP {response.status}"


async def _chunks(data):
    for start in range(0, len(data), 1 << 18):
        yield data[start : start + (1 << 18)]


async def _send_grpc(channel, call, key):
    metadata = [("authorization", f"Bearer {_ADMIN_KEY if '.Admin/' in call.path else key}")]
    stream = channel.unary_stream(call.path)(call.body, metadata=metadata)
    try:
        async for _ in stream:
            pass
    except grpc.aio.AioRpcError as error:
        if error.code().name in _FAULTY_STATUSES:
            raise Fault(error.code().name, error.details()) from None
        return f"gRPC {error.code().name}"
    finally:
        stream.cancel()
    return "gRPC OK"
