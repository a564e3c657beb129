"""Step times from a config and a data sheet, against arithmetic and Splitwise's measurements."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import pytest
from pytest import approx  # noqa: PT013
from typer.testing import CliRunner

from phasesplit.core.step_cost import StepWork
from phasesplit.engine.settings import EngineSettings
from phasesplit.model.config import read_config
from phasesplit_app.cli.main import app
from phasesplit_app.planner.timings import fit
from phasesplit_app.planner.timings.estimate import estimate_machines
from phasesplit_app.planner.timings.gpus import Gpu
from phasesplit_app.planner.timings.roofline import FITTED, Roofline
from tests.support.models.checkpoints import edit_json
from tests.tools.test_plan_command import SAVED, SMALL, flags_given, refusal

CONFIGS = Path(__file__).parents[2] / "configs"
LLAMA = CONFIGS / "llama-3-8b"
TIMINGS = Path(__file__).parents[3] / "shared" / "traces" / "perf_model.csv"
needs_timings = pytest.mark.skipif(not TIMINGS.exists(), reason="needs Splitwise's perf_model.csv")


def counts(name, work, **settings):
    """One rank's bytes read, flops and bytes sent: its times on a GPU whose rates are 1."""
    roofline = Roofline(read_config(CONFIGS / name), EngineSettings(**settings), Gpu(0, 1, 1, 1))
    return roofline.ideal(StepWork(1, *work))[:3]


def kv_bytes(name, context_tokens, **settings):
    long, short = (counts(name, (0, 0, 1, n), **settings)[0] for n in (context_tokens, 0))
    return long - short


@needs_timings
@pytest.mark.parametrize("order", [1, -1])
def test_efficiencies_fitted_on_one_model_predict_the_other_within_25_percent(order):
    one, other = (fit.read_measurements(TIMINGS, m) for m in list(fit.MEASURED_MODELS)[::order])
    efficiencies = fit.fit(one)
    for gpu in ("a100-80gb", "h100-80gb"):
        for is_decode in (False, True):
            steps = [m for m in other if m.gpu == gpu and bool(m.work.num_decodes) == is_decode]
            assert median(map(abs, fit.errors(steps, efficiencies))) < 0.25


@needs_timings
def test_the_efficiencies_in_use_are_the_fit_to_both_models():
    steps = [m for model in fit.MEASURED_MODELS for m in fit.read_measurements(TIMINGS, model)]
    assert fit.fit(steps) == approx(FITTED)


def test_the_measured_models_have_their_published_sizes():
    sizes = [each.parameters for each in fit.MEASURED_MODELS.values()]
    assert sizes == approx([69.0e9, 176.2e9], rel=0.005)


def test_a_dense_model_reads_its_weights_once_and_multiplies_by_them_for_each_token():
    # Llama 3 8B has 8.03e9 parameters, with 0.525e9 in each of its two embedding tables.
    assert counts("llama-3-8b", (0, 0, 1, 0)) == approx([2 * 7.505e9, 2 * 7.505e9, 0], rel=0.002)
    read, flops, _ = counts("llama-3-8b", (1000, 1000**2 / 2, 0, 0))
    assert read == approx(2 * 7.505e9, rel=0.01)
    assert flops == approx(1000 * 2 * 6.98e9 + 32 * 4 * 4096 * 1000**2 / 2, rel=0.002)
    assert kv_bytes("llama-3-8b", 1000) == 1000 * 128 * 1024


def test_ranks_divide_the_work_but_no_kv_head():
    read, flops, sent = counts("llama-3-8b", (0, 0, 1, 0), tensor_parallel=4)
    assert (read, flops) == approx([2 * 7.505e9 / 4] * 2, rel=0.002)
    assert sent == 32 * 2 * 4096 * 2 * 2 * 3 / 4
    assert [kv_bytes("llama-3-8b", 1, tensor_parallel=n) for n in (8, 16)] == [16 * 1024] * 2


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    # Mixtral has 46.7e9 parameters, of which a token uses 12.9e9. 0.13e9 are input embeddings.
    one, many = (counts("mixtral-8x7b", (0, 0, batch, 0)) for batch in (1, 200))
    assert (one[0], many[0]) == approx([2 * 12.75e9, 2 * 46.57e9], rel=0.005)
    assert many[1] == approx(200 * 2 * 12.75e9, rel=0.005)


def test_windows_and_recurrent_layers_read_less_of_a_long_context():
    # Gemma 3 1B has one KV head of 256: in 4 full layers, and in 22 with a window of 512.
    assert kv_bytes("gemma-3-1b", 10_000) == (4 * 10_000 + 22 * 512) * 2 * 256 * 2
    # Qwen 3.5 0.8B attends in 6 layers, and has 16 states of 128 x 128 floats in each of 18.
    assert kv_bytes("qwen3.5-0.8b", 1000) == 1000 * 6 * 2 * 2 * 256 * 2
    one, two = (counts("qwen3.5-0.8b", (0, 0, batch, 0))[0] for batch in (1, 2))
    assert two - one == approx(2 * 18 * 16 * 128 * 128 * 4, rel=0.1)


def test_quantization_shrinks_the_reads_and_leaves_room_for_kv():
    assert counts("llama-3-8b", (0, 0, 1, 0), quantization="int8")[0] == approx(7.505e9, rel=0.04)
    settings = EngineSettings(quantization="fp8", kv_cache_dtype="fp8")
    plain, small = (
        estimate_machines(str(LLAMA), "H100", 1, s)[0] for s in (EngineSettings(), settings)
    )
    room_bytes = 0.9 * 80 * 2**30
    assert plain.kv_tokens == approx((room_bytes - 16.06e9) / 2**17, rel=0.001)
    assert small.kv_tokens == approx((room_bytes - 8.13e9) / 2**16, rel=0.001)
    assert small.engine_flags == {"--quantization": "fp8", "--kv-cache-dtype": "fp8"}


def test_a_quantized_checkpoint_is_read_at_its_own_size(tmp_path):
    path = Path(shutil.copy(CONFIGS / "gpt-oss-20b" / "config.json", tmp_path))
    edit_json(path, quantization_config={"quant_method": "mxfp4"})
    # Its experts have 19.1e9 weights of 4 bits, with a 16-bit scale for 32. 1.22e9 more are read.
    assert counts(tmp_path, (0, 0, 256, 0))[0] == approx(19.1e9 * 4.5 / 8 + 2.44e9, rel=0.01)
    flags = ("--model", tmp_path, "--hardware", "l4", "--quantization", "int8", "--machines", 2)
    assert "already quantized" in refusal(*flags)


def test_the_default_degree_is_the_lowest_that_leaves_room_for_kv():
    machines = estimate_machines(str(CONFIGS / "mixtral-8x7b"), "a100-40gb", None, EngineSettings())
    assert [each.tensor_parallel for each in machines] == [4, 8]


@pytest.mark.parametrize("folder", sorted(CONFIGS.glob("*/")), ids=lambda folder: folder.name)
def test_every_family_has_an_estimate_that_its_schedulers_can_follow(folder):
    machine = estimate_machines(str(folder), "h200", None, EngineSettings())[0]
    work, times = StepWork(1, 2000, 2000 * 1000, 32, 32 * 1000), machine.step_times
    assert times.cost_model(2048).predicted_s(work) == approx(times.step_s(work), rel=0.35)


def test_a_plan_needs_no_profile_and_says_that_it_is_an_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "phasesplit_app.cli.plan.simulation_pool", lambda s: nullcontext(type(s).run)
    )
    machine = ("--model", LLAMA, "--hardware", "h100-80gb", "--quantization", "fp8")
    outputs = ("--json", saved := tmp_path / "p.json", "--report", page := tmp_path / "p.html")
    arguments = ["plan", *machine, *SMALL, "--machines", 2, *outputs]
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    plan = json.loads(saved.read_text())
    assert plan["estimated_step_times"]
    assert plan["hardware"]["decode"]["step_times_source"] == "estimate"
    assert "Step times are estimates" in plan["warnings"][0]
    for text in (done.stdout, page.read_text()):
        assert "Estimated latencies" in text
        assert "$9.50 per hour" in text
    best = plan["recommended"]
    assert best["latencies"]["ttft_s"]["p90"] == best["checks"][1]["measured"]
    given = flags_given(plan["serve_command"])
    assert (given["model"], given["quantization"]) == (str(LLAMA), "fp8")


@pytest.mark.parametrize("price", [(), ("--machine-price", 4)])
def test_two_kinds_of_gpu_without_their_own_prices_get_a_warning(monkeypatch, price):
    monkeypatch.setattr(
        "phasesplit_app.cli.plan.simulation_pool", lambda s: nullcontext(type(s).run)
    )
    machines = ("--model", LLAMA, "--hardware", "h200", "--decode-hardware", "l40s")
    arguments = ["plan", *machines, *price, *SMALL, "--machines", 2]
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "have no prices, or the same price per GPU" in " ".join(done.output.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give --profile FILE, or --model and a --hardware of a10-24gb"),
        (("--model", LLAMA, "--hardware", "tpu"), "one of a10-24gb, .* and not 'tpu'"),
        (("--model", LLAMA, "--hardware", "a100"), "one of a100-40gb, a100-80gb, and not"),
        (("--model", "/nowhere", "--hardware", "l4"), "/nowhere is not a folder"),
        (("--model", LLAMA, "--hardware", "l4", "--tensor-parallel", 33), "only 32 heads"),
        (("--model", LLAMA, "--hardware", "l4", "--tensor-parallel", 999), "The limit is 64"),
        (
            ("--model", CONFIGS / "mixtral-8x7b", "--hardware", "l4", "--tensor-parallel", 2),
            "The weights take 93.4 GB, and 2 x l4-24gb has room for 43.5 GB",
        ),
        (("--profile", SAVED, "--quantization", "int8"), "are for estimates"),
    ],
)
def test_a_machine_that_cannot_be_estimated_says_why(flags, message):
    assert re.search(message, refusal(*flags, *SMALL, "--machines", 2))
