"""cluster.yaml, checked without calling a cloud."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from jsonschema import ValidationError
from ray.autoscaler._private.util import prepare_config, validate_config

from phasesplit.core.errors import StartupError
from phasesplit_app.cli.options import DRAIN_TIMEOUT_S
from phasesplit_app.cluster.placement import POOL_RESOURCES
from phasesplit_app.cluster.resources import cluster_resources, embedded_resources

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "cluster.yaml").read_text()


@pytest.fixture
def config():
    return yaml.safe_load(TEXT)


def test_cluster_file_passes_ray_validation(config):
    validate_config(prepare_config(config))
    with pytest.raises(ValidationError):
        validate_config(prepare_config(config | {"max_workers": "many"}))


@pytest.mark.parametrize("marker", POOL_RESOURCES.values())
def test_worker_resources_fit_only_the_nodes_of_their_own_pool(config, marker):
    types = {name: each["resources"] for name, each in config["available_node_types"].items()}
    resources = cluster_resources(marker, list(types.values()), "auto")
    asked = {"CPU": resources.cpus, "GPU": resources.gpus, **resources.custom}
    fitting = [name for name, has in types.items() if all(has.get(k, 0) >= asked[k] for k in asked)]
    assert (fitting, resources.gpus) == ([marker], 1)


@pytest.mark.parametrize(("marker", "ranks"), [("prefill", 4), ("decode", 8)])
def test_only_the_lines_for_70b_give_room_for_its_ranks(config, marker, ranks):
    def nodes(config):
        return [each["resources"] for each in config["available_node_types"].values()]

    edited = yaml.safe_load(re.sub(r".*\n( +)# 70B: ", r"\1", TEXT))
    assert cluster_resources(marker, nodes(edited), "auto", ranks).gpus == ranks
    validate_config(prepare_config(edited))
    with pytest.raises(StartupError, match=f"needs {ranks} GPUs .* has 1 GPU and 16 CPUs"):
        cluster_resources(marker, nodes(config), "auto", ranks)


def test_on_one_machine_sharded_workers_take_whole_gpus_and_the_others_share_the_rest():
    assert [each.gpus for each in embedded_resources(3, 5, "auto", sharded=[4])] == [0.5, 0.5]
    with pytest.raises(StartupError, match="need 5 GPUs, and this machine has 4"):
        embedded_resources(2, 4, "auto", sharded=[4])


def test_the_mounts_are_what_a_build_needs_and_do_not_contain_the_virtual_environment(config):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= set(project["project"]["license-files"])
    needed |= set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert config["file_mounts"] == {f"~/phasesplit/{name}": name for name in needed}
    assert re.search("pip install .* ~/phasesplit$", config["setup_commands"][-1])


def test_kv_stays_in_one_zone_and_one_placement_group(config):
    provider, types = config["provider"], config["available_node_types"]
    assert re.fullmatch(f"{provider['region']}[a-z]", provider["availability_zone"])
    [group] = {types[pool]["node_config"]["Placement"]["GroupName"] for pool in POOL_RESOURCES}
    assert f"--group-name {group} --strategy cluster" in (ROOT / "docs/cluster.md").read_text()


@pytest.mark.parametrize(("locked_tries", "status"), [(0, 0), (3, 0), (1000, 1)])
def test_apt_update_is_retried_while_its_lock_is_held(config, locked_tries, status):
    stand_ins = f"""
        tries=0
        sudo() {{ tries=$((tries + 1)); echo "$@"; [ $tries -gt {locked_tries} ] || return 100; }}
        sleep() {{ :; }}
    """
    script = f"{stand_ins}\n{config['setup_commands'][0]}"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert result.stdout == "apt-get update\n" * min(locked_tries + 1, 120)


def test_cluster_file_allows_time_to_drain(config):
    wait_s = config["head_start_ray_commands"][-1].partition("RAY_JOB_STOP_WAIT_TIME_S=")[2]
    assert int(wait_s.split()[0]) > DRAIN_TIMEOUT_S
