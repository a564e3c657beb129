"""Reads the files in deploy/, for the tests here and in tests/cluster and tests/operations."""

import json
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
MONITORING = DEPLOY / "monitoring"


def objects(path):
    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


def workloads():
    """The plain manifests' Deployments and StatefulSet."""
    listed = objects("kubernetes/workers.yaml") + objects("kubernetes/router.yaml")
    return [each for each in listed if "template" in each["spec"]]


def ray_job():
    return objects("kuberay/rayjob.yaml")[0]


def ray_pod_templates():
    """The head's, and then each worker group's."""
    cluster = ray_job()["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def dashboard():
    return json.loads((MONITORING / "dashboard.json").read_text())


def dashboard_queries():
    """Each query with its panel's title."""
    panels = dashboard()["panels"]
    return [(each["title"], query["expr"]) for each in panels for query in each.get("targets", ())]


def alert_rules():
    (group,) = objects("monitoring/alerts.yaml")[0]["groups"]
    return group["rules"]
