"""The vision encoder on its own."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from phasesplit.core.errors import StartupError
from phasesplit.engine.settings import EngineSettings
from phasesplit.engine.startup.loading import load_engine
from phasesplit.model.config import read_config
from phasesplit.model.siglip import SiglipLayers
from phasesplit.model.vision import VisionEncoder
from phasesplit.model.weights import FileWeights
from tests.support.models.vision import picture


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_the_tower_on_the_cpu_kernels_is_transformers_at_any_thread_count(model, dtype, tolerance):
    folder, pixels = Path(str(model)), model.inputs(picture())["pixel_values"]
    weights, config = FileWeights([folder / "model.safetensors"]), read_config(folder).vision
    encoder = VisionEncoder(folder, config, weights, torch.device("cpu"), torch.float32, dtype)
    tile = pixels.flatten(0, -4)[0]
    alone, *shared = (encoder.embed(tile, lambda n=threads: n) for threads in (1, 2, 3, 8))
    assert any(isinstance(each, SiglipLayers) for each in encoder._modules.modules())
    assert all(torch.equal(alone, each) for each in shared)
    with torch.no_grad():
        expected = model.reference.get_image_features(pixels).pooler_output[0][: len(alone)]
    assert (alone - expected).norm() / expected.norm() < tolerance


def test_a_checkpoint_without_its_encoder_is_refused_at_start_up(gemma, tmp_path):
    shutil.copytree(str(gemma), tmp_path, dirs_exist_ok=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in tensors.items() if "projector" not in name}, path
    )
    with pytest.raises(StartupError, match="lack multi_modal_projector"):
        load_engine(str(tmp_path), EngineSettings("cpu"))
