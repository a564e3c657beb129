"""The files in deploy/ agree with the product. `make check-deploy` checks their schemas."""

import re
import shlex
import tomllib

import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

from phasesplit_app.cli.main import app
from phasesplit_app.cli.servers.standalone import parse_workers
from phasesplit_app.cluster.actors import RouterActor, WorkerActor
from router.scheduling.worker_state import Role
from tests.deploy import files
from tests.support.cluster import eventually

WORKLOADS = {each["metadata"]["name"]: each["spec"]["template"] for each in files.workloads()}


def parse(words):
    """The values of a command's flags, from the real CLI. The command is not run."""
    command = typer.main.get_command(app).commands[words[0]]
    return command.make_context(words[0], words[1:]).params


def flags_of(template):
    (kustomization,) = files.objects("kubernetes/kustomization.yaml")
    variables = dict(each.split("=") for each in kustomization["configMapGenerator"][0]["literals"])
    (container,) = template["spec"]["containers"]
    return parse([re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container["args"]])


def check_pod(pod, flags):
    """Its ports, key files and grace period fit its command."""
    container = pod["containers"][0]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert (flags["host"], flags["port"]) == ("0.0.0.0", ports["grpc"])
    assert flags.get("http_port") == ports.get("http")
    assert pod["terminationGracePeriodSeconds"] >= flags["drain_timeout"] + 10
    assert pod["enableServiceLinks"] is False
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    paths = [str(path) for name, path in flags.items() if name.endswith("_file") and path]
    assert {path.rpartition("/")[0] for path in paths} == {mounts["keys"]}
    assert f"HF_HOME={mounts['weights']} " in (files.DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_pods_command_parses_and_fits_the_pod(name, server):
    pod, flags = WORKLOADS[name]["spec"], flags_of(WORKLOADS[name])
    check_pod(pod, flags)
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = pod["containers"][0][kind]
        if "httpGet" in probe:
            assert server.http(probe["httpGet"]["path"])[0] == 200
        else:
            assert probe["grpc"] == {"port": flags["port"]}


def test_the_router_looks_up_the_headless_service_of_each_pool():
    flags = flags_of(WORKLOADS["phasesplit-router"])
    pools = parse_workers({role: flags[role] for role in Role}).dns_pools
    listed = files.objects("kubernetes/workers.yaml")
    services = {
        each["metadata"]["name"]: each["spec"] for each in listed if each["kind"] == "Service"
    }
    assert [pool.host for pool in pools] == list(services)
    for pool in pools:
        service, template = services[pool.host], WORKLOADS[f"phasesplit-{pool.role}"]
        assert service["clusterIP"] == "None"
        assert service["selector"] == template["metadata"]["labels"]
        assert pool.port == flags_of(template)["port"]


def test_the_ray_jobs_command_parses_and_fits_its_cluster():
    job, service, metrics = files.objects("kuberay/rayjob.yaml")
    program, *words = shlex.split(job["spec"]["entrypoint"])
    flags, head = parse(words), files.ray_pod_templates()[0]
    assert (program, service["spec"]["selector"]) == ("phasesplit", head["metadata"]["labels"])
    assert metrics["spec"]["selector"] == service["spec"]["selector"]
    check_pod(head["spec"], flags)
    (container,) = head["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    wait_s = int(variables["RAY_JOB_STOP_WAIT_TIME_S"])
    assert flags["drain_timeout"] < wait_s < head["spec"]["terminationGracePeriodSeconds"]
    awaited = shlex.split(container["lifecycle"]["preStop"]["exec"]["command"][-1])[3].rstrip(";")
    assert all(re.search(awaited, f"ray::{each.__name__}") for each in (RouterActor, WorkerActor))
    cluster = job["spec"]["rayClusterSpec"]
    for group in cluster["workerGroupSpecs"]:
        assert flags[group["groupName"]] <= group["maxReplicas"]
    constraints = (files.DEPLOY.parent / "constraints.txt").read_text().split()
    assert f"ray=={cluster['rayVersion']}" in constraints


def test_every_ray_pod_has_probes_and_the_volume_for_weights():
    pods = [template["spec"] for template in files.ray_pod_templates()]
    assert len(pods) == 3
    for pod in pods:
        (container,) = pod["containers"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
        assert {"name": "weights", "mountPath": "/models"} in container["volumeMounts"]
        assert "persistentVolumeClaim" in {each["name"]: each for each in pod["volumes"]}["weights"]


def test_the_image_gets_every_file_of_the_package():
    project = tomllib.loads((files.DEPLOY.parent / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed += [project["project"]["readme"], *project["project"]["license-files"]]
    lines = (files.DEPLOY.parent / ".dockerignore").read_text().splitlines()
    assert {f"!{name}" for name in needed} <= set(lines)


def test_a_server_has_every_metric_of_the_dashboard_and_the_alerts(server):
    server.client.generate([1, 2, 3], max_tokens=2)
    eventually(server.is_idle)
    families = text_string_to_metric_families(server.http("/metrics")[2])
    samples = [sample for family in families for sample in family.samples]
    # Prometheus adds `up`. tests/deploy has a server with front ends.
    offered = {each.name for each in samples} | {"up", "phasesplit_frontend_cpu_seconds_total"}
    queries = [query for _, query in files.dashboard_queries()]
    text = " ".join(queries + [rule["expr"] for rule in files.alert_rules()])
    used = set(re.findall(r"\b(?:phasesplit|process)_\w+|\w+(?=[{\[])", text))
    assert used
    assert used - offered == set()
    labels = {pair for each in samples for pair in each.labels.items()}
    matchers = re.findall(r'(outcome|stage|role)(?:=~|!=|=)"([\w|]+)"', text)
    wanted = {(name, value) for name, values in matchers for value in values.split("|")}
    assert wanted
    assert wanted - labels == set()
