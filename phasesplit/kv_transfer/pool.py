"""Keeps idle connections to other workers, for the next transfer."""

import math
import time
from typing import Generic, Protocol, TypeVar

_MAX_IDLE_PER_PEER = 8
_CLOSE_IDLE_AFTER_S = 600.0


class _Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=_Closable)


class ConnectionPool(Generic[Connection]):
    """A stream has a connection to itself, so that none can hold up another."""

    def __init__(self) -> None:
        self._idle: dict[str, list[tuple[float, Connection]]] = {}
        """By address, each with the time since which it has been idle, oldest first."""

    def take(self, address: str) -> Connection | None:
        if idle := self._idle.get(address):
            return idle.pop()[1]
        # A worker restarts on a new port, so its old connections would otherwise pile up.
        self.close(idle_before_s=time.monotonic() - _CLOSE_IDLE_AFTER_S)
        return None

    def put(self, address: str, connection: Connection) -> None:
        idle = self._idle.setdefault(address, [])
        idle.append((time.monotonic(), connection))
        if len(idle) > _MAX_IDLE_PER_PEER:
            idle.pop(0)[1].close()

    def close(self, idle_before_s: float = math.inf) -> None:
        for address, idle in list(self._idle.items()):
            while idle and idle[0][0] < idle_before_s:
                idle.pop(0)[1].close()
            if not idle:
                del self._idle[address]
