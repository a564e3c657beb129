"""Sends a batch's requests concurrently over HTTP, and writes the replies in input order."""

import asyncio
import contextlib
import hashlib
import ssl
from collections import deque
from collections.abc import Iterator

import aiohttp

from phasesplit.core.errors import Unavailable
from phasesplit.core.machine import allow_many_files
from phasesplit.rpc.credentials import CallerAccess, bearer
from phasesplit_app.batch.entries import Entry
from phasesplit_app.batch.results import Response, Results, record_of

_MAX_OUTAGE_S = 900.0
_MAX_ATTEMPTS = 3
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

    async def send(self, entries: Iterator[Entry], results: Results) -> None:
        window: deque[asyncio.Task[bytes]] = deque()
        slots = asyncio.Semaphore(self._concurrency)

        async def answer(entry: Entry) -> bytes:
            async with slots:
                response = None if entry.problem else await self._post(session, entry)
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

    async def _post(self, session: aiohttp.ClientSession, entry: Entry) -> Response | None:
        """Send one request, with retries. Return None if the connection kept breaking.

        A full queue (429) or an outage does not count as a failed attempt, because a recorded error
        is permanent: resuming does not retry it.
        """
        failures = 0
        while failures < _MAX_ATTEMPTS:
            response = None
            with contextlib.suppress(aiohttp.ClientError):
                async with session.post(entry.url, data=entry.body) as reply:
                    request_id = reply.headers.get("X-Request-Id", "")
                    response = Response(reply.status, request_id, await reply.read())
            if response and response.status_code not in (429, 503):
                break
            await asyncio.sleep(_RETRY_AFTER_S)
            if not (response and response.status_code == 429):
                failures += await self._wait_until_ready(session)
        entry.problem = "" if response else f"the connection broke {_MAX_ATTEMPTS} times."
        return response

    async def _wait_until_ready(self, session: aiohttp.ClientSession) -> bool:
        """Wait until the server is ready. Return True if it already was."""
        for waits in range(round(_MAX_OUTAGE_S / _RETRY_AFTER_S)):
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get("/ready") as reply:
                    if reply.ok:
                        return not waits
            await asyncio.sleep(_RETRY_AFTER_S)
        raise Unavailable(
            f"{self.url} has been down for {_MAX_OUTAGE_S:g} s. Run the command again to resume."
        )
