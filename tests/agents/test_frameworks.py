"""`make check-agents`: real agent frameworks, with only the base URL changed."""

import json
import logging
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.agent_model import FORECAST, write_agent_model
from tests.support.cluster import Cluster

PYTHON = Path(__file__).parents[2] / ".venv-agents/bin/python"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
}
OVERFLOW_ERRORS = {"langchain": "ContextOverflowError", "litellm": "ContextWindowExceededError"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(write_agent_model(tmp_path_factory.mktemp("agent")), kv_cache_tokens=8192) as made:
        yield made


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langchain", "litellm"])
def test_a_tool_loop_ends_with_a_typed_result_whole_and_streamed(cluster, framework, caplog):
    caplog.set_level(logging.INFO, "phasesplit.requests")
    variables = {"OPENAI_BASE_URL": f"{cluster.url}/v1", "OPENAI_API_KEY": "none"} | NO_TELEMETRY
    command = [PYTHON, Path(__file__).with_name("loops.py"), framework, cluster.model]

    done = subprocess.run(
        command, env={"PATH": os.defpath} | variables, capture_output=True, text=True, check=False
    )

    assert done.returncode == 0, done.stderr[-3000:]
    outcome = json.loads(done.stdout.splitlines()[-1])
    assert (outcome["results"], outcome["asked"]) == ([FORECAST] * 2, ["Oslo"] * 2)
    logged = (json.loads(each.message) for each in caplog.records if each.name.endswith("requests"))
    assert {line["api"] for line in logged} == {
        "chat" if framework in OVERFLOW_ERRORS else "responses"
    }
    if framework in OVERFLOW_ERRORS:
        assert OVERFLOW_ERRORS[framework] in outcome["overflow"]
