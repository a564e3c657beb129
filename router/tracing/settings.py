"""Decides whether and where calls are traced, from the flag and the standard OTEL_* variables."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from phasesplit.core.errors import StartupError, first_line
from phasesplit.rpc.credentials import TraceExport

if TYPE_CHECKING:
    from router.tracing.spans import Tracer

_PACKAGES = {
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
}
"""The exporter for each protocol. Each brings the SDK with it."""
_NOT_INSTALLED = "Tracing needs {}, which is not installed. Install phasesplit's extra `tracing`."

_log = logging.getLogger(__name__)


def read_trace_export(endpoint_flag: str | None) -> TraceExport | None:
    """Return the exporter's settings, or None if tracing is off.

    They are passed to the router, which may run on a node that has another environment.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    if endpoint_flag:
        variables["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = endpoint_flag
    is_disabled = variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
    is_disabled |= variables.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    if is_disabled or not _option(variables, "ENDPOINT"):
        return None
    if not (_option(variables, "INSECURE") or _option(variables, "CERTIFICATE")):
        # As in vLLM, only https:// asks for TLS. The SDK would use it for HOST:PORT too.
        variables["OTEL_EXPORTER_OTLP_TRACES_INSECURE"] = "true"
    export = TraceExport(variables, is_required=bool(endpoint_flag))
    with _warning_unless_required(export):
        _check(variables)
        return export
    return None


def start_tracer(export: TraceExport | None, model: str) -> "Tracer | None":
    if export:
        with _warning_unless_required(export):
            return _new_tracer(export.otel_variables, model)
    return None


@contextmanager
def _warning_unless_required(export: TraceExport) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        if export.is_required:
            raise
        _log.warning("Calls are not traced. %s", error)


def _new_tracer(variables: Mapping[str, str], model: str) -> "Tracer":
    _check(variables)  # This may be another node, with other packages.
    os.environ.update(variables)
    try:
        from router.tracing.spans import Tracer

        return Tracer(_protocol(variables), model)
    except Exception as error:  # The SDK has no common class for its complaints about settings.
        raise StartupError(
            f"Cannot trace. Check the OTEL_* variables: {first_line(error)}"
        ) from None


def _check(variables: Mapping[str, str]) -> None:
    if (protocol := _protocol(variables)) not in _PACKAGES:
        raise StartupError(f"The OTLP protocol is {protocol!r}. It must be grpc or http/protobuf.")
    if not _is_endpoint(_option(variables, "ENDPOINT"), protocol):
        example = "http://HOST:4317" if protocol == "grpc" else "http://HOST:4318/v1/traces"
        # It is not shown, since a URL may hold a password.
        raise StartupError(
            f"The OTLP endpoint is not valid. For {protocol}, write it as {example}."
        )
    try:
        metadata.version(_PACKAGES[protocol])
    except metadata.PackageNotFoundError:
        raise StartupError(_NOT_INSTALLED.format(_PACKAGES[protocol])) from None


def _is_endpoint(endpoint: str, protocol: str) -> bool:
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        has_address = bool(url.hostname) and url.port != 0 and " " not in endpoint
    except ValueError:
        return False
    if protocol == "grpc":
        return has_address and url.scheme in ("", "grpc", "http", "https") and url.path in ("", "/")
    return has_address and url.scheme in ("http", "https")


def _protocol(variables: Mapping[str, str]) -> str:
    return _option(variables, "PROTOCOL") or "grpc"


def _option(variables: Mapping[str, str], name: str) -> str:
    """An exporter's option. The variable for traces goes before the one for all signals."""
    general = variables.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general
