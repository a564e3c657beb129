"""Image uploads, the encoder, KV fetches and links: a failure ends a request, or is fatal."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from phasesplit import Unavailable
from phasesplit.engine import image_encoding
from phasesplit.engine.watchdog import EngineHung
from phasesplit.model.vision import VisionEncoder
from router.workers import connection, image_uploader
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.vision import file_of, picture, url_part, write_idefics


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return write_idefics(tmp_path_factory.mktemp("idefics"))


@pytest.fixture(scope="module")
def served(idefics):
    with FixedSplit(idefics, 0, 0, 1) as cluster:
        ask(cluster, 0)  # Loads the encoder.
        yield cluster


@pytest.fixture
def released():
    event = threading.Event()
    yield event
    event.set()


def messages_with(seed):
    return [{"role": "user", "content": [url_part(file_of(picture(seed)))]}]


def ask(cluster, seed):
    return cluster.client.chat(messages_with(seed), max_tokens=2)


def test_the_choices_of_a_request_upload_its_image_once(served, monkeypatch):
    engine, uploads = served.workers["mixed-0"].engine, []
    add_images = engine.add_images
    monkeypatch.setattr(
        engine, "add_images", lambda id_, files: uploads.extend(files) or add_images(id_, files)
    )

    body = {"messages": messages_with(1), "n": 5, "max_tokens": 2}

    assert served.http("/v1/chat/completions", body)[0] == 200
    assert uploads == [file_of(picture(1))]


def test_an_upload_that_keeps_failing_fails_its_request_and_holds_up_no_other(served, monkeypatch):
    engine, refused = served.workers["mixed-0"].engine, []
    add_images = engine.add_images

    def refuse_one(attempt_id, files):
        if files == [file_of(picture(2))]:
            refused.append(attempt_id)
            raise ValueError("the cause")
        return add_images(attempt_id, files)

    monkeypatch.setattr(engine, "add_images", refuse_one)
    monkeypatch.setattr(image_uploader, "_RETRY_AFTER_S", 600)
    with served.client.stream(messages_with(2)):
        eventually(lambda: refused)
        assert ask(served, 3).token_ids
    refused.clear()
    monkeypatch.setattr(image_uploader, "_RETRY_AFTER_S", 0)
    with pytest.raises(Unavailable, match=r"could not be sent.*the cause"):
        ask(served, 2)
    assert len(refused) == image_uploader._MAX_TRIES


def test_a_file_that_hangs_its_decoder_costs_only_its_request(served, monkeypatch, released):
    with monkeypatch.context() as patch:
        patch.setattr(image_encoding, "TILE_TIMEOUT_S", 0.05)
        patch.setattr(VisionEncoder, "preprocess", lambda *_: released.wait())
        with pytest.raises(Unavailable, match=r"no progress for 0\.05 s"):
            ask(served, 4)
    assert ask(served, 5).token_ids


def test_a_hung_encoder_fails_its_request_and_another_worker_takes_the_rest(
    idefics, monkeypatch, released
):
    with FixedSplit(idefics, 0, 0, 1) as cluster, ThreadPoolExecutor() as threads:
        with monkeypatch.context() as patch:
            patch.setattr(image_encoding, "TILE_TIMEOUT_S", 0.5)
            patch.setattr(VisionEncoder, "preprocess", lambda *_: [None])
            patch.setattr(VisionEncoder, "embed", lambda *_: released.wait())
            with pytest.raises(Unavailable, match="no progress"):
                ask(cluster, 6)
        later = threads.submit(ask, cluster, 7)
        eventually(cluster._tasks["mixed-0"].done)
        with pytest.raises(EngineHung, match="image encoder"):
            cluster.stop("mixed-0")
        cluster.add_worker("mixed-0")
        assert later.result().token_ids


@pytest.mark.parametrize("kind", [ValueError, asyncio.CancelledError])
def test_a_fetch_task_that_raises_has_its_request_resubmitted(tiny, monkeypatch, caplog, kind):
    def fail_once(*_):
        monkeypatch.undo()
        raise kind

    with FixedSplit(tiny) as cluster:
        monkeypatch.setattr(cluster.workers["decode-0"].engine.scheduler, "receive_kv", fail_once)
        reply = cluster.client.generate([5], max_tokens=4, temperature=0, ignore_eos=True)
    assert (reply.token_ids, reply.route.recoveries) == (tiny.greedy([5], 4), 1)
    assert "Fetching KV failed" in caplog.text


def test_a_connection_task_that_raises_ends_the_router(tiny, monkeypatch):
    monkeypatch.setattr(connection, "open_worker_channel", lambda *_: 1 / 0)
    with FixedSplit(tiny, 0, 0, 0) as cluster:
        cluster.add_worker("mixed-0")
        eventually(cluster._tasks["router"].done)
        with pytest.raises(ZeroDivisionError):
            cluster.stop("router")
