"""Keys, the cluster secret and TLS."""

import os
import shutil
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from phasesplit import AsyncClient, Client, InvalidRequest, Unauthenticated, Unavailable
from phasesplit.core.errors import StartupError
from phasesplit.kv_transfer.grpc_transport import KV_METHOD, KV_SERVICE
from phasesplit.rpc.credentials import (
    WORKER_TLS_NAME,
    CallerAccess,
    WorkerAccess,
    read_identity,
    read_keys,
)
from phasesplit.v1 import admin_pb2, inference_pb2, worker_pb2
from tests.support.certificates import needs_openssl, write_certificate
from tests.support.cluster import Cluster, FixedSplit, eventually, run
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import COMMAND, Server, assert_short_error, phasesplit

GREEDY = {"temperature": 0, "ignore_eos": True}
KEYS = {"api": "caller-key", "second api": "other-key", "admin": "admin-key", "cluster": "secret"}
CALLERS = CallerAccess((KEYS["api"], KEYS["second api"]), (KEYS["admin"],))
WORKERS = WorkerAccess((KEYS["cluster"],))


def methods_of(*modules):
    services = [each for module in modules for each in module.DESCRIPTOR.services_by_name.values()]
    return [
        f"/{service.full_name}/{method.name}" for service in services for method in service.methods
    ]


def is_let_in(address, method, authorization):
    metadata = [("authorization", authorization)] if authorization is not None else []
    with grpc.insecure_channel(address) as channel:
        try:
            next(channel.unary_stream(method)(b"", metadata=metadata, timeout=30), None)
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.UNAUTHENTICATED
    return True


def keys_that_open(address, method):
    for wrong in (None, "", "Bearer ", "Bearer wrong", "Bearer caller-ke", "Bearer caller-keyy"):
        if is_let_in(address, method, wrong):
            return "anyone"
    return {name for name, key in KEYS.items() if is_let_in(address, method, f"Bearer {key}")}


def test_every_rpc_but_health_takes_only_its_own_credential(tiny):
    callers = {"api", "second api"}
    with FixedSplit(tiny, callers=CALLERS, workers=WORKERS) as cluster:
        routers = methods_of(inference_pb2, admin_pb2, reflection_pb2, health_pb2)
        opened = {m.rpartition("/")[2]: keys_that_open(cluster.address, m) for m in routers}
        assert {opened.pop(m.rpartition("/")[2]) for m in methods_of(health_pb2)} == {"anyone"}
        assert opened == {
            "Generate": callers,
            "Status": callers | {"admin"},
            "Scale": {"admin"},
            "Drain": {"admin"},
            "ServerReflectionInfo": callers,
        }
        assert cluster.client.generate([5], max_tokens=4, **GREEDY).token_ids == tiny.greedy([5], 4)
        for method in [f"/{KV_SERVICE}/{KV_METHOD}", *methods_of(worker_pb2)]:
            address = f"127.0.0.1:{cluster.workers['prefill-0'].port}"
            assert keys_that_open(address, method) == {"cluster"}


@pytest.mark.parametrize(("api_keys", "expected"), [((), "anyone"), (CALLERS.api_keys, set())])
def test_with_no_admin_key_only_an_open_local_server_can_be_administered(tiny, api_keys, expected):
    with Cluster(tiny, 0, 0, 0, callers=CallerAccess(api_keys)) as cluster:
        assert keys_that_open(cluster.address, "/phasesplit.v1.Admin/Drain") == expected


def test_the_clients_send_their_key_or_the_environments(tiny, monkeypatch):
    async def status(**access):
        async with AsyncClient(cluster.address, **access) as client:
            await client.generate([5], max_tokens=1)
            return await client.status()

    with Cluster(tiny, callers=CALLERS) as cluster:
        with Client(cluster.address) as client, pytest.raises(Unauthenticated, match="API key"):
            client.generate([5])
        with pytest.raises(Unauthenticated):
            run(status(api_key="wrong"))
        monkeypatch.setenv("PHASESPLIT_API_KEY", KEYS["api"])
        assert run(status()).workers
    with pytest.raises(InvalidRequest, match="no spaces") as refusal:
        Client(api_key="two words")
    assert "words" not in str(refusal.value)


def test_a_worker_with_another_secret_is_refused(tiny):
    with FixedSplit(tiny, decode=0, workers=WORKERS) as cluster:
        cluster.add_worker("decode-1", access=WorkerAccess(("another",)))
        with pytest.raises(StartupError, match=r"decode-1.*another cluster secret"):
            run(cluster.router.wait_until_ready())


@needs_openssl
def test_tls_admits_only_the_right_certificates(tiny, tmp_path):
    def worker_access(name, folder):
        folder.mkdir()
        identity = read_identity(*write_certificate(folder, name), "--worker-tls")
        return WorkerAccess(WORKERS.secrets, identity, identity.certificate)

    certificate, key = write_certificate(tmp_path, "127.0.0.1", "IP")
    callers = CallerAccess(identity=read_identity(certificate, key, "--tls"))
    workers = worker_access(WORKER_TLS_NAME, tmp_path / "ours")
    with FixedSplit(tiny, callers=callers, workers=workers) as cluster:
        with Client(cluster.address, tls=certificate) as client:
            assert client.generate([5], max_tokens=4, **GREEDY).token_ids == tiny.greedy([5], 4)
        for tls in (False, True):
            with Client(cluster.address, tls=tls) as client, pytest.raises(Unavailable):
                client.status()
        cluster.add_worker("decode-1", access=worker_access(WORKER_TLS_NAME, tmp_path / "theirs"))
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in cluster.state_of("decode-1").detail)
    with pytest.raises(StartupError, match="its own key"):
        read_identity(certificate, tmp_path / "ours" / f"{WORKER_TLS_NAME}.key", "--tls")


@pytest.mark.parametrize(
    "content", ["a\nb\n", "a,b", "\ufeffa\r\n\r\nb\r\n", "# team one\n a \n# team two\nb"]
)
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "keys").write_bytes(content.encode())
    assert read_keys("UNSET", tmp_path / "keys") == ("a", "b")


def test_no_secret_shows_in_a_repr():
    assert not any(key in repr((CALLERS, WORKERS)) for key in KEYS.values())


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["serve", "--host", "0.0.0.0"], {}, "PHASESPLIT_API_KEY.*--allow-no-key"),
        (["router", "--mixed", "127.0.0.1:1", "--host", "::"], {}, "PHASESPLIT_API_KEY"),
        (["worker", "--host", "0.0.0.0"], {}, "PHASESPLIT_CLUSTER_SECRET.*--allow-no-key"),
        (["serve"], {"PHASESPLIT_API_KEY": ""}, "holds no key"),
        (["serve"], {"PHASESPLIT_API_KEY": "k", "PHASESPLIT_ADMIN_KEY": "k"}, "one of its own"),
        (["serve", "--api-key-file", "missing"], {}, "Cannot read missing"),
        (["serve", "--tls-cert", "README.md"], {}, "go together"),
    ],
)
def test_an_unsafe_or_broken_set_up_does_not_start(arguments, variables, message):
    assert_short_error(phasesplit(*arguments, "./no-model", env=os.environ | variables), message)


@pytest.fixture
def namespaces():
    """Two network namespaces of our own, joined to each other and to nothing else."""
    names = [f"phasesplit-{os.getpid()}-{side}" for side in "ab"]
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this machine does not allow network namespaces")
    try:
        script = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            script += [f"-n {name} address add 10.77.0.{number}/24 dev wire"]
            script += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
        for line in script:
            subprocess.run(["ip", *line.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@needs_openssl
@pytest.mark.parametrize(("flag", "transport"), [("grpc", "grpc"), ("direct", "socket")])
@pytest.mark.slow
def test_workers_in_separate_network_namespaces_serve_over_tls(
    tiny, tmp_path, namespaces, flag, transport
):
    certificate, key = write_certificate(tmp_path, WORKER_TLS_NAME)
    public, public_key = write_certificate(tmp_path, "10.77.0.2", "IP")
    secrets = {"PHASESPLIT_CLUSTER_SECRET": "between-us", "PHASESPLIT_API_KEY": "for-callers"}
    environment = os.environ | secrets
    here, there = ({"command": [*each, *COMMAND], "env": environment} for each in namespaces)
    worker = (
        "worker",
        tiny,
        "--dtype",
        "float32",
        "--kv-transport",
        flag,
        "--worker-tls-cert",
        certificate,
        "--worker-tls-key",
        key,
    )
    router = (
        "router",
        tiny,
        "--worker-tls-ca",
        certificate,
        "--tls-cert",
        public,
        "--tls-key",
        public_key,
    )
    prompt = random_prompt(200)
    ask = (
        "import phasesplit; "
        f"client = phasesplit.Client('10.77.0.2:50051', tls={str(public)!r}); "
        f"reply = client.generate({prompt}, max_tokens=20, **{GREEDY}); "
        "print(reply.token_ids, reply.route.kv_bytes > 0, client.status().kv_links[0].transport)"
    )
    with (
        Server(*worker, "--host", "10.77.0.1", **here) as prefill,
        Server(*worker, "--host", "10.77.0.2", **there) as decode,
        Server(
            *router,
            "--host",
            "10.77.0.2",
            "--prefill",
            prefill.address,
            "--decode",
            decode.address,
            **there,
        ) as front,
    ):
        assert front.address == "10.77.0.2:50051"
        answer = subprocess.check_output(
            [*namespaces[0], sys.executable, "-c", ask], env=environment
        )
        logs = prefill.log + decode.log + front.log
    assert answer.decode() == f"{tiny.greedy(prompt, 20)} True {transport}\n"
    assert not any(secret in logs for secret in secrets.values())
