"""What can go wrong while KV moves between workers."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from safetensors.torch import load_file, save_file

from decode_worker import receiver
from decode_worker.fetcher import MAX_STRIPES
from phasesplit import InvalidRequest
from phasesplit.core.errors import StartupError
from phasesplit.engine.execution.runtime import Runtime
from phasesplit.engine.settings import Dtype, KvCacheDtype, Quantization
from phasesplit.kv_transfer.frames import FRAME_BYTES, Kind, KvRegion, decode_frame
from phasesplit.kv_transfer.grpc_transport import KV_METHOD, KV_SERVICE
from phasesplit.kv_transfer.transport import KvRequest
from phasesplit.rpc.channels import WINDOW_BYTES
from prefill_worker import sender
from router.scheduling.dispatcher import UNREACHABLE_FOR_S
from tests.support.cluster import FixedSplit, eventually, run
from tests.support.models.checkpoints import edit_json, random_prompt, write_checkpoint
from tests.support.tampering import Pause, tampering

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = random_prompt(70)
every_transport = pytest.mark.usefixtures("kv_transport")


def flip(data, index):
    damaged = bytearray(data)
    damaged[index] ^= 1
    return bytes(damaged)


FAULTS = {
    "corrupt payload": lambda frame, data, attempt: [flip(data, -1)],
    "corrupt range": lambda frame, data, attempt: [flip(data, 28)],
    "missing": lambda frame, data, attempt: [],
    "repeated": lambda frame, data, attempt: [data, data],
    "cut short": lambda frame, data, attempt: [data[:-4]],
    "empty": lambda frame, data, attempt: [b""],
    "short but well signed": lambda frame, data, attempt: [
        frame._replace(payload=frame.payload[:-4]).encode(attempt)
    ],
    "of another attempt": lambda frame, data, attempt: [frame.encode(attempt + 1)],
}


def fetch(worker, attempt_id, end_token, heads=None, group=0):
    ((layers, _, kv_heads, _),) = worker.engine.staging.layout.groups
    region = KvRegion(group, range(len(layers)), range(end_token), range(heads or kv_heads))
    request = KvRequest(attempt_id, [region]).encode()
    with grpc.insecure_channel(f"127.0.0.1:{worker.port}") as channel:
        for data in channel.unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")(request):
            yield decode_frame(data, attempt_id)


@pytest.mark.parametrize("nth_frame", [0, 2], ids=["first", "last"])
@pytest.mark.parametrize("fault", FAULTS)
@every_transport
def test_a_bad_frame_is_detected_and_the_request_still_matches(tiny, monkeypatch, fault, nth_frame):
    monkeypatch.setattr(Runtime, "frame_bytes", 70 * 256)  # A frame for each layer.
    frames = iter(range(1000))

    async def tamper(frame, data, attempt):
        return FAULTS[fault](frame, data, attempt) if next(frames) == nth_frame else [data]

    with FixedSplit(tiny) as cluster, tampering(cluster, tamper):
        reply = cluster.client.generate(PROMPT, max_tokens=20, **GREEDY)
    assert reply.token_ids == tiny.greedy(PROMPT, 20)
    assert (reply.route.recoveries, next(frames) > 3) == (0, True), "it was not fetched again"


@pytest.mark.parametrize(("prefill", "way_around"), [(2, "prefill-1"), (1, "decode-0")])
@every_transport
def test_a_broken_pair_is_routed_around_and_later_tried_again(tiny, caplog, prefill, way_around):
    async def corrupt(frame, data, attempt):
        return [data if is_mended else flip(data, -1)]

    def route():
        reply = cluster.client.generate(PROMPT, max_tokens=20, **GREEDY)
        assert reply.token_ids == expected
        return reply.route.prefill_worker, reply.route.recoveries

    expected, is_mended = tiny.greedy(PROMPT, 20), False
    with FixedSplit(tiny, prefill) as cluster, tampering(cluster, corrupt):
        for name in list(cluster.dispatcher.cluster.workers)[:-1]:  # Ties go to the first.
            cluster.dispatcher.cluster.workers[name] = cluster.dispatcher.cluster.workers.pop(name)
        assert [route(), route()] == [(way_around, 1), (way_around, 0)]
        assert "decode-0 cannot fetch KV from prefill-0: a frame failed its checksum" in caplog.text
        is_mended, cluster.dispatcher._clock_s = True, lambda: time.monotonic() + UNREACHABLE_FOR_S
        eventually(lambda: route() == ("prefill-0", 0))


@every_transport
def test_a_stalled_transfer_is_abandoned_but_a_slow_prefill_is_not(tiny, monkeypatch):
    monkeypatch.setattr(receiver, "STALL_AFTER_S", 1.0)
    monkeypatch.setattr(sender, "WAITING_EVERY_S", 0.05)
    pause = Pause()

    async def stall_once(*arguments):
        return [arguments[1]] if pause.held else await pause(*arguments)

    with FixedSplit(tiny) as cluster, tampering(cluster, stall_once):
        assert cluster.client.generate(PROMPT, max_tokens=9, **GREEDY).route.kv_bytes
        assert pause.held
        cluster.gates["prefill-0"].close()
        threading.Timer(2.5, cluster.gates["prefill-0"].open).start()
        assert cluster.client.generate(PROMPT, max_tokens=9, **GREEDY).route.recoveries == 0


@every_transport
def test_kv_of_the_first_layer_arrives_while_the_prompt_is_still_being_computed(tiny, monkeypatch):
    monkeypatch.setattr(Runtime, "frame_bytes", 70 * 256)
    arrived = threading.Event()
    arrived_in_time = []

    async def watch(frame, data, attempt):
        arrived.set()
        return [data]

    with FixedSplit(tiny) as cluster, tampering(cluster, watch):
        runner = cluster.workers["prefill-0"].engine.runner
        launch = runner.launch

        def launch_with_pauses(step, on_layers_stored):
            def wait_for_a_frame(layer):
                on_layers_stored(layer)
                arrived_in_time.append(arrived.wait(20))

            return launch(step, wait_for_a_frame)

        runner.launch = launch_with_pauses
        reply = cluster.client.generate(PROMPT, max_tokens=5, **GREEDY)
    assert arrived_in_time == [True] * 3
    assert reply.token_ids == tiny.greedy(PROMPT, 5)


@every_transport
def test_a_late_frame_does_not_reach_the_next_owner_of_its_blocks(tiny):
    pause, other = Pause(), random_prompt(70, seed=1)

    async def hold_the_first(*arguments):
        return [arguments[1]] if pause.held else await pause(*arguments)

    with FixedSplit(tiny, kv_cache_tokens=112) as cluster, tampering(cluster, hold_the_first):
        with cluster.client.stream(PROMPT, max_tokens=20, **GREEDY):
            eventually(lambda: pause.held)
        cluster.gates["decode-0"].close()
        stream = cluster.client.stream(other, max_tokens=20, **GREEDY)
        eventually(lambda: cluster.gates["decode-0"].waiting)
        pause.resume()
        cluster.gates["decode-0"].open()
        assert [token for chunk in stream for token in chunk.token_ids] == tiny.greedy(other, 20)


def test_fetching_a_released_attempt_or_beyond_its_tokens_is_an_error(split):
    prefill = split.workers["prefill-0"]
    split.gates["prefill-0"].close()
    stream = split.client.stream(PROMPT, max_tokens=5, **GREEDY)
    (attempt_id,) = eventually(lambda: list(prefill.engine.scheduler.sequences))
    with pytest.raises(grpc.RpcError) as beyond:
        list(fetch(prefill, attempt_id, len(PROMPT) + 1))
    with pytest.raises(grpc.RpcError, match="holds the KV heads 0 to 1"):
        list(fetch(prefill, attempt_id, len(PROMPT), heads=3))
    with pytest.raises(grpc.RpcError, match="1 layer groups, and no group 1"):
        list(fetch(prefill, attempt_id, len(PROMPT), group=1))
    split.gates["prefill-0"].open()
    list(stream)
    eventually(split.is_idle)
    with pytest.raises(grpc.RpcError) as released:
        list(fetch(prefill, attempt_id, len(PROMPT)))
    assert beyond.value.code() == grpc.StatusCode.OUT_OF_RANGE
    assert released.value.code() == grpc.StatusCode.NOT_FOUND


def test_an_empty_range_still_ends_with_the_first_token(tiny):
    pause = Pause()
    with FixedSplit(tiny) as cluster, tampering(cluster, pause):
        with cluster.client.stream(PROMPT, max_tokens=5, **GREEDY) as stream:
            next(stream)  # The first token does not wait for the transfer.
            (attempt_id,) = cluster.dispatcher.active
            frames = list(fetch(cluster.workers["prefill-0"], attempt_id, 0))
    assert [frame.kind for frame in frames] == [Kind.HEADER, Kind.TRAILER]


def test_a_paused_receiver_holds_up_the_sender_and_nothing_is_freed_early(
    tmp_path, monkeypatch, kv_transport
):
    # 2,000 tokens make 98 MB of KV, far more than gRPC buffers.
    shape = {"num_hidden_layers": 24, "num_attention_heads": 1, "num_key_value_heads": 1}
    wide = write_checkpoint(tmp_path, head_dim=256, initializer_range=0.05, **shape)
    prompt, may_store, read_bytes = random_prompt(2000), threading.Event(), []
    with FixedSplit(wide) as cluster:
        # Left to itself, gRPC would widen its window during this transfer.
        cluster.client.generate(prompt, max_tokens=2, **GREEDY)
        eventually(cluster.is_idle)
        sending, receiving = (each.engine.staging for each in cluster.workers.values())
        read, write = sending.read, receiving.write
        sending.read = lambda *args: (read_bytes.append(len(args[-1])), read(*args))
        receiving.write = lambda *args: (may_store.wait(), write(*args))
        monkeypatch.setattr(receiver, "STALL_AFTER_S", 200)
        stream = cluster.client.stream(prompt, max_tokens=4, **GREEDY)
        next(stream)
        read_while_paused = sum(read_bytes)
        assert cluster.state_of("prefill-0").used_blocks == 125
        may_store.set()
        list(stream)
    # Each stripe may have a full window, a frame that overlaps its end, and two frames at each end.
    # A plain socket's window is the kernel's own, which may be tens of megabytes.
    if kv_transport != "socket":
        most_bytes = MAX_STRIPES * (WINDOW_BYTES + 5 * FRAME_BYTES)
        assert read_while_paused <= most_bytes < sum(read_bytes) / 1.5
    assert (stream.reply.token_ids, stream.reply.route.recoveries) == (wide.greedy(prompt, 4), 0)


@pytest.mark.parametrize("stage", ["queue", "prefill", "transfer", "decode"])
@every_transport
def test_leaving_at_any_stage_stops_the_work_and_frees_everything(tiny, stage):
    pause = Pause()
    with (
        FixedSplit(tiny, kv_cache_tokens=2048, step_tokens=32) as cluster,
        tampering(cluster, pause),
    ):
        gate = cluster.gates["decode-0" if stage == "decode" else "prefill-0"]
        if stage != "transfer":
            gate.close()
            pause.resume()
        streams = [cluster.client.stream(random_prompt(1100), max_tokens=900, **GREEDY)]
        eventually(lambda: pause.held if stage == "transfer" else gate.waiting)
        if stage == "queue":
            streams.append(cluster.client.stream(random_prompt(1100), max_tokens=9))
            eventually(lambda: cluster.client.status().queued)
            streams.pop().close()
            eventually(lambda: not cluster.client.status().queued)
        (request,) = cluster.dispatcher.active.values()
        streams.pop().close()
        eventually(lambda: not cluster.dispatcher.active)
        gate.open()
        eventually(cluster.is_idle)
        assert len(request.tokens) <= 1


@pytest.mark.parametrize(
    "field", ["weights", "dtype", "quantization", "kv_cache_dtype", "rope", "max_model_len"]
)
def test_a_worker_that_differs_is_refused_with_the_fields_name(tiny, tmp_path, field):
    model = shutil.copytree(tiny.folder, tmp_path / "model")
    if field == "weights":
        tensors = load_file(model / "model.safetensors")
        tensors["model.layers.1.self_attn.k_proj.weight"][0, 0] += 1
        save_file(tensors, model / "model.safetensors")
    elif field == "rope":
        edit_json(model / "config.json", rope_parameters={"rope_theta": 20_000})
    values = {"dtype": Dtype.FLOAT16, "quantization": Quantization.INT8, "max_model_len": 100}
    values["kv_cache_dtype"] = KvCacheDtype.FP8
    with FixedSplit(tiny, prefill=1, decode=0, dtype=Dtype.BFLOAT16) as cluster:
        eventually(lambda: cluster.state_of("prefill-0").state == "ready")
        cluster.add_worker("decode-1", model, **{field: values[field]} if field in values else {})
        with pytest.raises(
            StartupError,
            match=f"decode-1.*(router's|other workers): (attention.)?{field} is [^;]*$",
        ):
            run(cluster.router.wait_until_ready())
        assert cluster.state_of("decode-1").state == "refused"
        cluster.add_worker("decode-0")
        eventually(lambda: cluster.state_of("decode-0").state == "ready")
        run(cluster.router.wait_until_ready())  # Both phases are served without the refused one.
        assert cluster.client.generate([5], max_tokens=3).route.decode_worker == "decode-0"


@every_transport
def test_kv_from_a_worker_with_another_fingerprint_is_not_used(tiny, caplog):
    with FixedSplit(tiny) as cluster:
        sender = cluster.workers["prefill-0"].engine
        sender.fingerprint = {**sender.fingerprint, "dtype": "float16"}
        assert cluster.client.generate(PROMPT, max_tokens=20, **GREEDY).route.kv_bytes == 0
    assert "another model: dtype is float16" in caplog.text


@pytest.mark.parametrize("pools", [(1, 1, 0), (0, 0, 2), (1, 0, 1), (0, 1, 1), (1, 1, 2)])
def test_four_six_block_prompts_all_finish_in_pools_of_ten(tiny, pools):
    prompts = [random_prompt(96, seed) for seed in range(4)]
    with FixedSplit(tiny, *pools, kv_cache_tokens=160) as cluster, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda p: cluster.client.generate(p, max_tokens=64, **GREEDY), prompts)
        assert [reply.token_ids for reply in replies] == [tiny.greedy(p, 64) for p in prompts]


def test_a_request_that_can_never_fit_is_refused_with_its_size_and_the_limit(tiny):
    with FixedSplit(tiny, kv_cache_tokens=160) as cluster:
        with pytest.raises(InvalidRequest, match=r"make 161, but a worker's KV pool holds 160"):
            cluster.client.generate(random_prompt(100), max_tokens=61)
