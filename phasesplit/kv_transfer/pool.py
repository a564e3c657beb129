"""Keeps idle connections to other workers, for the next transfer."""

import asyncio
from typing import Generic, Protocol, TypeVar

_MAX_IDLE_PER_PEER = 8
_CLOSE_IDLE_AFTER_S = 300.0


class _Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=_Closable)


class ConnectionPool(Generic[Connection]):
    def __init__(self) -> None:
        self._idle: dict[str, dict[Connection, asyncio.TimerHandle]] = {}
        """By address, oldest first, each with the timer that closes it."""

    def take(self, address: str) -> Connection | None:
        idle = self._idle.get(address)
        return self._remove(address, next(reversed(idle))) if idle else None

    def put(self, address: str, connection: Connection) -> None:
        idle, loop = self._idle.setdefault(address, {}), asyncio.get_running_loop()
        idle[connection] = loop.call_later(_CLOSE_IDLE_AFTER_S, self._close, address, connection)
        if len(idle) > _MAX_IDLE_PER_PEER:
            self._close(address, next(iter(idle)))

    def close(self) -> None:
        for address, idle in list(self._idle.items()):
            for connection in list(idle):
                self._close(address, connection)

    def _close(self, address: str, connection: Connection) -> None:
        self._remove(address, connection).close()

    def _remove(self, address: str, connection: Connection) -> Connection:
        self._idle[address].pop(connection).cancel()
        if not self._idle[address]:
            del self._idle[address]
        return connection
