"""Images through the split, the caches and recovery, against transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import matplotlib.cbook
import pytest
from PIL import Image

from phasesplit import Unavailable
from phasesplit.core.images import Tile
from phasesplit.core.kv.block_hashes import hash_blocks
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.settings import KernelChoice
from phasesplit.engine.tier.store import TierStore
from phasesplit.model import source
from phasesplit.model.vision import VisionEncoder
from tests.images.chats import OPTIONS, asking, assert_matches, chat
from tests.reuse.tiers import wait_for_hashes
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.back_ends import BACK_ENDS
from tests.support.models.checkpoints import edit_json
from tests.support.models.gpu_like import GpuLikeRuntime
from tests.support.models.vision import (
    GEMMA_IMAGE_TOKENS,
    VisionCheckpoint,
    file_of,
    picture,
    url_part,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_images_reach_every_rank(gemma):
    with Cluster(gemma, 0, 0, 1, tensor_parallel=2) as cluster:
        chat(cluster, gemma, picture(40, 30), "the and")


def record_slices(worker):
    slices, launch = [], worker.engine.runner.launch

    def recording(step, *rest):
        slices.extend(range(chunk.start, chunk.end) for chunk in step)
        return launch(step, *rest)

    worker.engine.runner.launch = recording
    return slices


def image_positions(model, *content):
    token_ids = model.inputs(*content)["input_ids"][0]
    return (token_ids == model.reference.config.image_token_id).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": KernelChoice.REFERENCE},
        {"backend": lambda: Backend(BACK_ENDS["reference"](), GpuLikeRuntime()), "step_tokens": 1},
    ],
    ids=["cpu", "reference", "graphs"],
)
def test_two_images_match_transformers_and_only_kv_crosses(model, settings):
    with FixedSplit(model, **settings) as cluster:
        chat(cluster, model, "a text alone")
        encoders = {name: each.engine._images._encoder for name, each in cluster.workers.items()}
        assert not any("_modules" in vars(each) for each in encoders.values())
        reply = chat(cluster, model, "is ", picture(1), " the ", picture(2, 30, 90), " thing")
        assert reply.route.kv_bytes > 0
        assert [name for name, each in encoders.items() if "_modules" in vars(each)] == [
            "prefill-0"
        ]


@pytest.mark.parametrize("step_tokens", [7, GEMMA_IMAGE_TOKENS, 50])
def test_a_budget_never_splits_a_gemma_image(gemma, step_tokens):
    content = ("one two ", picture(1), picture(2), " three")
    positions = set(image_positions(gemma, *content))
    with FixedSplit(gemma, step_tokens=step_tokens) as cluster:
        slices = record_slices(cluster.workers["prefill-0"])
        streams = [cluster.client.stream(asking(*content), **OPTIONS) for _ in "12"]
        for stream in streams:
            list(stream)
            assert_matches(stream.reply, gemma, *content)
    assert not any({each.stop - 1, each.stop} <= positions for each in slices)
    assert max(map(len, slices)) <= max(step_tokens, GEMMA_IMAGE_TOKENS)


def test_control_a_causal_gemma_image_does_not_match(gemma, monkeypatch):
    monkeypatch.setattr("phasesplit.engine.execution.inputs.image_rows", lambda step: ())
    with Cluster(gemma) as cluster, pytest.raises(AssertionError):
        chat(cluster, gemma, picture(), "what")


def test_a_cache_hit_that_would_end_inside_a_gemma_image_stops_before_it(gemma, embedded):
    opening = "a long opening"
    first, *_, last = image_positions(gemma, opening, picture())
    # What the two prompts share has its last full block inside the image.
    assert 16 <= first < (last + 5) // 16 * 16 <= last
    with FixedSplit(gemma, prefix_cache=True) as cluster:
        chat(cluster, gemma, opening, picture(), "x is the first of the questions")
        second = chat(cluster, gemma, opening, picture(), "y")
    assert second.usage.cached_tokens == first // 16 * 16
    assert len(embedded[0]) == 1


def test_the_same_image_is_shared_and_another_never(model, embedded):
    opening, question = "a long opening, as before ", "and what is in the picture that you see"
    first = image_positions(model, opening, picture())[0]
    with FixedSplit(model, prefix_cache=True, step_tokens=13) as cluster:
        cold = chat(cluster, model, opening, picture(1), question)
        tiles = len(embedded[0])
        again = chat(cluster, model, opening, picture(1), question)
        assert again.usage.cached_tokens == (cold.usage.prompt_tokens - 1) // 16 * 16
        assert len(embedded[0]) == tiles
        other = chat(cluster, model, opening, picture(2), question)
        assert other.usage.cached_tokens == first // 16 * 16 > 0
        assert other.logprobs != cold.logprobs
        salted = chat(cluster, model, opening, picture(1), question, cache_salt="apart")
        assert (salted.usage.cached_tokens, len(embedded[0])) == (0, 3 * tiles)


@pytest.mark.usefixtures("eager_loads")
def test_the_kv_tier_gives_back_the_same_image_and_never_another(
    model, embedded, tmp_path, monkeypatch
):
    opening, question = "a long opening, as before ", "and what is in the picture that you see"
    with Cluster(model, 0, 0, 1, kv_cache_dir=tmp_path) as cluster:
        submit = cluster.dispatcher.submit = Mock(wraps=cluster.dispatcher.submit)
        cold = chat(cluster, model, opening, picture(1), question)
        hashes, blocks = submit.call_args[0][0].short_hashes, (cold.usage.prompt_tokens - 1) // 16
        wait_for_hashes(cluster, hashes, blocks)

    def read_once_the_image_has_arrived(*arguments, read=TierStore.read):
        eventually(lambda: engine._images._tasks)
        return read(*arguments)

    with Cluster(model, 0, 0, 1, kv_cache_dir=tmp_path) as restarted:
        wait_for_hashes(restarted, hashes, blocks)
        other = chat(restarted, model, opening, picture(2), question)
        tiles, engine = len(embedded[0]), restarted.workers["mixed-0"].engine
        monkeypatch.setattr(TierStore, "read", read_once_the_image_has_arrived)
        again = chat(restarted, model, opening, picture(1), question)
    # With sliding windows it may be 0, since the tier has no window that ends before the image.
    assert other.usage.cached_tokens <= image_positions(model, opening, picture())[0]
    assert (again.usage.cached_tokens, len(embedded[0])) == (blocks * 16, tiles)


def test_an_image_that_begins_in_the_prompts_last_block_is_in_that_blocks_key():
    tiles = [Tile(b"one", 0, range(18, 22), False)]
    whole = hash_blocks(b"scope", [5] * 32, tiles)
    assert hash_blocks(whole[0], [5] * 16, tiles, first_block=1) == whole[1:]
    plain = hash_blocks(b"scope", [5] * 32)
    assert (plain[0] == whole[0], plain[1] == whole[1]) == (True, False)


def test_a_stream_with_an_image_survives_its_decode_worker(model):
    content = (picture(3), "what")
    with FixedSplit(model, decode=2) as cluster:
        for name in ("decode-0", "decode-1"):
            cluster.gates[name].close()
        stream = cluster.client.stream(asking(*content), **OPTIONS)
        held = eventually(lambda: [name for name, gate in cluster.gates.items() if gate.waiting])
        cluster.stop(held[0])
        for gate in cluster.gates.values():
            gate.open()
        list(stream)
    assert stream.reply.route.recoveries == 1
    assert_matches(stream.reply, model, *content)


def test_a_slow_image_holds_up_no_text_and_a_cancel_stops_it(idefics, embedded):
    tiles, gate = embedded
    gate.clear()
    with FixedSplit(idefics) as cluster:
        stream = cluster.client.stream(asking(picture(4)), **OPTIONS)
        eventually(lambda: tiles)
        chat(cluster, idefics, "a text alone")
        stream.close()
        eventually(cluster.is_idle)
        gate.set()
        eventually(lambda: not cluster.workers["prefill-0"].engine._images._tasks)
    assert len(tiles) == 1


def test_an_encoder_that_fails_costs_only_that_request(idefics, served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(VisionEncoder, "embed", lambda *_: 1 / 0)
        with pytest.raises(Unavailable, match="could not encode an image: division by zero"):
            served.client.chat(asking(picture(5)))
    assert chat(served, idefics, picture(5)).route.recoveries == 0


def test_the_choices_of_a_request_encode_its_image_once(idefics, served, embedded):
    body = {"messages": asking(url_part(file_of(picture(14)))), "n": 5, "max_tokens": 2}
    assert served.http("/v1/chat/completions", body)[0] == 200
    assert len(embedded[0]) == idefics.inputs(picture(14))["pixel_values"].shape[1]


def test_choices_that_run_together_keep_one_copy_of_their_image(idefics, embedded):
    _, gate = embedded
    body = {"messages": asking(url_part(file_of(picture(14)))), "n": 5, "max_tokens": 2}
    # With the prefix cache, the later choices would wait in the router for the first one's KV.
    with FixedSplit(idefics, prefix_cache=False) as cluster, ThreadPoolExecutor() as threads:
        encoding = cluster.workers["prefill-0"].engine._images
        gate.clear()
        try:
            reply = threads.submit(cluster.http, "/v1/chat/completions", body)
            eventually(lambda: len(encoding._tasks) == 2)  # A worker gets two at a time.
            copies = len(encoding._waiting)
        finally:
            gate.set()
    assert (reply.result()[0], copies) == (200, 1)


@pytest.mark.slow
def test_smolvlm_describes_a_photograph_as_transformers_does(tmp_path):
    source.fetch_weights(SMOLVLM, folder := source.locate(SMOLVLM))
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    # One tile. All 17 take minutes on a CPU.
    edit_json(tmp_path / "preprocessor_config.json", size={"longest_edge": 512})
    photo = Path(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    model, question = VisionCheckpoint(tmp_path), "What is this person wearing?"
    messages = asking(url_part(photo.read_bytes()), {"type": "text", "text": question})
    with Cluster(model) as cluster, cluster.openai() as openai:
        reply = openai.chat.completions.create(
            model=str(model), messages=messages, max_tokens=8, temperature=0
        )
    inputs = model.inputs(Image.open(photo), question)
    token_ids, _ = model.greedy(inputs, reply.usage.completion_tokens)
    assert reply.choices[0].message.content == model.processor.decode(
        token_ids, skip_special_tokens=True
    )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
