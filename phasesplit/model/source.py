"""Locates a model's files: in a local folder, or in the Hugging Face cache, downloading them.

A model may also be one GGUF file, given by its path or as `org/repo/file.gguf` on the hub.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phasesplit.core.errors import StartupError, first_line

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
GGUF_LINK = "source.gguf"
"""In a folder converted from a GGUF file's metadata, the link to that file."""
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
    if file := _gguf_file(model):
        from phasesplit.model.formats.gguf.folder import model_folder  # Only GGUF needs `gguf`.

        return model_folder(file)
    if not is_path(model):
        return _download_metadata(model)
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise StartupError(
            f"{model} is not a folder. Give the folder that holds config.json, or a .gguf file."
        )
    if not (folder / "config.json").exists() and (
        files := sorted(folder.glob("*.[gG][gG][uU][fF]"))
    ):
        raise StartupError(f"{model} has no config.json. Give one GGUF file, such as {files[0]}.")
    return folder.resolve()


def pin_revision(model: str) -> str:
    """Return `name@commit` for a hub model, so that nodes that join later load the same files."""
    if is_path(model):
        return model
    name = model.partition("@")[0]
    file = _gguf_file(model)
    # The cache keeps org/repo/file.gguf as file.gguf in a folder named after the commit.
    snapshot = file.parents[name.count("/") - 2] if file else locate(model)
    return f"{name}@{snapshot.name}"


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """Return the weights files of a located model, downloading those that the cache lacks."""
    if (link := folder / GGUF_LINK).is_symlink():
        return [link]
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
                f"{model} has no {file.name}. Weights must be safetensors files or one GGUF file; "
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


def _gguf_file(model: str) -> Path | None:
    """Return the file that `model` names, downloading it if need be. None if it is not GGUF."""
    name, _, revision = (model, "", "") if is_path(model) else model.partition("@")
    if not name.lower().endswith(".gguf") or (path := Path(name).expanduser()).is_dir():
        return None
    if is_path(model) or name.count("/") < 2:
        if not path.is_file():
            raise StartupError(
                f"{model} is not a file. For one on the hub, give ORG/REPO/FILE.gguf."
            )
        return path
    from huggingface_hub import hf_hub_download

    organization, repo, file = name.split("/", 2)
    with _hub_session(repo := f"{organization}/{repo}", f"{name} is not a file"):
        return Path(hf_hub_download(repo, file, revision=revision or None))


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
def _hub_session(model: str, not_local: str = "") -> Iterator[None]:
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
        advice = "Check the name and the network, and set HF_TOKEN if it is private."
        if model.lower().endswith("gguf") and not not_local:
            advice = f"For GGUF, name one file: {model}/FILE.gguf."
        not_local = not_local or f"{model} is not a folder"
        raise StartupError(
            f"{not_local}, and could not be downloaded from the Hugging Face hub. {advice} "
            f"({first_line(error)})"
        ) from None
    finally:
        close_session()  # Otherwise the connection to the hub stays open while the server runs.
