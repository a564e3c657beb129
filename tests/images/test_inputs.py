"""The files that callers send as images, the ways to send them, and those that are refused."""

import io
import json

import numpy as np
import pytest
from openai import BadRequestError
from PIL import ExifTags, Image

from phasesplit import InvalidRequest
from tests.images.chats import OPTIONS, asking, assert_matches
from tests.support.models.vision import file_of, picture, url_part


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
        completion = openai.chat.completions.create(
            model="", messages=asking(part), max_tokens=6, temperature=0
        )
        response = respond(*asking(image))
        image_tokens = response.usage.input_tokens - respond(*asking()).usage.input_tokens
        assert tokens_with_result([image]) - tokens_with_result("") >= image_tokens > 1

    assert response.output_text == completion.choices[0].message.content
    assert response.usage.input_tokens == completion.usage.prompt_tokens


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
