from pathlib import Path

from phasesplit.core.sharding import Shard
from phasesplit.model.weights import FileWeights, Weights


def open_safetensors(files: list[Path], folder: Path, shard: Shard | None) -> Weights:
    return FileWeights(files, shard)
