"""`phasesplit loadtest` and `phasesplit report`."""

import asyncio
import contextlib
import signal
import ssl
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from typer import Argument, BadParameter, Exit, Option

from phasesplit import AsyncClient, PhasesplitError
from phasesplit.core.host.machine import tune_for_many_streams
from phasesplit.rpc.credentials import API_KEY_VARIABLE, read_authority, read_keys
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.load_options import (
    ChosenLoad,
    ItlLimit,
    ReportPath,
    TtftLimit,
    output_option,
    positive,
    slo_option,
)
from phasesplit_app.cli.signals import INTERRUPTED
from phasesplit_app.cli.terminal import say, show_table, stage
from phasesplit_app.files.outputs import (
    STANDARD_OUTPUT,
    check_outputs,
    independent_outputs,
    write_output,
)
from phasesplit_app.loadtest.reporting import comparison, summary
from phasesplit_app.loadtest.reporting.progress import progress_display
from phasesplit_app.loadtest.result import Result, as_json, describe, description_json, read_result
from phasesplit_app.loadtest.session import LoadTest
from phasesplit_app.loadtest.slo import SloPreset, SloSpec
from phasesplit_app.loadtest.targets.interface import Target
from phasesplit_app.loadtest.workloads.prompts import DEFAULT_VOCAB_SIZE

SLO_MISSED = 3

_server = partial(Option, rich_help_panel="Server")


def _target(
    target: Annotated[
        str | None, Argument(help="grpc://HOST:PORT, or an OpenAI base URL.", show_default=False)
    ] = None,
    model: Annotated[str | None, _server(help="The model, if the URL serves several.")] = None,
    vocab_size: Annotated[
        int, _server(min=1, max=2**31, help="For a URL: upper bound on synthetic token ids.")
    ] = DEFAULT_VOCAB_SIZE,
    temperature: Annotated[float, _server(help="Sampling temperature. 0 is greedy.")] = 0,
    api_key_file: Annotated[
        Path | None, _server(help=f"Or set {API_KEY_VARIABLE}; for a URL, OPENAI_API_KEY.")
    ] = None,
    tls_ca: Annotated[Path | None, _server(help="Use TLS, with the CA in this PEM file.")] = None,
) -> Target | None:
    if target is None:
        return None
    try:
        url = urlsplit(target)
        has_host = url.hostname and url.port != 0 and not (url.username or url.query)
    except ValueError:
        has_host = False
    if not has_host or url.scheme not in ("grpc", "grpcs", "http", "https"):
        raise BadParameter("TARGET is grpc://HOST:PORT, or a URL such as http://HOST:PORT/v1.")
    is_grpc = url.scheme.startswith("grpc")
    if tls_ca and url.scheme == "http":
        raise BadParameter("--tls-ca needs an https:// URL. With http://, nothing is encrypted.")
    if is_grpc and model:
        raise BadParameter("--model is for a URL. Over gRPC, a server has one model.")
    # PHASESPLIT_API_KEY is never sent to a URL, which may be someone else's server.
    key = next(iter(read_keys(API_KEY_VARIABLE if is_grpc else "OPENAI_API_KEY", api_key_file)), "")
    if is_grpc:
        from phasesplit_app.loadtest.targets.grpc_target import GrpcTarget

        # resume_for=0 makes a broken stream count as a failure, as it does over HTTP.
        secure = tls_ca or url.scheme == "grpcs"
        client = AsyncClient(url.netloc, api_key=key, tls=secure, resume_for=0)
        return GrpcTarget(target, client, temperature)
    from phasesplit_app.loadtest.targets.openai_target import OpenAiTarget

    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
    tls = ssl.create_default_context(cadata=read_authority(tls_ca).decode()) if tls_ca else None
    base_url = f"{url.scheme}://{url.netloc}{path}"
    return OpenAiTarget(base_url, model or "", key, tls, vocab_size, temperature)


def loadtest(
    *,
    target: Annotated[Target | None, Group(_target)],
    load: ChosenLoad,
    ttft: TtftLimit = None,
    token_gap: ItlLimit = None,
    objective: Annotated[
        SloPreset | None,
        slo_option(help="Limit slowdowns over the idle server, as Splitwise does."),
    ] = None,
    sweep: Annotated[
        bool, slo_option("--sweep", help="Search for the goodput, starting from --rate.")
    ] = False,
    timeout: Annotated[float, _server(callback=positive, help="Request timeout, seconds.")] = 600,
    dry_run: Annotated[
        bool, output_option("--dry-run", help="Describe the workload without sending it.")
    ] = False,
    json: Annotated[Path | None, output_option(help="Save results here (- for stdout).")] = None,
    report: ReportPath = None,
    label: Annotated[str | None, output_option(help="This test's name in reports.")] = None,
    price_per_hour: Annotated[
        float | None, output_option(callback=positive, help="The deployment's cost, in $ per hour.")
    ] = None,
) -> None:
    """Measure a server's latency and goodput: the highest request rate that meets an SLO."""
    check_outputs([json, report], [load.workload.file])
    description, to_stderr = describe(load), STANDARD_OUTPUT in (json, report)
    if dry_run:
        if report:
            raise BadParameter("--dry-run measures nothing, so it has no --report.")
        show_table(*summary.workload_table(description), to_stderr)
        if json:
            write_output(json, description_json(description))
        return
    if target is None:
        raise BadParameter("Give a TARGET, such as grpc://127.0.0.1:50051, or --dry-run.")
    if sweep and not (ttft or token_gap or objective):
        raise BadParameter("--sweep needs an SLO: --ttft, --token-gap or --objective.")
    if sweep and not (load.schedule and load.schedule.natural_rate):
        raise BadParameter("--sweep varies the rate, so it needs several requests and a --rate.")
    show_table(*summary.workload_table(description), to_stderr)
    result = Result(
        label=label or target.url,
        target=target.url,
        model="",
        began_at=datetime.now(UTC).isoformat(timespec="seconds"),
        workload=description,
        objective=SloSpec(ttft, token_gap),
        price_per_hour=price_per_hour,
        is_sweep=sweep,
    )
    tune_for_many_streams()
    test = LoadTest(target, load, result, timeout, progress_display)
    finished = asyncio.run(_measure(test, measure_idle=objective is not None))
    if result.runs:
        _present(result, json, report)
    if not finished:
        raise Exit(INTERRUPTED)
    if not any(record.succeeded for run in result.runs for record in run.records):
        raise PhasesplitError("Every request failed.")
    if result.objective_met is False:
        raise Exit(SLO_MISSED)


def report(
    results: Annotated[list[Path], Argument(help="Files from `loadtest --json`.")],
    output: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
) -> None:
    """Compare saved load tests, with a verdict, as a table and in one report."""
    check_outputs([output], results)
    loaded = [read_result(path) for path in results]
    try:
        _show_comparison(loaded, to_stderr=output == STANDARD_OUTPUT)
    finally:  # Save the report even if standard output fails.
        if output:
            write_output(output, _html_report(loaded))
            say(f"The report is in {output}.")


def _show_comparison(loaded: list[Result], to_stderr: bool) -> None:
    show_table(*summary.comparison_table(loaded), to_stderr)
    finding, *details = comparison.overall_verdict(loaded)
    show_table([finding], [[line] for line in details], to_stderr)
    warnings = [f"{each.label}: {text}" for each in loaded for text in summary.all_warnings(each)]
    for warning in filter(None, [comparison.fairness_warning(loaded), *warnings]):
        say(f"warning: {warning}", style="yellow")


async def _measure(test: LoadTest, measure_idle: bool) -> bool:
    """Run the test. Return False if SIGINT or SIGTERM stopped it early."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            with stage(f"Connecting to {test.target.url}"):
                await test.connect()
            if measure_idle:
                await test.measure_idle()
            await (test.sweep() if test.result.is_sweep else test.run_at(test.load.rate))
            return True
        return False
    finally:
        await test.target.close()


def _present(result: Result, json: Path | None, report: Path | None) -> None:
    with independent_outputs() as write:
        if json:
            write(json, as_json(result))
        try:
            to_stderr = STANDARD_OUTPUT in (json, report)
            for table in summary.result_tables(result):
                show_table(*table, to_stderr)
            show_table([summary.verdict(result)], [], to_stderr)
            for warning in summary.all_warnings(result):
                say(f"warning: {warning}", style="yellow")
        finally:  # Save the report even if stdout is closed or full.
            if report and write(report, _html_report([result])):
                say(f"The report is in {report}.")


def _html_report(results: list[Result]) -> bytes:
    from phasesplit_app.loadtest.reporting.report import render_report

    return render_report(results).encode(errors="replace")
