"""The process of a tensor-parallel worker's rank other than 0.

Its main thread runs rank 0's commands. An event loop on another thread moves this rank's KV heads.
"""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection

from decode_worker.fetcher import KvFetcher
from phasesplit.core.errors import StartupError, first_line
from phasesplit.core.host.machine import allow_many_files, tune_for_many_streams
from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.parallel.link import RankLink
from phasesplit.engine.settings import KvTransportChoice
from phasesplit.engine.startup.follower import Follower
from phasesplit.engine.tier.block_copies import RankCopier
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit_app.logs import configure_logging
from phasesplit_app.worker import GIL_TURN_S, open_kv_server
from prefill_worker.follower_service import FollowerPrefillService

_PR_SET_PDEATHSIG = 1

_log = logging.getLogger("phasesplit_app.follower")


class _ServingFollower(Follower):
    def __init__(self, index: int, link: RankLink, shared_memory: int) -> None:
        super().__init__(index, shared_memory)
        self._link, self._loop = link, asyncio.new_event_loop()
        link.handlers["ping"] = lambda: link.notify("pong")
        threading.Thread(target=self._run_link, name="link", daemon=True).start()

    def serve(
        self,
        host: str,
        first_port: int,
        access: WorkerAccess,
        kv_transport: KvTransportChoice,
        fingerprint: Fingerprint,
    ) -> int:
        """Start sending and fetching KV, and return the port. A `first_port` of 0 picks one."""
        port = first_port and first_port + self._index
        staging = KvStaging(self.runner.cache, self.runner.runtime)

        async def start() -> int:
            self._server, own_port, transport = open_kv_server(
                host, port, access, kv_transport, staging
            )
            transport.serve(FollowerPrefillService(self._link, staging, fingerprint).send_kv)
            self._link.handlers["fetch_kv"] = KvFetcher(staging, fingerprint, transport).fetch
            copier = RankCopier(staging)
            self._link.handlers["read_blocks"] = copier.read_blocks
            self._link.handlers["write_blocks"] = copier.write_blocks
            await self._server.start()
            return own_port

        sys.setswitchinterval(GIL_TURN_S)
        tune_for_many_streams()
        allow_many_files()
        return asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def _run_link(self) -> None:
        try:
            self._loop.run_until_complete(self._link.run())
        except Exception:
            _log.exception("Rank %d failed", self._index)
        os._exit(1)  # The main thread may be waiting in a collective.


def main() -> None:
    index, parent_pid, commands_fd, link_fd, shared_memory = map(int, sys.argv[1:])
    # End with rank 0 even while frozen or loading, so that no orphan holds a GPU's memory.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent_pid:
        return
    configure_logging()
    commands = Connection(commands_fd)
    follower = _ServingFollower(index, RankLink(socket.socket(fileno=link_fd)), shared_memory)
    try:
        while True:
            command, arguments = commands.recv()
            if (answer := getattr(follower, command)(*arguments)) is not None:
                commands.send(answer)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        if not isinstance(error, StartupError):
            _log.exception("Rank %d failed", index)
        commands.send(StartupError(error if isinstance(error, StartupError) else first_line(error)))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
