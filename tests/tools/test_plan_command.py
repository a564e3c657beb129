"""`phasesplit profile` and `phasesplit plan`, and the files that they read."""

import asyncio
import base64
import json
import os
import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from phasesplit import PhasesplitError
from phasesplit.core.step_cost import StepWork
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.engine.startup.loading import load_engine
from phasesplit_app.cli.main import app
from phasesplit_app.cli.plan_options import workload_source
from phasesplit_app.planner.timings.profile_file import read_profile
from phasesplit_app.planner.timings.profiler import measure
from phasesplit_app.planner.timings.timing_table import read_table
from phasesplit_app.simulation.cluster import SimulatedCluster
from phasesplit_app.simulation.machines import pools
from router.scheduling.cluster_state import Slo
from tests.support.kv_sizes import hand_off_bytes
from tests.support.models.checkpoints import FAMILIES, edit_json, write_checkpoint
from tests.support.processes import phasesplit

SAVED = Path(__file__).parents[1] / "saved" / "profile-1.json"
SMALL = ("--prompt-tokens", 300, "--output-tokens", 4, "--requests", 40, "--ttft", 0.5)
HEADER = "model,hardware,prompt_size,batch_size,token_size,prompt_time,token_time,tensor_parallel"
ROWS = [
    f"llama2-70b,{hardware},{tokens},{batch},128,{prompt_ms * slower},{token_ms * slower},{gpus}"
    for hardware, slower in (("h100-80gb", 1), ("a100-80gb", 2))
    for gpus in (4, 8)
    for tokens, batch, prompt_ms, token_ms in ((512, 1, 50.5, 30.25), (512, 32, 1600.5, 38.25))
]
CLEAN = "\n".join([HEADER, *ROWS])


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "timings.csv").write_text(CLEAN)
    return path


def refusal(*arguments):
    with pytest.raises((PhasesplitError, typer.BadParameter)) as raised:
        CliRunner().invoke(
            app, ["plan", *map(str, arguments)], catch_exceptions=False, standalone_mode=False
        )
    return str(raised.value)


def flags_given(command):
    """What `serve` reads from a command line."""
    name, *words = shlex.split(command)
    return typer.main.get_command(app).commands[words[0]].make_context(name, words[1:]).params


def test_a_profile_of_a_real_engine_gives_a_plan_whose_command_serve_accepts(tiny, tmp_path):
    flags = ("--device", "cpu", "--dtype", "float32", "--threads", 1, "--kv-cache-tokens", 2048)
    done = phasesplit("profile", tiny, *flags, "--rounds", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    saved = json.loads((path := tmp_path / "profile.json").read_text())
    added = {"kv_windows", "state_bytes", "max_sequences", "tensor_parallel"}
    assert saved.keys() == json.loads(SAVED.read_text()).keys() | added
    # 3 layers, keys and values, 2 heads of 16, and 4 bytes.
    assert (saved["kv_token_bytes"], saved["kv_tokens"]) == (3 * 2 * 2 * 16 * 4, 2048)
    done = phasesplit("plan", "--profile", path, *SMALL, "--ttft", 60, "--rate", 0.1, "--json", "-")
    given = flags_given(json.loads(done.stdout)["serve_command"])
    wanted = {"model": str(tiny), "prefill": 0, "mixed": 1, "ttft": 60, "kv_cache_tokens": 2048}
    assert {name: given[name] for name in wanted} == wanted


@pytest.mark.slow
def test_one_seed_gives_one_plan_and_another_seed_another():
    plans = [
        phasesplit("plan", "--profile", SAVED, *SMALL, "--machines", 3, "--json", "-", "--seed", n)
        for n in (1, 1, 2)
    ]
    assert plans[0].stdout == plans[1].stdout
    first, _, other = (json.loads(each.stdout) for each in plans)
    assert first["best"]["checks"] != other["best"]["checks"]
    assert (first["format_version"], first["simulated"]) == (1, True)
    assert [first["best"][role] for role in ("prefill", "decode", "mixed")] in (
        [1, 2, 0],
        [2, 1, 0],
    )
    assert first["unsplit"]["mixed"] == first["unsplit_unchunked"]["mixed"] == 3
    assert sum(first["node_counts"].values()) == 3
    assert (first["estimated_step_times"], first["cost_unit"]) == (False, "machine-hours")
    assert "$" not in plans[0].stderr  # No price was given.
    assert "Simulated 3 unsplit, chunked prefill" in plans[0].stderr


def test_tensor_parallelism_gets_a_plan_a_report_and_a_command(table, tmp_path):
    kinds = ("--hardware", "H100-80GB", "--decode-hardware", "a100-80gb", "--tensor-parallel", 8)
    outputs = ("--json", saved := tmp_path / "p.json", "--report", page := tmp_path / "p.html")
    done = phasesplit("plan", "--profile", table, *kinds, *SMALL, "--budget", 60, *outputs)
    plan = json.loads(saved.read_text())
    assert plan["serve_command"] in done.stdout
    assert flags_given(plan["serve_command"])["tensor_parallel"] == 8
    assert plan["best"]["price_per_hour"] == 38 + 17.6
    (svg,) = re.findall(r'base64,([^"]+)', page.read_text())
    texts = set(ElementTree.fromstring(base64.b64decode(svg)).itertext())
    assert {"Simulated goodput", "best: 1 prefill + 1 decode"} <= texts


def test_a_plan_finds_each_pool_s_degree(table, monkeypatch):
    """Here 8 GPUs prefill more slowly than 4, and only 8 decode within the ITL target."""
    rows = [
        f"llama2-70b,h100-80gb,512,{batch},128,{prompt_ms * batch},{token_ms + batch / 8},{gpus}"
        for gpus, prompt_ms, token_ms in ((4, 200, 300), (8, 900, 30))
        for batch in (1, 32)
    ]
    table.write_text("\n".join([HEADER, *rows]))
    monkeypatch.setattr(
        "phasesplit_app.cli.plan.simulation_pool", lambda s: nullcontext(type(s).run)
    )
    workload = ("--prompt-tokens", 512, "--output-tokens", 3, "--requests", 16, "--rate", 2)
    slo = ("--ttft", 3, "--token-gap", 0.1, "--policy", "static", "--json", table.parent / "p.json")
    CliRunner().invoke(app, list(map(str, ["plan", "--profile", table, *workload, *slo])))
    plan = json.loads((table.parent / "p.json").read_text())
    assert plan["recommended"]["tensor_parallel"] == {"prefill": 4, "decode": 8}
    assert plan["unsplit"]["tensor_parallel"] == {"mixed": 8}
    given = flags_given(plan["serve_command"])
    assert (given["prefill_tensor_parallel"], given["decode_tensor_parallel"]) == (4, 8)
    assert plan["best"]["price_per_hour"] == 19 * given["prefill"] + 38 * given["decode"]


def test_names_are_escaped_and_extrapolation_gives_a_warning(tmp_path):
    name, page = "<script>$(x); 'a'", tmp_path / "plan.html"
    edit_json(path := Path(shutil.copy(SAVED, tmp_path)), model=name, context_tokens=100)
    done = phasesplit("plan", "--profile", path, *SMALL, "--rate", 1, "--report", page)
    (command,) = re.findall("^phasesplit serve.*", done.stdout, re.M)
    assert shlex.split(command)[2] == name
    assert "<script>" not in page.read_text()
    assert re.search("far outside the profiled range.* 304 tokens.* up to 100", done.stderr)


def test_an_unreachable_slo_exits_with_status_3():
    done = phasesplit("plan", "--profile", SAVED, *SMALL, "--ttft", 0.001, "--machines", 2)
    assert done.returncode == 3
    assert "No layout that was simulated meets the SLO" in done.stdout
    assert "is limited by its latency when idle" in done.stdout
    assert "phasesplit serve" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--machines", 2, "--model", "bloom-176b"), "no model 'bloom-176b'. It has llama2-70b"),
        (
            ("--machines", 2, "--decode-hardware", "tpu"),
            "no hardware 'tpu'. It has a100-80gb, h100",
        ),
        (("--machines", 2, "--tensor-parallel", 2), "--tensor-parallel 4 or 8, and not 2"),
        (("--machines", 2, "--kv-cache-tokens", 100), "304 tokens.*KV pool holds 100"),
        (("--machines", 2, "--reference-hardware", "a100-80gb"), "is for --objective"),
        (("--machines", 2, "--requests", 1), "needs several requests"),
        (("--machines", 2, "--rate", 1), "Give exactly one of"),
        (("--budget", 30), "one machine for each pool costs 76"),
        (("--rate", 1e6), "The limit is 2,000"),
    ],
)
def test_a_question_that_cannot_be_answered_says_why(table, flags, message):
    assert re.search(
        message, refusal("--profile", table, "--hardware", "h100-80gb", *SMALL, *flags)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "another"}, "no model 'maker/model'. It has another"),
        ({"format_version": 2}, "format_version is 2"),
        ({"prompt_steps": ...}, "not from `phasesplit profile`"),
        ({"stream_steps": [[1, 0, -1]]}, "stream_steps.0.2: Input should be greater"),
    ],
)
def test_a_profile_that_cannot_be_used_says_why(tmp_path, changes, message):
    edit_json(path := Path(shutil.copy(SAVED, tmp_path)), **changes)
    assert message in refusal("--profile", path, "--model", "maker/model", "--machines", 2)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Timings\n\n" + CLEAN.upper().replace("\n", "\r\n\r\n"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1600,5", "1.600,5"),
        CLEAN.replace("1600.5", '"1,600.50"'),
    ],
    ids=["clean", "titled, in capitals", "European", "thousands"],
)
def test_a_table_gives_its_own_times_however_it_is_saved(table, text):
    table.write_text(text)
    kind = read_table(table, None, "h100-80gb", None)[0]
    assert kind.step_times.step_s(StepWork(1, 32 * 512, 32 * 512**2 / 2, 0, 0)) == pytest.approx(
        1.6005
    )
    assert kind.step_times.decode_s(32, 512 + 64) == pytest.approx(0.03825)
    assert kind.kv_tokens == int((8 * 80 * 2**30 * 0.9 - 138e9) / 327_680)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("50.5", '"50,500"', "line 4: prompt_time is '50,500', which is ambiguous"),
        ("30.25", "nan", "token_time is 'nan'"),
        ("token_time", "other", "no column or field token_time"),
        (",32,", ",1,", "two batch sizes"),
        ("llama2-70b", "unheard-of", "Give --kv-cache-tokens and --kv-token-bytes"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(table, old, new, message):
    table.write_text(CLEAN.replace(old, new))
    assert message in refusal("--profile", table, "--hardware", "h100-80gb", "--machines", 2)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_model_with_windows_or_state_can_be_profiled_and_planned(tmp_path, name):
    model = write_checkpoint(tmp_path / "model", **FAMILIES[name])
    settings = EngineSettings("cpu", Dtype.FLOAT32, kv_cache_tokens=1024, step_tokens=64, threads=1)
    engine = load_engine(str(model), settings)
    profile = asyncio.run(measure(str(model), engine, settings, 512, 1, lambda text: None))
    (path := tmp_path / "profile.json").write_bytes(profile.as_json())
    machine = read_profile(path).as_hardware().machine(64, instant_link=False)
    layout = engine.runner.cache.layout
    assert machine.rules[:2] == layout.rules()[:2]
    # The simulated link is as fast as a CPU profile's default.
    assert machine.link_s(0, 500, 500) * 1e9 == pytest.approx(hand_off_bytes(layout, 500))
    cluster = SimulatedCluster(pools(1, 1, machine=machine), "static", Slo())
    (timeline,) = cluster.run([(0, list(range(300)), 20, b"")])
    assert len(timeline.token_times_s) == 20


def test_a_table_s_failed_runs_are_left_out_and_its_launch_floor_is_found(table):
    sizes = ((128, 1, 50, 30), (256, 1, 51, 30), (512, 32, 1600, 38), (512, 64, 300, 31))
    rows = ["llama2-70b,h100-80gb,{},{},128,{},{},8".format(*each) for each in sizes]
    table.write_text("\n".join([HEADER, *rows]))
    times = read_table(table, None, None, None)[0].step_times
    assert times.max_decode_batch == 32
    assert times.prefill_s(2, 2048) == pytest.approx(0.05)


def test_a_short_trace_is_repeated_as_needed_unless_it_is_replayed(tmp_path):
    rows = (f"2023-11-16 18:15:{second:02},100,10" for second in range(50))
    (path := tmp_path / "trace.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )

    def length(needed, arrivals="poisson", **flags):
        source = workload_source().build(**{"trace": path, "requests": None} | flags)
        return len(source.extended_to(needed, arrivals).items)

    assert [length(5000), length(5000, "replay")] == [5000, 50]
    assert length(5000, trace=None, preset="coding") == 5000


def test_a_trace_is_read_once_so_it_may_be_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"prompt_tokens,output_tokens\n100,10\n200,20\n")
    os.close(writer)
    source = workload_source().build(trace=Path(f"/dev/fd/{reader}"), requests=None)
    assert len(source.default.items) == 2
    assert len(source.extended_to(5000, "poisson").items) == 5000
    os.close(reader)
