"""Setting up direct KV connections: who may connect, TLS, the fallback, and `status`."""

import gc
import socket
import ssl
import time
from pathlib import Path

import grpc
import pytest

from phasesplit.engine.settings import KvTransportChoice
from phasesplit.kv_transfer.direct import transport as direct
from phasesplit.kv_transfer.direct.listener import TOKEN_BYTES
from phasesplit.kv_transfer.grpc_transport import KV_SERVICE
from phasesplit.rpc.credentials import WORKER_TLS_NAME, WorkerAccess, bearer, read_identity
from phasesplit.v1.worker_pb2 import DirectOffer
from phasesplit_app.cli.status import status
from tests.support.certificates import needs_openssl, write_certificate
from tests.support.cluster import FixedSplit, act_as_separate_hosts, eventually, run
from tests.support.models.checkpoints import random_prompt
from tests.support.tampering import Pause, tampering

DIRECT = KvTransportChoice.DIRECT
PROMPT = random_prompt(70)


def transport_used(cluster, tiny):
    reply = cluster.client.generate(PROMPT, max_tokens=9, temperature=0, ignore_eos=True)
    assert (reply.token_ids, reply.route.recoveries) == (tiny.greedy(PROMPT, 9), 0)
    (link,) = cluster.client.status().kv_links
    assert (link.sender, link.receiver) == ("prefill-0", "decode-0")
    assert link.bytes_per_s > 0
    return link.transport


def ask_for_offer(worker, secret):
    with grpc.insecure_channel(f"127.0.0.1:{worker.port}") as channel:
        method = channel.unary_unary(f"/{KV_SERVICE}/{direct.OPEN_METHOD}")
        return DirectOffer.FromString(method(b"", metadata=bearer(secret)))


def answer_to(offer, token):
    with socket.create_connection(("127.0.0.1", offer.port), 10) as sock:
        try:
            sock.sendall(token)
            return sock.recv(TOKEN_BYTES)
        except ConnectionError:
            return b""


def test_status_shows_the_transport_and_its_rate(tiny, kv_transport, capsys):
    with FixedSplit(tiny) as cluster:
        assert [transport_used(cluster, tiny) for _ in range(5)] == [kv_transport] * 5
        status(client=cluster.client)
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "B/s" in line)
    assert all(part in row for part in ("prefill-0", "decode-0", kv_transport))


def test_a_connection_needs_an_unused_token_and_a_token_needs_the_secret(tiny):
    with FixedSplit(tiny, workers=WorkerAccess(("between-us",)), kv_transport=DIRECT) as cluster:
        worker = cluster.workers["prefill-0"]
        with pytest.raises(grpc.RpcError, match="cluster secret is missing or wrong"):
            ask_for_offer(worker, "a-guess")
        offer, spare = (ask_for_offer(worker, "between-us") for _ in range(2))
        assert answer_to(offer, bytes(TOKEN_BYTES)) == b""
        assert answer_to(offer, offer.receiver_token) == offer.sender_token
        assert answer_to(offer, offer.receiver_token) == b""
        with pytest.raises(ConnectionError):
            direct.connect_shared_memory(offer)
        spare.sender_token = bytes(TOKEN_BYTES)
        with pytest.raises(ConnectionError, match="did not come from the sender"):
            direct.connect_shared_memory(spare)
        assert transport_used(cluster, tiny) == "shared memory"


@needs_openssl
def test_sockets_use_the_workers_tls(tiny, tmp_path, monkeypatch):
    act_as_separate_hosts(monkeypatch)
    certificate, key = write_certificate(tmp_path, WORKER_TLS_NAME)
    access = WorkerAccess((), read_identity(certificate, key, ""), certificate.read_bytes())
    with FixedSplit(tiny, workers=access, kv_transport=DIRECT) as cluster:
        assert transport_used(cluster, tiny) == "socket"
        listener = cluster.workers["prefill-0"]._transport._listener
        (connection,) = listener._connections
        assert isinstance(connection._socket, ssl.SSLSocket)
        offer = listener.offer()
        assert answer_to(offer, offer.receiver_token) != offer.sender_token


def test_a_sender_without_the_flag_is_fetched_from_over_grpc(tiny, caplog):
    with FixedSplit(tiny, prefill=1, decode=0) as cluster:
        cluster.add_worker("decode-0", kv_transport=DIRECT)
        run(cluster.router.wait_until_ready())
        for _ in range(2):
            used = transport_used(cluster, tiny)
            assert used == "grpc (fallback: the sender has no --kv-transport direct)"
    assert caplog.text.count("over gRPC instead of directly") == 1


def test_a_blocked_port_falls_back_to_grpc_and_is_tried_again_later(tiny, monkeypatch):
    act_as_separate_hosts(monkeypatch)
    monkeypatch.setattr(direct, "RETRY_DIRECT_AFTER_S", 0.2)
    monkeypatch.setattr(direct, "HANDSHAKE_TIMEOUT_S", 0.5)
    with FixedSplit(tiny, kv_transport=DIRECT) as cluster:
        listener = cluster.workers["prefill-0"]._transport._listener
        with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
            patch.setattr(listener, "_tcp", silent)  # Offers now name a port that never answers.
            assert "fallback: cannot connect to port" in transport_used(cluster, tiny)
        time.sleep(0.2)
        eventually(lambda: transport_used(cluster, tiny) == "socket")


def test_a_sender_that_restarts_on_its_port_is_connected_to_again(tiny, kv_transport):
    with FixedSplit(tiny) as cluster:
        transport_used(cluster, tiny)
        port, old = (
            cluster.workers["prefill-0"].port,
            cluster.dispatcher.cluster.workers["prefill-0"],
        )
        cluster.stop("prefill-0")
        cluster.add_worker("prefill-0", port=port)
        eventually(lambda: cluster.dispatcher.cluster.workers.get("prefill-0", old) is not old)
        assert transport_used(cluster, tiny) == kv_transport


def test_a_cancelled_transfer_unmaps_its_shared_memory_without_a_garbage_collection(tiny, request):
    def mapped_rings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "memfd:phasesplit-kv" in line}

    gc.disable()
    request.addfinalizer(gc.enable)
    pause, before = Pause(), mapped_rings()
    with FixedSplit(tiny, kv_transport=DIRECT) as cluster, tampering(cluster, pause):
        with cluster.client.stream(PROMPT, max_tokens=9):
            eventually(lambda: pause.held)
            assert len(mapped_rings() - before) == 2
        eventually(lambda: mapped_rings() <= before)
