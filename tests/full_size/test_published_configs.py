"""Published configs start and generate with `--load-format dummy`, at full width and few layers."""

import gc
import json

import pytest

from phasesplit.engine.settings import Dtype, LoadFormat
from tests.support.cluster import Cluster
from tests.support.models.configs import CONFIGS


@pytest.mark.parametrize("name", sorted(folder.name for folder in CONFIGS.glob("*/")))
def test_it_passes_the_start_up_check_and_generates(tmp_path, name):
    gc.collect()  # The models of earlier tests take gigabytes.
    config = json.loads((CONFIGS / name / "config.json").read_text())
    text = config.get("text_config", config)
    # One of Mixtral's layers is 2.9 GB.
    text["num_hidden_layers"] = 1 if name == "mixtral-8x7b" else 2
    if name.startswith(("qwen3.5", "gemma-4")):  # Keep one layer of each kind.
        first = "linear_attention" if name.startswith("qwen") else "sliding_attention"
        shared = 2 if text.get("num_kv_shared_layers") else 0
        kinds = [first, "full_attention"] * (2 if shared else 1)
        text |= {
            "layer_types": kinds,
            "num_hidden_layers": len(kinds),
            "num_kv_shared_layers": shared,
        }
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"dtype": Dtype.BFLOAT16, "load_format": LoadFormat.DUMMY, "kv_cache_tokens": 1024}

    with Cluster(tmp_path, 0, 0, 1, **settings) as cluster:
        reply = cluster.client.generate([5] * 20, max_tokens=3, ignore_eos=True, logprobs=0)

    assert [-30 < each.logprob <= 0 for each in reply.logprobs] == [True] * 3
