"""Sends a batch's requests concurrently over HTTP, and writes the replies in input order."""

import asyncio
import contextlib
import hashlib
import ssl
import time
from collections import deque
from collections.abc import Iterator

import aiohttp

from phasesplit.core.errors import Unavailable
from phasesplit.core.host.machine import allow_many_files
from phasesplit.rpc.credentials import CallerAccess, bearer
from phasesplit_app.batch.entries import Entry
from phasesplit_app.batch.in_flight import InFlight
from phasesplit_app.batch.results import Response, Results, record_of

_MAX_OUTAGE_S = 900.0
_READY_TIMEOUT_S = 10.0
_MAX_ERRORS = 3
"""A line fails after this many temporary errors from a server that stays up."""
_MAX_CRASHES = 5
"""A line fails once the server has gone down this many times while it was in flight."""
_IN_FLIGHT_AFTER_CRASHES = {2: 8, 3: 1, 4: 1}
"""The limit on requests in flight while such a line is tried again.

A crash breaks every line in flight. The last tries are made alone, so only its cause is failed.
"""
_RETRY_AFTER_S = 1.0
_MAX_BUFFERED_BYTES = 64 << 20
_WINDOW_FACTOR = 2
"""The reorder window, as a multiple of the concurrency.

Finished replies wait in the window behind a slow request, while later requests keep running.
"""


class Sender:
    def __init__(self, address: str, callers: CallerAccess, concurrency: int) -> None:
        self.url = f"{'https' if callers.identity else 'http'}://{address}"
        self._callers = callers
        self._concurrency = min(concurrency, allow_many_files() // 2)
        self._buffered_bytes = 0
        self._in_flight = InFlight()

    async def send(self, entries: Iterator[Entry], results: Results) -> None:
        window: deque[asyncio.Task[bytes]] = deque()
        slots = asyncio.Semaphore(self._concurrency)

        async def answer(entry: Entry) -> bytes:
            async with slots:
                response = None if entry.problem else await self._post_with_retries(session, entry)
            record = record_of(entry, response)
            self._buffered_bytes += len(record) - len(entry.body)
            return record

        async def write_oldest() -> None:
            record = await window.popleft()
            self._buffered_bytes -= len(record)
            results.write(record)

        async with self._session() as session:
            try:
                for entry in entries:
                    self._buffered_bytes += len(entry.body)
                    window.append(asyncio.create_task(answer(entry)))
                    while window and (window[0].done() or self._is_full(len(window))):
                        await write_oldest()
                while window:
                    await write_oldest()
            finally:
                for task in window:
                    task.cancel()
                await asyncio.gather(*window, return_exceptions=True)

    def _is_full(self, window_size: int) -> bool:
        max_size = _WINDOW_FACTOR * self._concurrency
        return window_size >= max_size or self._buffered_bytes > _MAX_BUFFERED_BYTES

    def _session(self) -> aiohttp.ClientSession:
        headers = dict(bearer(next(iter(self._callers.api_keys), "")))
        tls: aiohttp.Fingerprint | bool = True
        if identity := self._callers.identity:
            # Pin our own server's certificate, which need not name the address that we connect to.
            chain = identity.certificate.decode()
            leaf = chain[chain.index(ssl.PEM_HEADER) : chain.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
            tls = aiohttp.Fingerprint(hashlib.sha256(ssl.PEM_cert_to_DER_cert(leaf)).digest())
        connector = aiohttp.TCPConnector(limit=0, ssl=tls)
        timeout = aiohttp.ClientTimeout(total=None)
        return aiohttp.ClientSession(
            self.url, connector=connector, headers=headers, timeout=timeout
        )

    async def _post_with_retries(
        self, session: aiohttp.ClientSession, entry: Entry
    ) -> Response | None:
        """Return the last response. If there is none, `entry.problem` says why.

        A 429 does not count against the line, and an outage counts at most once, because a recorded
        error is permanent: resuming does not retry it.
        """
        errors = crashes = 0
        while errors < _MAX_ERRORS and crashes < _MAX_CRASHES:
            limit = _IN_FLIGHT_AFTER_CRASHES.get(crashes, self._concurrency)
            # Held until the server is back, so that the next line is not blamed for this crash.
            async with self._in_flight.at_most(limit):
                response, was_sent = await self._post(session, entry)
                if response and response.status_code not in (408, 429, 503):
                    return response
                await asyncio.sleep(_RETRY_AFTER_S)
                if response and response.status_code == 429:
                    continue
                is_up = await self._wait_until_ready(session)
            # A broken connection counts as a crash even if the server was back at once.
            if was_sent and not (response and is_up):
                crashes += 1
            elif is_up:
                errors += 1
        if response is None:
            entry.problem_code = "server_error"
            entry.problem = (
                f"the server went down {crashes} times while answering it, even with no other line."
                if crashes == _MAX_CRASHES
                else "the server is up, but connecting to it kept failing."
            )
        return response

    async def _post(
        self, session: aiohttp.ClientSession, entry: Entry
    ) -> tuple[Response | None, bool]:
        """Return the response, if any, and whether the request may have reached the server."""
        try:
            async with session.post(entry.url, data=entry.body) as reply:
                request_id = reply.headers.get("X-Request-Id", "")
                return Response(reply.status, request_id, await reply.read()), True
        except aiohttp.ClientError as error:
            return None, not isinstance(error, aiohttp.ClientConnectorError)

    async def _wait_until_ready(self, session: aiohttp.ClientSession) -> bool:
        """Wait until the server is ready. Return True if it already was."""
        down_s = 0.0
        while down_s < _MAX_OUTAGE_S:
            began_s = time.monotonic()
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_READY_TIMEOUT_S), session.get("/ready") as reply:
                    if reply.ok:
                        return not down_s
            # Capped, so that time for which this process was suspended is not an outage.
            down_s += min(time.monotonic() - began_s, _READY_TIMEOUT_S) + _RETRY_AFTER_S
            await asyncio.sleep(_RETRY_AFTER_S)
        raise Unavailable(
            f"{self.url} has been down for {_MAX_OUTAGE_S:g} s. Run the command again to resume."
        )
