"""The commands, as real processes. Those that use `serve` start a real Ray."""

import json
import os
import re
import shutil
import signal
import socket

import psutil
import pytest
from openai import OpenAI

from phasesplit import Client
from tests.support.cluster import eventually
from tests.support.models.checkpoints import REAL_MODEL, edit_json, random_prompt
from tests.support.processes import COMMAND, Server, assert_short_error, is_alive, phasesplit

GREEDY = {"temperature": 0, "ignore_eos": True}
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_serve_answers_every_command_on_loopback_and_ctrl_c_leaves_no_process():
    with Server("serve", REAL_MODEL, "--port", 0) as server:
        at = ("--address", server.address)
        assert re.search(r"Paris.*\n.*prefill-0 -> .* of KV -> decode-0", server.log)
        generated = phasesplit("generate", "1, 2, 3,", "--max-tokens", 5, "--temperature", 0, *at)
        assert generated.stdout == " 4, 5\n"
        lines = "My name is Ada.\nWhat is my name?\n"
        chat = phasesplit("chat", "--temperature", 0, "--max-tokens", 20, *at, input=lines)
        first, second = map(int, re.findall(r"(\d+) tokens in", chat.stderr))
        assert second > first + 10, "the history was not sent"
        workers = json.loads(phasesplit("status", "--json", *at).stdout)["workers"]
        assert [(each["name"], each["state"]) for each in workers] == [
            ("prefill-0", "ready"),
            ("decode-0", "ready"),
        ]
        assert "decode-0" in phasesplit("status", *at).stdout
        with OpenAI(base_url=f"{server.url}/v1", api_key="none") as openai:
            answer = openai.completions.create(model=REAL_MODEL, prompt="A secret", max_tokens=2)
        eventually(lambda: answer.id.removeprefix("cmpl-") in server.log)
        assert "A secret" not in server.log
        assert_short_error(phasesplit("generate", "a", "--top-p", 7, *at), "top_p is 7")

        family = server.family()
        assert {each["pid"] for each in workers} < {each.pid for each in family}
        sockets = [each for process in family for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} <= LOOPBACK
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait() == 0
        assert not any(map(is_alive, family))
        assert (server.process.stdout.read(), "Traceback" in server.log) == ("", False)


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.slow
def test_embedded_ray_contacts_nothing_outside_and_replaces_a_killed_worker(tiny, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    traced = ["strace", "--follow-forks", "--seccomp-bpf", "-e", calls, "-o", trace, *COMMAND]
    prompt = random_prompt(30)
    with Server("serve", tiny, "--port", 0, "--dtype", "float32", command=traced) as server:
        with Client(server.address) as client:
            victim = psutil.Process(client.status().workers[1].pid)
            victim.suspend()
            stream = client.stream(prompt, max_tokens=30, **GREEDY)
            next(stream)
            victim.kill()
            list(stream)
        assert stream.reply.token_ids == tiny.greedy(prompt, 30)
        family = server.family()
        family[1].terminate()
        eventually(lambda: not any(map(is_alive, family)))
    contacted = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert contacted
    assert set(contacted) <= LOOPBACK


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_while_ray_is_starting_leaves_no_process(tiny, number):
    with Server("serve", tiny, "--port", 0) as server:
        # More than the head's own services: the raylet has begun to start its agents.
        family = eventually(lambda: len(found := server.family()) > 7 and found, timeout_s=120)
        server.process.send_signal(number)
        server.process.wait()
        assert not any(map(is_alive, family))
        assert "Traceback" not in server.log


def test_workers_and_a_router_serve_without_ray(tiny):
    arguments = ("worker", tiny, "--port", 0, "--dtype", "float32")
    with Server(*arguments) as prefill, Server(*arguments) as decode:
        pools = ("--prefill", prefill.address, "--decode", decode.address)
        with (
            Server("router", tiny, "--port", 0, *pools) as router,
            Client(router.address) as client,
        ):
            prompt = random_prompt(30)
            assert client.generate(prompt, max_tokens=9, **GREEDY).token_ids == tiny.greedy(
                prompt, 9
            )
            assert [each.pid for each in client.status().workers] == [
                prefill.process.pid,
                decode.process.pid,
            ]
    assert [each.process.returncode for each in (prefill, decode, router)] == [0] * 3


def test_a_port_in_use_is_reported_at_once(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_short_error(phasesplit("serve", tiny, "--port", port), f"{port}.*in use.*--port")


def test_a_ray_address_where_nothing_listens_is_reported_at_once(tiny):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        result = phasesplit("serve", tiny, "--ray-address", address)
    assert_short_error(result, f"Cannot join the Ray cluster at {address}")


def test_an_unknown_model_says_what_to_check():
    result = phasesplit(
        "serve", "nobody/nothing", "--port", 0, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert_short_error(result, "nobody/nothing is not a folder.*Check the name")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel.*not supported"),
        ({"num_hidden_layers": 4000, "intermediate_size": 10**7}, "Too little memory"),
        ({}, "model.safetensors is truncated"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_load_gives_a_short_message(tiny, tmp_path, changes, message):
    model = shutil.copytree(tiny.folder, tmp_path / "model")
    edit_json(model / "config.json", **changes)
    os.truncate(model / "model.safetensors", 5000)
    assert_short_error(phasesplit("serve", model, "--port", 0), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "model", "--decode", 0], "leaves a phase with no worker"),
        (["serve", "./missing", "--port", 0], "not a folder"),
        (["worker", "configs/llama-3-8b", "--port", 0, "--device", "cuda:99"], "--device cpu"),
        (["worker", "configs/llama-3-8b", "--port", 0, "--device", "abacus"], "'abacus'"),
        (["router", "model"], "Give --prefill"),
        (["router", "model", "--mixed", "2"], "HOST:PORT, not '2'"),
    ],
)
def test_wrong_arguments_give_a_short_message(arguments, message):
    assert_short_error(phasesplit(*arguments), message)
