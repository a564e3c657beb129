"""The flags that describe a plan's machines and its workload."""

import inspect
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

from typer import BadParameter, Option

from phasesplit.engine.settings import EngineSettings, KvCacheDtype, Quantization
from phasesplit_app.cli.groups import Group
from phasesplit_app.cli.load_options import TraceReader, chosen_workload, positive, read_trace
from phasesplit_app.files.lines import FileError
from phasesplit_app.loadtest.workloads.arrivals import Arrivals
from phasesplit_app.loadtest.workloads.workload import MAX_REQUESTS, Workload
from phasesplit_app.planner.hardware import MAX_KV_TOKENS, Hardware
from phasesplit_app.planner.timings.gpus import GPUS
from phasesplit_app.planner.trial_size import DEFAULT_REQUESTS, MAX_CHOSEN_REQUESTS

_machine = partial(Option, rich_help_panel="Machines")
_amount = partial(_machine, callback=positive, show_default="see docs/planning.md")
_size = partial(
    _machine, min=1, max=MAX_KV_TOKENS, metavar="N", show_default="see docs/planning.md"
)


class WorkloadSource(NamedTuple):
    """The workload's flags, so that it can be built again with more requests."""

    flags: dict[str, Any]
    read: TraceReader
    """It remembers the trace, since a pipe cannot be read twice."""

    @property
    def default(self) -> Workload:
        return self._build(DEFAULT_REQUESTS)

    @property
    def has_fixed_length(self) -> bool:
        return bool(self.flags["requests"])

    def extended_to(self, requests: int, arrivals: Arrivals) -> Workload:
        """A trace that is too short is repeated, unless its own arrival times are needed."""
        workload = self._build(requests)
        if len(workload.items) + workload.left_out < requests and arrivals != Arrivals.REPLAY:
            return workload.repeated_to(requests)
        return workload

    def _build(self, requests: int) -> Workload:
        group = chosen_workload(requests, samples_traces=True, read=self.read)
        return cast(Workload, group.build(**self.flags))


def workload_source() -> Group:
    """The workload flags of `loadtest`, with another default for --requests."""

    def source(**flags: Any) -> WorkloadSource:
        return WorkloadSource(flags, cache(read_trace))

    requests = Option(
        min=1,
        max=MAX_REQUESTS,
        help="How many requests.",
        show_default=f"as needed, up to {MAX_CHOSEN_REQUESTS}",
        rich_help_panel="Workload",
    )
    flags = dict(inspect.signature(chosen_workload(DEFAULT_REQUESTS).build).parameters)
    flags["requests"] = flags["requests"].replace(annotation=Annotated[int | None, requests])
    source.__signature__ = inspect.Signature(list(flags.values()))  # type: ignore[attr-defined]
    return Group(source)


class Fleet(NamedTuple):
    prefill: Hardware
    decode: Hardware
    """The same object as `prefill`, unless they differ."""
    reference: Hardware
    """The machine whose idle latencies are the baseline for slowdowns."""
    files: list[Path | None]
    alternatives: tuple[list[Hardware], list[Hardware]]
    """Each pool's machine at the other tensor-parallel degrees that the plan may choose."""


def read_fleet(
    profile: Annotated[
        Path | None,
        _machine(
            help="From `phasesplit profile`, or a CSV of timings.",
            show_default="estimate from --model and --hardware",
        ),
    ] = None,
    model: Annotated[
        str | None, _machine(help="A hub name or a folder. With a CSV, the rows to use.")
    ] = None,
    hardware: Annotated[
        str | None, _machine(help=f"One of {', '.join(GPUS)}. With a CSV, the rows to use.")
    ] = None,
    quantization: Annotated[
        Quantization, _machine(help="As for `serve`. Only without --profile.")
    ] = Quantization.NONE,
    kv_cache_dtype: Annotated[
        KvCacheDtype, _machine(help="As for `serve`. Only without --profile.")
    ] = KvCacheDtype.AUTO,
    tensor_parallel: Annotated[
        int | None,
        _machine(min=1, help="GPUs in each machine.", show_default="see docs/planning.md"),
    ] = None,
    prefill_tensor_parallel: Annotated[
        int | None, _machine(min=1, help="The same, for prefill machines only.")
    ] = None,
    decode_tensor_parallel: Annotated[
        int | None, _machine(min=1, help="The same, for decode machines only.")
    ] = None,
    decode_profile: Annotated[Path | None, _machine(help="Decode machines' own --profile.")] = None,
    decode_hardware: Annotated[str | None, _machine(help="Decode machines' --hardware.")] = None,
    reference_hardware: Annotated[
        str | None, _machine(help="The baseline for slowdowns.", show_default="--hardware")
    ] = None,
    machine_price: Annotated[float | None, _amount(help="Hourly price of one machine.")] = None,
    decode_machine_price: Annotated[float | None, _amount(help="The same, for decode.")] = None,
    link_gb_per_s: Annotated[float | None, _amount(help="KV bandwidth per machine.")] = None,
    kv_cache_tokens: Annotated[int | None, _size(help="KV cache size of each worker.")] = None,
    kv_token_bytes: Annotated[int | None, _size(help="KV bytes per token, all layers.")] = None,
) -> Fleet:
    settings = EngineSettings(quantization=quantization, kv_cache_dtype=kv_cache_dtype)
    if profile and settings != EngineSettings():
        raise BadParameter(
            "--quantization and --kv-cache-dtype are for estimates. With --profile, give them to "
            "`phasesplit profile` instead."
        )
    read = partial(_read, settings)

    def override(machine: Hardware, price: float | None) -> Hardware:
        link_bytes_per_s = link_gb_per_s and link_gb_per_s * 1e9
        changes: dict[str, Any] = {"price_per_hour": price, "link_bytes_per_s": link_bytes_per_s}
        changes |= {"kv_tokens": kv_cache_tokens, "kv_token_bytes": kv_token_bytes}
        changes["price_is_known"] = bool(price)
        if kv_cache_tokens:
            flag = {"--kv-cache-tokens": str(kv_cache_tokens)}
            changes["engine_flags"] = machine.engine_flags | flag
        return replace(machine, **{name: value for name, value in changes.items() if value})

    def pool(machines: list[Hardware], price: float | None) -> list[Hardware]:
        """The first is the default. The others' prices and links are in proportion to it."""
        machine = override(machines[0], price)
        if not (machine.kv_tokens and machine.kv_token_bytes):
            raise BadParameter(
                f"The memory of {machine.model} on {machine.name} is not known. "
                "Give --kv-cache-tokens and --kv-token-bytes."
            )
        if kv_cache_tokens:
            return [machine]
        others = []
        for other in machines[1:]:
            ratio = other.tensor_parallel / machine.tensor_parallel
            other = override(other, machine.price_per_hour * ratio)
            other = replace(other, price_is_known=machine.price_is_known)
            others.append(replace(other, link_bytes_per_s=machine.link_bytes_per_s * ratio))
        return [machine, *(each for each in others if each.kv_tokens)]

    degree = prefill_tensor_parallel or tensor_parallel
    prefills = decodes = pool(machines := read(profile, model, hardware, degree), machine_price)
    decode_degree, model = decode_tensor_parallel or tensor_parallel, prefills[0].model
    if decode_profile or decode_hardware or decode_degree != degree:
        gpu = decode_hardware or (None if decode_profile else hardware)
        machines = read(decode_profile or profile, model, gpu, decode_degree)
        ratio = machines[0].tensor_parallel / prefills[0].tensor_parallel
        decodes = pool(machines, decode_machine_price or (machine_price and machine_price * ratio))
    elif decode_machine_price:
        decodes = pool(machines, decode_machine_price)
    reference = prefills[0]
    if reference_hardware:
        reference = read(profile, model, reference_hardware, degree)[0]
    files = [profile, decode_profile]
    return Fleet(prefills[0], decodes[0], reference, files, (prefills[1:], decodes[1:]))


def _read(
    settings: EngineSettings,
    path: Path | None,
    model: str | None,
    hardware: str | None,
    tensor_parallel: int | None,
) -> list[Hardware]:
    from phasesplit_app.planner.timings.estimate import estimate_machines
    from phasesplit_app.planner.timings.profile_file import is_profile, read_profile
    from phasesplit_app.planner.timings.timing_table import read_table

    if path is None:
        if not (model and hardware):
            raise BadParameter(
                f"Give --profile FILE, or --model and a --hardware of {', '.join(GPUS)}."
            )
        return estimate_machines(model, hardware, tensor_parallel, settings)
    if not is_profile(path):
        return read_table(path, model, hardware, tensor_parallel)
    machine = read_profile(path).as_hardware()
    asked = {"model": model, "hardware": hardware, "--tensor-parallel": tensor_parallel}
    profiled = (machine.model, machine.name, machine.tensor_parallel)
    for (what, wanted), has in zip(asked.items(), profiled, strict=True):
        if wanted and str(wanted).casefold() != str(has).casefold():
            raise FileError(path, None, f"it has no {what} {wanted!r}. It has {has}.")
    return [machine]
