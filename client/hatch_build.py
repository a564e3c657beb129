"""Builds the light client from the modules that `import phasesplit` loads.

They are installed in a folder of their own, which `phasesplit_client.pth` adds to `sys.path`. In
site-packages itself they would overwrite the full package's files, and uninstalling either
distribution would break the other.
"""

from collections.abc import Iterator
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_WHEEL_FOLDER = "phasesplit-client"


class ClientSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        root = here if (here / "PKG-INFO").exists() else here.parent  # An sdist has its own copy.
        folder = Path(_WHEEL_FOLDER if self.target_name == "wheel" else "")
        for path in _client_files(root):
            build_data["force_include"][str(path)] = (folder / path.relative_to(root)).as_posix()


def _client_files(root: Path) -> Iterator[Path]:
    yield from (root / "LICENSE", root / "phasesplit/py.typed")
    finder = ModuleFinder(path=[str(root)])  # It reads imports without running them.
    finder.import_hook("phasesplit")
    for module in finder.modules.values():
        if module.__file__:
            yield (source := Path(module.__file__))
            if (stub := source.with_suffix(".pyi")).exists():
                yield stub
