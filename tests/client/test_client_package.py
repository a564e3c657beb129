"""The distribution in `client/`. `.ci/check-install` builds and installs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_client_has_the_full_packages_version_and_bounds():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    for field in ("version", "requires-python", "license"):
        assert light[field] == full[field]
    assert set(light["dependencies"]) < set(full["dependencies"])


def test_the_client_imports_no_library_but_grpcio_and_protobuf():
    program = """
import sys, grpc.aio, google.protobuf.message
before = set(sys.modules)
import phasesplit
print(*(name.partition(".")[0] for name in sys.modules.keys() - before))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(loaded) - sys.stdlib_module_names <= {"phasesplit", "grpc", "google"}
