"""Every pair of degrees with real processes and real transports, which takes some minutes."""

import pytest

from phasesplit.engine.settings import Dtype, KvTransportChoice
from phasesplit.model import source
from tests.parallel.test_shards import MODELS, check_every_pair
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import random_prompt, write_checkpoint, write_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 20, "max_tokens": 24}


def test_smollm2_s_logits_do_not_depend_on_either_degree():
    source.fetch_weights(SMOLLM2, folder := source.locate(SMOLLM2))
    assert check_every_pair(folder, dtype=Dtype.BFLOAT16, max_model_len=128).isfinite().all()


@pytest.mark.parametrize("name", ["dense, with biases", "windowed", "experts", "hybrid", SMOLLM2])
def test_tokens_and_logprobs_do_not_depend_on_either_degree(tmp_path, name):
    model, settings = name, {"dtype": Dtype.BFLOAT16}
    if name != SMOLLM2:
        write_tokenizer(tmp_path)
        model, settings = write_checkpoint(tmp_path, **MODELS[name]), {}
    if name == "hybrid":
        settings["kv_transport"] = KvTransportChoice.DIRECT
    with FixedSplit(model, 0, 0, **settings) as cluster:
        # Workers do not know their roles, so each serves in both pools in turn.
        ports = {}
        for index, degree in enumerate((1, 1, 2, 4)):
            ports[index] = cluster.add_worker(f"mixed-{index}", tensor_parallel=degree).port

        def reply_through(prefill, decode):
            cluster.specs.clear()
            names = [f"prefill-{prefill}{decode}", f"decode-{prefill}{decode}"]
            for each, index in zip(names, (prefill, decode), strict=True):
                cluster.point(each, ports[index])
            eventually(lambda: set(cluster.dispatcher.cluster.workers) == set(names))
            reply = cluster.client.generate(random_prompt(70), **SAMPLED)
            assert (reply.route.decode_worker, reply.route.recoveries) == (names[1], 0)
            return reply.token_ids, reply.logprobs

        expected = reply_through(0, 1)
        for pair in ((0, 2), (2, 0), (3, 2), (2, 3)):
            assert reply_through(*pair) == expected
