"""A stand-in for DNS, in this process or in a server's processes."""

import json
import os
from pathlib import Path

from tests.cluster.stub_resolver.sitecustomize import getaddrinfo


class StubResolver:
    def __init__(self, folder):
        self._file = Path(folder, "hosts.json")
        self._hosts = {}
        self._write()
        path = os.pathsep.join(filter(None, [__path__[0], os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": path, "STUB_HOSTS": str(self._file)}
        """For a child process."""

    def use_here(self, monkeypatch):
        monkeypatch.setenv("STUB_HOSTS", str(self._file))
        monkeypatch.setattr("socket.getaddrinfo", getaddrinfo)

    def answer(self, name, *addresses):
        """With no addresses, looking up the name fails."""
        self._hosts[name] = addresses
        self._write()

    def _write(self):
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(self._hosts))
        draft.replace(self._file)
