"""Lets several front ends listen on the same ports, with Linux's SO_REUSEPORT.

The kernel spreads new connections over the listeners. It would as readily let in another server of
the same user, so the ports are checked, and then reserved, before any front end starts.
"""

import socket

from phasesplit.core.errors import StartupError
from phasesplit.rpc import channels
from router.settings import Ports

_FLAGS = ("--port", "--http-port")


class PortReservation:
    """Holds the ports without listening, so that they stay taken while front ends (re)start."""

    def __init__(self, host: str, ports: Ports, is_restart: bool = False) -> None:
        """After a restart the front ends are listening, so the ports are not checked."""
        self._sockets: list[socket.socket] = []
        for port, flag in zip(ports, _FLAGS, strict=True):
            if not is_restart:
                with channels.listen(host, port, flag) as alone:
                    port = alone.getsockname()[1]
            self._sockets.append(held := bind_shared(host, port, flag))
            # With this option on, another server could bind a port on which nothing listens yet.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self.ports = Ports(*(each.getsockname()[1] for each in self._sockets))

    def close(self) -> None:
        for each in self._sockets:
            each.close()


def bind_shared(host: str, port: int, flag: str) -> socket.socket:
    """Return a socket on a port that others may share. It is not listening yet."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if bound.family == socket.AF_INET6:  # So that "::" accepts IPv4 too.
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        address = channels.join_address(host, port)
        raise StartupError(f"Cannot listen on {address}: {error.strerror}. Check {flag}.") from None
    return bound
