"""The alerts and the dashboard, checked by Prometheus and against Grafana's schema."""

import json
import math
import time
from urllib.parse import urlencode
from urllib.request import urlopen

import jsonschema
import pytest
import yaml

from phasesplit import Client
from tests.deploy import files
from tests.deploy.programs import NODE_MODULES, check, free_ports, running
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import Server

GRAFANA_TYPES = NODE_MODULES / "@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts"

OK = 'requests_total{outcome="ok"}'
OVERLOADED = 'requests_total{outcome="overloaded"}'
INTERNAL = 'requests_total{outcome="internal"}'
WORKER = '{worker="decode-0",role="decode"}'
READY = f"worker_ready{WORKER}"
TTFT, ITL = "time_to_first_token_seconds_bucket", "token_gap_seconds_bucket"

# Each series has a sample a minute for 40 minutes. In promtool's notation, `5+2x3` is 5 7 9 11.
HEALTHY = {
    "up": "1x40",
    OK: "0+600x40",
    OVERLOADED: "0x40",
    INTERNAL: "0x40",
    READY: "1x40",
    f"worker_used_blocks{WORKER}": "50x40",
    f"worker_total_blocks{WORKER}": "100x40",
    "queued_requests": "3x40",
    "output_tokens_total": "0+9000x40",
    "recoveries_total": "0x40",
    **{f'{TTFT}{{le="{le}"}}': "0+600x40" for le in ("1", "5", "+Inf")},
    **{f'{ITL}{{le="{le}"}}': "0+9000x40" for le in ("0.05", "0.5", "+Inf")},
}
ONE_AT_MINUTE_10 = "0x9 1x30"
SCENARIOS = {
    "healthy": ({}, []),
    "a short restart": ({"up": "1x9 0 1x29"}, []),
    "one 429 on an idle server": ({OK: "0x40", OVERLOADED: ONE_AT_MINUTE_10}, []),
    "one failure on an idle server": ({OK: "0x40", INTERNAL: ONE_AT_MINUTE_10}, []),
    "a burst of 429s": ({OVERLOADED: "0x9 5000x30"}, []),
    "a few failures among many": ({INTERNAL: "0+3x40"}, []),
    "a key over its rate limit": ({'requests_total{outcome="rate_limited"}': "0+900x40"}, []),
    "one lost worker's requests": ({"recoveries_total": "0x9 200x30"}, []),
    "the router is down": ({"up": "1x9 0x30"}, ["RouterDown"]),
    "the target is gone": ({"up": "1x9 stale"}, ["RouterDown"]),
    "no worker is listed": ({READY: "1x9 stale"}, ["NoWorkerReady"]),
    "one worker is down": ({'worker_ready{worker="decode-1"}': "0x40"}, ["WorkerNotReady"]),
    "nothing is generated": ({"output_tokens_total": "7x40"}, ["QueueStalled"]),
    "steady failures": ({INTERNAL: "0+60x40"}, ["RequestsFailing"]),
    "steady 429s": ({OVERLOADED: "0+120x40"}, ["RequestsRefused"]),
    "slow first tokens": ({f'{TTFT}{{le="1"}}': "0x40"}, ["SlowFirstToken"]),
    "slow streams": ({f'{ITL}{{le="0.05"}}': "0x40"}, ["UnsteadyStreams"]),
    "a full pool": ({f"worker_used_blocks{WORKER}": "95x40"}, ["KvPoolNearlyFull"]),
    "steady recoveries": ({"recoveries_total": "0+5x40"}, ["FrequentRecoveries"]),
}


def scraped(series):
    """The full name of a series, with the labels that Prometheus adds."""
    name, _, labels = series.removesuffix("}").partition("{")
    prefix = "" if name == "up" else "phasesplit_"
    return f'{prefix}{name}{{job="phasesplit",instance="router",{labels}}}'


@pytest.mark.parametrize(("changes", "alerts"), SCENARIOS.values(), ids=SCENARIOS)
def test_exactly_these_alerts_ever_fire(changes, alerts, tmp_path):
    inputs = [{"series": scraped(k), "values": v} for k, v in (HEALTHY | changes).items()]
    fired = {
        "expr": 'max by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [fired]}
    file = tmp_path / "test.yaml"
    rules = str(files.MONITORING / "alerts.yaml")
    file.write_text(yaml.safe_dump({"rule_files": [rules], "tests": [test]}))
    check("promtool", "test", "rules", file)


def test_the_rules_are_valid_and_each_has_a_scenario():
    check("promtool", "check", "rules", files.MONITORING / "alerts.yaml")
    tested = {name for _, alerts in SCENARIOS.values() for name in alerts}
    assert tested == {rule["alert"] for rule in files.alert_rules()}


def test_the_dashboard_fits_grafanas_schema():
    flags = ("--path", GRAFANA_TYPES, "--type", "Dashboard", "--no-type-check")
    schema, dashboard = json.loads(check("ts-json-schema-generator", *flags)), files.dashboard()
    jsonschema.validate(dashboard, schema)
    dashboard["panels"][0]["gridPosition"] = dashboard["panels"][0].pop("gridPos")
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(dashboard, schema)


@pytest.fixture
def router(tiny, tmp_path):
    """A router with a key and a front end, so that it has every metric."""
    (tmp_path / "key").write_text("secret\n")
    with FixedSplit(tiny) as cluster:
        cluster.stop("router")
        pools = [f"--{spec.role}={spec.address}" for spec in cluster.specs.values()]
        flags = ("--port", 0, "--frontends", 1, "--api-key-file", tmp_path / "key")
        with Server("router", tiny, *pools, *flags) as server:
            assert server.address
            yield server


def test_prometheus_scrapes_a_server_and_every_query_of_the_dashboard_has_data(router, tmp_path):
    instance, (port,) = router.url.removeprefix("http://"), free_ports(1)
    config = (files.MONITORING / "prometheus.yaml").read_text().replace("15s", "1s")
    config = config.replace("phasesplit-metrics:8000", instance)
    config = config.replace("/etc/prometheus/phasesplit.key", str(tmp_path / "key"))
    (tmp_path / "prometheus.yaml").write_text(config)
    (tmp_path / "alerts.yaml").symlink_to(files.MONITORING / "alerts.yaml")
    check("promtool", "check", "config", tmp_path / "prometheus.yaml")

    def has_data(query):
        query = query.replace("$instance", instance).replace("$__rate_interval", "1m")
        with urlopen(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") as got:
            return any(
                math.isfinite(float(r["value"][1])) for r in json.load(got)["data"]["result"]
            )

    flags = (f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={tmp_path}/data")
    with (
        running("prometheus", f"--config.file={tmp_path}/prometheus.yaml", *flags),
        Client(router.address, api_key="secret") as client,
    ):
        eventually(lambda: is_ready(port))
        eventually(lambda: has_data('up{job="phasesplit"} == 1'))
        empty = files.dashboard_queries()
        for seed in range(60):
            time.sleep(0.5)  # A rate needs two scrapes.
            client.generate(random_prompt(20, seed) * 3, max_tokens=40, temperature=0)
            if not (empty := [(title, query) for title, query in empty if not has_data(query)]):
                break
        assert empty == []


def is_ready(port):
    try:
        urlopen(f"http://127.0.0.1:{port}/-/ready").close()
    except OSError:
        return False
    return True
