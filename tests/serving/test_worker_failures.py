"""Workers that die, freeze, hang or are cut off, as real processes."""

import asyncio
import contextlib
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from phasesplit import Unavailable
from phasesplit.engine import watchdog
from router.scheduling.crashes import MAX_CRASHES
from router.workers import connection
from tests.support.cluster import Cluster, FixedSplit, eventually, run
from tests.support.faulty_worker import POISON
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import Server
from tests.support.recovery import LETTERS, PENALTIES, PROMPT, assert_same

pytestmark = pytest.mark.slow

OPTIONS = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 2, **PENALTIES}


@pytest.fixture
def start_worker(tiny, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(order=""):
            (orders := tmp_path / "orders").write_text(order)
            command = [sys.executable, "-m", "tests.support.faulty_worker", orders]
            flags = ("--port", 0, "--dtype", "float32", "--device", "cpu", "--threads", 1)
            return stack.enter_context(Server("worker", tiny, *flags, command=command))

        yield start


def join(cluster, name, port):
    cluster.point(name, port)
    eventually(lambda: cluster.state_of(name).state == "ready")


def port_of(server):
    return int(server.address.rpartition(":")[2])


def reference(tiny, **options):
    with Cluster(tiny, 0, 0, 1) as unsplit:
        return unsplit.client.generate(PROMPT, **options)


def test_the_limits_add_up_to_under_five_seconds():
    assert max(connection.HEARTBEAT_TIMEOUT_S, watchdog.HUNG_AFTER_S) + 2 * 0.25 < 5


@pytest.mark.parametrize(
    ("fault", "name", "position"),
    [
        ("SIGKILL", "prefill-0", 0),
        ("SIGSTOP", "prefill-0", 0),
        ("SIGSTOP", "decode-0", 9),
        ("hang", "decode-0", 9),
        ("device", "decode-0", 9),
    ],
)
def test_a_stream_goes_on_elsewhere(tiny, start_worker, fault, name, position):
    worker = start_worker(f"{fault} {position}")
    is_prefill = name == "prefill-0"
    with FixedSplit(tiny, 0, 0, 0) as cluster:
        join(cluster, name, port_of(worker))
        cluster.add_worker("decode-1" if is_prefill else "prefill-1")
        cluster.add_worker("prefill-1" if is_prefill else "decode-1")
        run(cluster.router.wait_until_ready())

        reply = cluster.client.generate(PROMPT, **OPTIONS)

        assert_same(reply, reference(tiny, **OPTIONS))
        assert (reply.route.recoveries, cluster.state_of(name).state) == (1, "connecting")
        if fault == "SIGSTOP":
            worker.process.send_signal(signal.SIGCONT)
            eventually(lambda: cluster.state_of(name).state == "ready")
        elif fault != "SIGKILL":
            assert worker.process.wait() == 1
            assert ("finished no layer" if fault == "hang" else "CUDA error") in worker.log


@pytest.mark.parametrize("inside", ["a JSON object", "a stop string"])
def test_decode_dies_inside_something_and_comes_back_on_another_port(tiny, start_worker, inside):
    schema = {"type": "object", "properties": {"long name": {"type": "string", "maxLength": 9}}}
    options = {"seed": 1, "json_schema": schema | {"required": ["long name"], "maxProperties": 1}}
    if inside == "a stop string":
        options = {"seed": 1, "logit_bias": LETTERS, "max_tokens": 30}
        options["stop"] = reference(tiny, **options | {"max_tokens": 12}).text[-10:]
    undisturbed = reference(tiny, **options)
    worker = start_worker(f"SIGKILL {len(undisturbed.token_ids) - 3}")
    with FixedSplit(tiny, 1, 0, 0) as cluster, ThreadPoolExecutor() as pool:
        join(cluster, "decode-0", port_of(worker))
        run(cluster.router.wait_until_ready())
        asking = pool.submit(cluster.client.generate, PROMPT, **options)
        eventually(lambda: cluster.dispatcher.recoveries)
        cluster.add_worker("decode-0")

        assert_same(asking.result(), undisturbed)
    assert undisturbed.finish_reason == "stop"
    assert inside == "a stop string" or json.loads(undisturbed.text)


def test_one_long_layer_is_not_taken_for_a_hang(tiny, start_worker):
    with FixedSplit(tiny, 0, 1, 0) as cluster:
        join(cluster, "prefill-0", port_of(start_worker("compute 0")))
        run(cluster.router.wait_until_ready())
        reply = cluster.client.generate(PROMPT, **OPTIONS)
    assert (reply.route.recoveries, reply.timing.prefill_s > 5) == (0, True)


def test_a_thread_that_spins_for_ever_is_a_hang_in_the_end(tiny, monkeypatch):
    monkeypatch.setattr(watchdog, "COMPUTING_ALLOWANCE_S", 0.5)
    dog, is_over = watchdog.Watchdog(), False
    dog.is_busy = True

    def spin():
        while not is_over:
            pass

    with ThreadPoolExecutor(1) as pool:
        thread_id = pool.submit(threading.get_ident).result()
        pool.submit(spin)
        try:
            with pytest.raises(watchdog.EngineHung, match=r"0\.5 s"):
                run(dog.watch(thread_id))
        finally:
            is_over = True


def test_a_worker_that_is_cut_off_is_left_and_taken_back(tiny):
    """A relay that stops forwarding closes nothing, like a pulled cable."""
    is_open = asyncio.Event()

    async def forward(reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await is_open.wait()
                writer.write(data)

    async def relay(reader, writer):
        from_worker, to_worker = await asyncio.open_connection("127.0.0.1", worker.port)
        await asyncio.gather(forward(reader, to_worker), forward(from_worker, writer))

    async def call(function):
        function()

    with FixedSplit(tiny) as cluster:
        worker, gate = cluster.workers["decode-0"], cluster.gates["decode-0"]
        server = run(asyncio.start_server(relay, "127.0.0.1", 0))
        run(call(is_open.set))
        join(cluster, "decode-0", server.sockets[0].getsockname()[1])
        gate.close()
        stream = cluster.client.stream(PROMPT, **OPTIONS)
        eventually(lambda: gate.waiting)
        run(call(is_open.clear))
        gate.open()
        cluster.add_worker("decode-1")
        list(stream)
        assert_same(stream.reply, reference(tiny, **OPTIONS))
        assert stream.reply.route.decode_worker == "decode-1"
        run(call(is_open.set))
        eventually(lambda: cluster.state_of("decode-0").state == "ready")
        run(call(server.close))


def test_a_request_that_crashes_every_worker_fails_and_the_rest_are_served(tiny, start_worker):
    workers = [start_worker() for _ in range(MAX_CRASHES)]
    prompts = [random_prompt(50, seed) for seed in range(6)]
    greedy = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}
    with Cluster(tiny, 0, 0, 1) as cluster, ThreadPoolExecutor(7) as pool:
        cluster.stop("mixed-0")
        eventually(lambda: not cluster.dispatcher.cluster.workers)
        replies = [pool.submit(cluster.client.generate, each, **greedy) for each in prompts]
        poisoned = pool.submit(cluster.client.generate, POISON, **greedy)
        eventually(lambda: len(cluster.dispatcher.queue) == 7)
        for worker in workers:
            cluster.point("mixed-0", port_of(worker))
            assert worker.process.wait() == -signal.SIGKILL
            eventually(lambda: not cluster.dispatcher.cluster.workers)
        with pytest.raises(Unavailable, match="5 workers in a row were lost"):
            poisoned.result()
        cluster.add_worker("mixed-0")
        assert [each.result().token_ids for each in replies] == [
            tiny.greedy(p, 200) for p in prompts
        ]
