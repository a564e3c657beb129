"""Locates a model's files: in a local folder, or in the Hugging Face cache, downloading them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError, first_line

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_METADATA_FILES = [
    *TOKENIZER_FILES,
    WEIGHTS_INDEX_FILE,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
]


def is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def locate(model: str) -> Path:
    """Return a folder with the model's config and tokenizer. `fetch_weights` adds the weights."""
    if not is_path(model):
        return _download_metadata(model)
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise StartupError(f"{model} is not a folder. Give the folder that holds config.json.")
    return folder.resolve()


def pin_revision(model: str) -> str:
    """Return `name@commit` for a hub model, so that nodes that join later load the same files."""
    return model if is_path(model) else f"{model.partition('@')[0]}@{locate(model).name}"


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """Return the weights files of a located model, downloading those that the cache lacks."""
    index = folder / WEIGHTS_INDEX_FILE
    if index.exists():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    else:
        names = [WEIGHTS_FILE]
    files = [folder / name for name in names]
    if not all(map(Path.exists, files)) and not is_path(model):
        _download_weights(model, names, folder)
    for file in files:
        if not file.exists():
            raise StartupError(
                f"{model} has no {file.name}. Weights must be safetensors files; "
                "to run on random weights, pass --load-format dummy."
            )
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _download_metadata(model: str) -> Path:
    # Imported here so that a worker given a folder never pays for it.
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    repo, _, revision = model.partition("@")
    with _hub_session(repo):
        # The commit is the one that config.json comes from, as in transformers. A mirror's model
        # page can name a newer commit than the one whose files it holds.
        commit = Path(hf_hub_download(repo, "config.json", revision=revision or None)).parent.name
        folder = snapshot_download(
            repo, allow_patterns=_METADATA_FILES, revision=commit, tqdm_class=NoProgressBar
        )
    return Path(folder)


def _download_weights(model: str, names: list[str], folder: Path) -> None:
    from huggingface_hub import snapshot_download

    repo = model.partition("@")[0]
    with _hub_session(repo):
        # A snapshot's folder is named after its commit, so weights and config belong together.
        snapshot_download(repo, allow_patterns=names, revision=folder.name)


@contextmanager
def _hub_session(model: str) -> Iterator[None]:
    """Turn download errors into start-up errors, and close the connection afterwards."""
    from huggingface_hub import close_session, errors

    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded from the Hugging Face hub. "
            f"Check the name and the network, and set HF_TOKEN if it is private. "
            f"({first_line(error)})"
        ) from None
    finally:
        close_session()  # Otherwise the connection to the hub stays open while the server runs.
