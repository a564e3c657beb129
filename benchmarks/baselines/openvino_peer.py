"""OpenVINO GenAI as a baseline. It runs in its own virtual environment, with no network."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.support.engines import prompts
from phasesplit.model import source

VERSION = "2026.4.1.0"
_PACKAGES = (f"openvino-genai=={VERSION}", "optimum-intel==2.4.0", "torch==2.13.0")
_FOLDER = Path("build", f"openvino-{VERSION}").absolute()
# A network namespace with no interface up. Even opting out would otherwise send a report.
_OFFLINE = ("unshare", "--map-root-user", "--net")


def _offline(program: str, *arguments: object) -> list[str]:
    # The opt-out is a file under HOME, so the user's own choice is left alone.
    variables = (f"HOME={_FOLDER}", "HF_HUB_OFFLINE=1", "DO_NOT_TRACK=1")
    return [*_OFFLINE, "env", *variables, str(_FOLDER / "bin" / program), *map(str, arguments)]


def install() -> None:
    if (installed := _FOLDER / "installed").exists():
        return
    print(f"Installing OpenVINO GenAI into {_FOLDER}, once.", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", _FOLDER], check=True)
    pip = [_FOLDER / "bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", *_PACKAGES], check=True)
    # torchvision fails to import with a CPU build of torch, and text models do not need it.
    subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
    subprocess.run(_offline("opt_in_out", "--opt_out"), check=True)
    installed.touch()


def weights(model: str, kind: str = "fp16") -> Path:
    """Export the model with weights of this `--weight-format`, once."""
    install()
    source.fetch_weights(model, folder := source.locate(model))
    if not (path := _FOLDER / "models" / f"{Path(model).name}-{kind}").exists():
        unfinished = path.with_name(f"{path.name}.part")
        options = ("--task", "text-generation-with-past", "--weight-format", kind)
        export = ("export", "openvino", "--model", folder, *options, unfinished)
        subprocess.run(_offline("optimum-cli", *export), check=True, stdout=sys.stderr)
        unfinished.rename(path)
    return path


class OpenVino:
    """A process that keeps the model loaded. It inherits this thread's CPU affinity."""

    def __init__(self, weights: Path, threads: int, kv_precision: str) -> None:
        script = Path(__file__).with_name("openvino_timer.py")
        command = _offline("python", "-P", script, weights, threads, kv_precision)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def time_phases(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        assert self._process.stdin
        assert self._process.stdout
        request = [prompts(streams, prompt_tokens).tolist(), steps]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        prefill_s, decode_s = json.loads(self._process.stdout.readline())
        return prefill_s, decode_s

    def close(self) -> None:
        self._process.communicate()
