"""Images through the split, the cache and recovery, against transformers."""

import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import torch
from openai import BadRequestError
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

from phasesplit import InvalidRequest, Unavailable
from phasesplit.core.block_hashes import hash_blocks
from phasesplit.core.errors import StartupError
from phasesplit.core.images import Tile
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.settings import EngineSettings, KernelChoice
from phasesplit.engine.startup.loading import load_engine
from phasesplit.model import source
from phasesplit.model.config import read_config
from phasesplit.model.siglip import SiglipLayers
from phasesplit.model.vision import VisionEncoder
from phasesplit.model.weights import FileWeights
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
    write_gemma,
    write_idefics,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return write_idefics(tmp_path_factory.mktemp("idefics"))


@pytest.fixture(params=["gemma", "idefics"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def served(idefics):
    with FixedSplit(idefics, prefix_cache=True) as cluster:
        yield cluster


def asking(*content):
    parts = [file_of(each) if isinstance(each, Image.Image) else each for each in content]
    return [{"role": "user", "content": parts}]


def assert_matches(reply, model, *content):
    inputs = model.inputs(*content)
    token_ids, logprobs = model.greedy(inputs, len(reply.token_ids))
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.token_ids == token_ids
    assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs, abs=2e-3)


def chat(cluster, model, *content, **options):
    reply = cluster.client.chat(asking(*content), **OPTIONS, **options)
    assert_matches(reply, model, *content)
    return reply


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


@pytest.fixture
def embedded(monkeypatch):
    """The tiles that any worker has encoded. The test may hold them up."""
    tiles, embed = [], VisionEncoder.embed
    gate = threading.Event()
    gate.set()

    def counting(self, tile, threads):
        tiles.append(tile)
        gate.wait()
        return embed(self, tile, threads)

    monkeypatch.setattr(VisionEncoder, "embed", counting)
    yield tiles, gate
    gate.set()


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


@pytest.mark.parametrize("size", [(1, 1), (24, 24), (500, 3), (3, 500), (73, 49), (49, 73)])
def test_any_shape_has_transformers_tokens(idefics, served, size):
    image = picture(6, *size)
    reply = served.client.chat(asking(image), **OPTIONS)
    assert_matches(reply, idefics, image)


def _with_alpha():
    image = picture(7, channels=4)
    colours, alpha = np.split(np.array(image) / 255, [3], axis=2)
    on_white = (colours * alpha + 1 - alpha) * 255
    return file_of(image), Image.fromarray(on_white.round().astype(np.uint8))


def _rotated():
    exif, lying = Image.Exif(), picture(8)
    exif[ExifTags.Base.Orientation] = 6  # To be shown a quarter turn clockwise.
    file = file_of(lying, "JPEG", exif=exif)
    return file, Image.fromarray(np.rot90(np.array(Image.open(io.BytesIO(file))), -1))


def _sixteen_bits():
    grey = picture(9).convert("L")
    return file_of(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey.convert("RGB")


FILES = {
    "alpha": _with_alpha,
    "rotated JPEG": _rotated,
    "16-bit grey": _sixteen_bits,
    "grey": lambda: (file_of(grey := picture(10).convert("L")), grey.convert("RGB")),
    "WebP": lambda: (file_of(picture(11), "WEBP", lossless=True), picture(11)),
    "GIF": lambda: (file_of(picture(12), "GIF"), picture(12)),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_seen_as_a_person_would_see_it(idefics, served, kind):
    file, seen = FILES[kind]()
    assert_matches(served.client.chat(asking(file), **OPTIONS), idefics, seen)


def test_every_way_to_send_an_image_gives_one_reply(idefics, served, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(file := file_of(picture(13)))
    for part in (file, path, {"type": "image", "image": str(path)}, url_part(file)):
        reply = served.client.chat(asking(part, "what"), **OPTIONS)
        assert_matches(reply, idefics, picture(13), "what")
    messages = asking(url_part(file), {"type": "text", "text": "what"})
    with served.openai() as openai:
        choices = openai.chat.completions.create(
            model=str(idefics), messages=messages, n=2, max_tokens=6, temperature=0
        ).choices
    assert [choice.message.content for choice in choices] == [reply.text] * 2
    tokens = json.loads(served.http("/tokenize", {"messages": messages})[2])["tokens"]
    assert tokens == idefics.inputs(picture(13), "what")["input_ids"][0].tolist()


def _url(url):
    return {"type": "image_url", "image_url": {"url": url}}


REFUSALS = {
    "Image 1 is damaged, or is none of PNG": lambda: [url_part(b"not a picture")],
    "none of PNG, JPEG": lambda: [url_part(file_of(picture(), "TIFF"))],
    "Image 2 is damaged": lambda: [url_part(file := file_of(picture())), url_part(file[:-90])],
    "9000 x 9000 pixels. The limits are 64,000,000": lambda: [
        url_part(file_of(Image.new("1", (9000, 9000))))
    ],
    "32,768 on a side": lambda: [url_part(file_of(Image.new("1", (1, 32_769))))],
    "in all. The limit is 200,000,000": lambda: (
        [url_part(file_of(Image.new("1", (8000, 8000))))] * 4
    ),
    "far too many pixels": lambda: [url_part(file_of(Image.new("1", (14_000, 14_000))))],
    "33 images. The limit is 32": lambda: [url_part(file_of(picture()))] * 33,
    "but the context holds 2048": lambda: [url_part(file_of(picture()))] * 32,
    "cannot contain <image>": lambda: [
        url_part(file_of(picture())),
        {"type": "text", "text": "<image>"},
    ],
    "No URL is fetched": lambda: [_url("https://example.invalid/cat.png")],
    "must hold the image itself": lambda: [_url("file:///picture.png")],
    "not valid base64": lambda: [_url("data:image/png;base64,é")],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_image_is_refused_before_the_stream_opens(idefics, served, message):
    messages = asking(*REFUSALS[message]())
    with served.openai() as openai, pytest.raises(BadRequestError, match=message):
        openai.chat.completions.create(model=str(idefics), messages=messages, stream=True)
    with pytest.raises(InvalidRequest, match=message):
        served.client.chat(messages)


def test_the_responses_api_takes_images_from_a_user_and_from_a_tool(served):
    part = url_part(file_of(picture()))
    image = {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}

    def respond(*items):
        return openai.responses.create(input=list(items), max_output_tokens=6, temperature=0)

    def tokens_with_result(output):
        result = {"type": "function_call_output", "call_id": "1", "output": output}
        return respond(*asking(), call, result).usage.input_tokens

    with served.openai() as openai:
        chat = openai.chat.completions.create(
            model="", messages=asking(part), max_tokens=6, temperature=0
        )
        response = respond(*asking(image))
        image_tokens = response.usage.input_tokens - respond(*asking()).usage.input_tokens
        assert tokens_with_result([image]) - tokens_with_result("") >= image_tokens > 1

    assert response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens


def test_the_server_reads_no_path_and_the_client_names_a_missing_one(served, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(file_of(picture()))
    body = {"messages": asking({"type": "image", "image": str(path)})}
    assert served.http("/v1/chat/completions", body)[0] == 400
    calls = [{"function": {"name": "a"}}]
    body = {"messages": [asking(url_part(path.read_bytes()))[0] | {"tool_calls": calls}]}
    assert served.http("/v1/chat/completions", body)[0] == 400
    with pytest.raises(InvalidRequest, match=r"Cannot read .*gone\.png: No such file"):
        served.client.chat(asking(tmp_path / "gone.png"))
    with pytest.raises(InvalidRequest, match="Only a user's message"):
        served.client.chat([{"role": "system", "content": [path]}])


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
