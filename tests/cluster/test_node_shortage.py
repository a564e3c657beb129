"""What a worker that Ray has not started is said to be waiting for."""

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.v2.instance_manager.node_provider import LaunchNodeError
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest

from phasesplit_app.cluster.node_shortage import LaunchHistory, NodeUse, describe_shortage
from phasesplit_app.cluster.resources import ActorResources

ONE_CPU = ActorResources("cpu", cpus=1)


def launch(node_type, details=None):
    status = LaunchRequest.Status.FAILED if details else LaunchRequest.Status.PENDING
    return LaunchRequest("g6e.4xlarge", node_type, 1, status, 0, 0, details)


def failure_as_ray_reports_it(node_type):
    return launch(node_type, f"launch failed with {LaunchNodeError(node_type, 1, 'a1-b2', 0)}")


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (NodeUse({"CPU": 4}, {"CPU": 4}, []), ""),
        (NodeUse({"CPU": 4}, {"CPU": 1}, [ONE_CPU] * 2), ""),
        # Ray has set the last CPU aside for a process that is slow to start.
        (NodeUse({"CPU": 2}, {}, [ONE_CPU]), "Ray has not started its process yet, or something"),
        (NodeUse({"CPU": 2}, {}, [ONE_CPU] * 2), "no node has 1 CPU free"),
    ],
)
def test_a_shortage_is_claimed_only_if_there_is_one(node, expected):
    described = describe_shortage(ONE_CPU, [node], where="")
    assert described.startswith(expected)
    assert bool(described) == bool(expected)


def test_a_failed_launch_has_the_clouds_reason_and_is_not_hidden_by_other_launches(tmp_path):
    error = NodeLaunchException("VcpuLimitExceeded", "You have requested more vCPU.", None)
    log = tmp_path / "monitor.log"
    log.write_text(f"INFO node_provider.py -- Failed to launch 1 nodes of type prefill: {error}\n")
    history = LaunchHistory(log)
    failed = [failure_as_ray_reports_it("prefill")]
    status = ClusterStatus(pending_launches=[launch("decode")], failed_launches=failed)

    reason, no_node_expected = history.describe(status, {"decode"}, now_s=0)
    assert no_node_expected
    assert reason == f"the autoscaler could not add prefill: {error}"
    adding = "waiting for the autoscaler, which is adding {}".format
    assert history.describe(status, {"prefill"}, now_s=0) == (adding("decode"), False)

    retrying = ClusterStatus(pending_launches=[launch("prefill")])
    assert history.describe(retrying, {"decode"}, now_s=10).reason == reason
    assert history.describe(retrying, {"decode"}, now_s=1000) == (adding("prefill"), False)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (failure_as_ray_reports_it("decode"), "the cause is in monitor.log on the head node"),
        (launch("decode", "no pods left"), "no pods left"),
    ],
)
def test_without_the_log_a_failure_has_rays_reason_or_says_where_to_look(tmp_path, failure, cause):
    history, status = LaunchHistory(tmp_path / "monitor.log"), ClusterStatus([], [], [], [failure])
    assert history.describe(status, (), 0).reason == f"the autoscaler could not add decode: {cause}"
