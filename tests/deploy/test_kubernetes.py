"""The manifests, checked by a real API server on loopback. It has no nodes, so no pod runs."""

import json
import os

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from phasesplit_app.cluster.placement import POOL_RESOURCES
from phasesplit_app.cluster.resources import cluster_resources
from tests.deploy import files
from tests.deploy.programs import call, check, free_ports, is_listening, running
from tests.support.certificates import write_certificate
from tests.support.cluster import eventually

DRY_RUN = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl in a namespace that warns of any breach of the restricted security profile."""
    folder = tmp_path_factory.mktemp("kubernetes")
    etcd_port, peer_port, port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    certificate, key = write_certificate(folder, "127.0.0.1", kind="IP")
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    (folder / "kubeconfig").write_text("")
    etcd_flags = (
        f"--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
        f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} "
        f"--initial-cluster=default={peer}"
    )
    server_flags = (
        f"--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        f"--tls-cert-file={certificate} --tls-private-key-file={key} --cert-dir={folder} "
        f"--token-auth-file={folder}/tokens --service-account-issuer=test "
        f"--service-account-key-file={key} --service-account-signing-key-file={key} "
        "--service-cluster-ip-range=10.96.0.0/24"
    )
    client_flags = (
        f"--kubeconfig={folder}/kubeconfig --cache-dir={folder}/cache --token=token "
        f"--server=https://127.0.0.1:{port} --certificate-authority={certificate} --namespace=llm"
    )

    def run(*arguments, given=None, must_pass=True):
        text = given and json.dumps(given)
        line = (*client_flags.split(), *arguments, *(["--filename=-"] if given else []))
        return (check if must_pass else call)("kubectl", *line, input=text)

    with running("etcd", *etcd_flags.split()), running("kube-apiserver", *server_flags.split()):
        eventually(lambda: is_listening(port), timeout_s=120)
        eventually(lambda: not run("get", "--raw=/readyz", must_pass=False).returncode, 120)
        run("create", "namespace", "llm")
        run("label", "namespace", "llm", "pod-security.kubernetes.io/warn=restricted")
        yield run


def as_object(template):
    metadata = {"name": "ray"}
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": template}


def test_the_plain_manifests_are_accepted(kubectl):
    listing = kubectl(*DRY_RUN, "--kustomize", files.DEPLOY / "kubernetes", "--output=json")
    items = json.loads(listing)["items"]
    (settings,) = (each["metadata"]["name"] for each in items if each["kind"] == "ConfigMap")
    pods = [
        each["spec"]["template"]["spec"] for each in items if "template" in each.get("spec", ())
    ]
    assert [(each["image"], each["envFrom"]) for pod in pods for each in pod["containers"]] == 3 * [
        ("phasesplit:cuda", [{"configMapRef": {"name": settings}}])
    ]


def test_the_ray_jobs_pods_and_service_are_accepted(kubectl):
    _, *services = files.objects("kuberay/rayjob.yaml")
    for each in (*services, *map(as_object, files.ray_pod_templates())):
        kubectl(*DRY_RUN, given=each)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"terminationGracePeriod": 1}, "unknown field"),
        ({"volumes": []}, "Not found"),
        ({"securityContext": {}}, "PodSecurity"),
    ],
)
def test_a_planted_mistake_is_refused(kubectl, change, message):
    template = files.ray_pod_templates()[0]
    template["spec"] |= change
    result = kubectl(*DRY_RUN, given=as_object(template), must_pass=False)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.skipif(
    "KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD does not name ray.io_rayjobs.yaml"
)
def test_the_ray_job_fits_kuberays_schema(kubectl):
    kubectl("create", "--filename", os.environ["KUBERAY_CRD"])
    kubectl("wait", "--for=condition=Established", "crd/rayjobs.ray.io")
    kubectl(*DRY_RUN, given=files.ray_job())


@pytest.mark.parametrize("marker", POOL_RESOURCES.values())
def test_rays_autoscaler_reads_a_group_for_each_pool(marker):
    spec = files.ray_job()["spec"]["rayClusterSpec"]
    cluster = {"metadata": {"name": "phasesplit", "namespace": "llm"}, "spec": spec}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    types = {name: each["resources"] for name, each in groups.items()}
    resources = cluster_resources(marker, list(types.values()), "auto")
    asked = {"CPU": resources.cpus, "GPU": resources.gpus, **resources.custom}
    fitting = [name for name, has in types.items() if all(has.get(k, 0) >= asked[k] for k in asked)]
    assert (fitting, resources.gpus) == ([marker], 1)
