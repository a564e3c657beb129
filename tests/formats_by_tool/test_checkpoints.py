"""`make check-formats`: checkpoints that each format's own tool wrote, against its dequantizer."""

import functools
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from phasesplit.engine.settings import Dtype
from phasesplit.kernels.reference import ReferenceKernels
from phasesplit.model.config import read_config
from tests.formats_by_tool.cases import CASES, CHAT_CASE, PROMPT, REFERENCE_FILE
from tests.support.cluster import FixedSplit
from tests.support.models.checkpoints import Checkpoint
from tests.support.models.forward import Forward

ROOT = Path(__file__).parents[2]
# Compiling would take longer than the work. On two cores GPTQModel has too few workers to start.
VARIABLES = {"TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
pytestmark = pytest.mark.timeout(1200)  # A tool's first test waits for all its checkpoints.


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    """Each tool runs once, since it is slow to import, and writes the cases that were selected."""
    selected = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]

    @functools.cache
    def run(tool):
        root = tmp_path_factory.mktemp(tool)
        cases = {each["case"] for each in selected if each.get("tool") == tool}
        python, module = ROOT / ".venv-formats/bin/python", "tests.formats_by_tool.writers"
        variables = os.environ | VARIABLES | {"PYTHONPATH": str(ROOT)}
        # GPTQModel writes logs into the working directory.
        subprocess.run(
            [python, "-m", module, root, tool, *cases], cwd=root, env=variables, check=True
        )
        return root

    def folder_of(tool, case):
        error = run(tool) / f"{case}.error"
        assert not error.exists(), error.read_text()
        return run(tool) / case

    return folder_of


@pytest.mark.parametrize(("tool", "case"), [(tool, case) for tool in CASES for case in CASES[tool]])
def test_the_logits_are_those_of_the_tools_dequantized_weights(written, tool, case):
    folder = written(tool, case)
    expected = load_file(folder / REFERENCE_FILE)["logits"]

    logits = Forward(folder, ReferenceKernels(torch.device("cpu"), torch.float32)).logits(PROMPT)

    assert read_config(folder).checkpoint_quantization
    # The tool dequantizes NVFP4 in bfloat16, and all the others in float32 or exactly.
    assert (logits - expected).norm() / expected.norm() < (2e-2 if "NVFP4" in case else 1e-5)


@pytest.mark.parametrize(("tool", "case"), [("llmcompressor", CHAT_CASE)])
def test_smollm2_in_4_bits_holds_a_chat_through_the_split(written, tool, case):
    turns = [
        ("What is the capital of France?", "Paris"),
        ("And what is the capital of Italy?", "Rome"),
    ]
    model, messages = Checkpoint(written(tool, case)), []
    with FixedSplit(model, dtype=Dtype.BFLOAT16) as cluster:
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            reply = cluster.client.chat(messages, max_tokens=40, temperature=0)
            assert answer in reply.text
            assert reply.route.kv_bytes > 0
            messages.append({"role": "assistant", "content": reply.text})
