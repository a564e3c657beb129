"""The router benchmark's fake worker encodes its own messages, so it must follow `worker.proto`."""

from benchmarks.router import router_before_fake_workers
from benchmarks.support.fake_worker import Steps
from phasesplit import Client


def test_fake_workers_serve_a_split_request(tiny):
    with (
        router_before_fake_workers(str(tiny), 2, 0, Steps(0.001), is_split=True) as router,
        Client(router.grpc) as client,
    ):
        reply = client.generate("Hello", max_tokens=5)
    assert reply.usage.completion_tokens == 5
    assert (reply.route.prefill_worker, reply.route.decode_worker) == ("prefill-0", "decode-0")
