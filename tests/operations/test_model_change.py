"""The steps of docs/upgrades.md, behind a real nginx with the file in deploy/nginx."""

import contextlib
import getpass
import json
import re
import signal
import time
from urllib.request import urlopen

import pytest

from phasesplit import Client
from tests.deploy.files import DEPLOY
from tests.deploy.programs import free_ports, is_listening, running
from tests.operations.steady_callers import (
    MODEL_NAME,
    OPTIONS,
    PROMPT,
    SteadyCallers,
    expected_text,
)
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import write_checkpoint, write_tokenizer
from tests.support.processes import Server

MAIN_CONFIG = """
daemon off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    include phasesplit.conf;
}
"""
# The gRPC port and the HTTP port of each, in the shipped file.
PUBLIC, BLUE, GREEN = (50051, 8000), (50052, 8001), (50053, 8002)


class Nginx:
    """The shipped file, with free ports and a folder of its own."""

    def __init__(self, folder):
        self._ports = dict(zip(PUBLIC + BLUE + GREEN, free_ports(6), strict=True))
        self.grpc, self.http = (f"127.0.0.1:{port}" for port in self.ports(PUBLIC))
        self.green_file, self.log = folder / "phasesplit-green", folder / "error.log"
        text = (DEPLOY / "nginx/phasesplit.conf").read_text().replace("/etc/nginx", str(folder))
        (folder / "phasesplit.conf").write_text(self.move_ports(text))
        (folder / "nginx.conf").write_text(MAIN_CONFIG)
        self.flags = ("-p", folder, "-c", folder / "nginx.conf", "-e", self.log)

    def ports(self, shipped):
        return [self._ports[port] for port in shipped]

    def move_ports(self, text):
        return re.sub(r"(?<=127.0.0.1:)\d+", lambda port: str(self._ports[int(port[0])]), text)


@pytest.fixture
def nginx(tmp_path):
    proxy = Nginx(tmp_path)
    # As root, its workers would otherwise run as a user who cannot see the folder.
    with running("nginx", *proxy.flags, "-g", f"user {getpass.getuser()};"):
        eventually(lambda: all(map(is_listening, proxy.ports(PUBLIC))))
        yield proxy


@contextlib.contextmanager
def deployment(model, ports):
    """Yield a router, once it and its two workers are ready."""
    worker = ("worker", model, "--port", 0, "--dtype", "float32", "--kv-cache-tokens", 4096)
    with Server(*worker, "--threads", 1) as prefill, Server(*worker, "--threads", 1) as decode:
        flags = ("--prefill", prefill.address, "--decode", decode.address)
        flags += ("--port", ports[0], "--http-port", ports[1], "--served-model-name", MODEL_NAME)
        with Server("router", model, *flags, "--no-log-requests") as router:
            assert router.address
            yield router


def test_a_model_change_and_a_rollback_under_steady_load_fail_no_request(tiny, nginx, tmp_path):
    write_tokenizer(tmp_path / "new")
    new_model = write_checkpoint(tmp_path / "new", seed=1)
    old_text, new_text = expected_text(tiny), expected_text(new_model)
    assert old_text != new_text
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as blue_stack:
        blue = blue_stack.enter_context(deployment(tiny, nginx.ports(BLUE)))
        with SteadyCallers(nginx.grpc, nginx.http) as load:
            load.wait_for_more()
            stack.enter_context(deployment(new_model, nginx.ports(GREEN)))
            first_switch_s = time.monotonic()
            for switch in (nginx.green_file.touch, nginx.green_file.unlink):
                switch()
                load.wait_for_more()
            nginx.green_file.touch()
            last_switch_s = time.monotonic()
            time.sleep(1)
            blue.process.send_signal(signal.SIGTERM)
            assert blue.process.wait(60) == 0
            blue_stack.close()
            load.wait_for_more()
    before = {each.text for each in load.outcomes if each.ended_s < first_switch_s}
    after = {each.text for each in load.outcomes if each.began_s > last_switch_s}
    assert (before, after) == ({old_text}, {new_text})
    assert {each.text for each in load.outcomes} == {old_text, new_text}
    assert "[error]" not in nginx.log.read_text()
    print(f"{len(load.outcomes)} requests, and none failed")


def test_open_streams_are_not_buffered_and_outlive_the_switch_and_sigterm(tiny, nginx):
    """The decode worker is held, so each stream has only its first token until after SIGTERM."""
    body = json.dumps({"prompt": PROMPT, "stream": True, **OPTIONS}).encode()
    with FixedSplit(tiny) as cluster:
        cluster.stop("router")
        pools = [f"--{spec.role}={spec.address}" for spec in cluster.specs.values()]
        grpc_port, http_port = nginx.ports(BLUE)
        flags = ("--port", grpc_port, "--http-port", http_port, "--policy", "static")
        with Server("router", tiny, *pools, *flags) as blue, Client(nginx.grpc, resume_for=0) as c:
            assert blue.address
            cluster.gates["decode-0"].close()
            with (
                urlopen(f"http://{nginx.http}/v1/completions", body, timeout=30) as events,
                c.stream(PROMPT, timeout=60, **OPTIONS) as stream,
            ):
                assert events.readline().startswith(b"data: {")
                chunks = iter(stream)
                first = next(chunks)
                nginx.green_file.touch()
                blue.process.send_signal(signal.SIGTERM)
                eventually(lambda: "Waiting for running requests" in blue.log)
                cluster.gates["decode-0"].open()
                assert "".join(each.text for each in (first, *chunks)) == expected_text(tiny)
                assert events.read().rstrip().endswith(b"data: [DONE]")
            assert blue.process.wait(60) == 0
