"""Lists the public surface that docs/development.md describes, as one fact a line.

Each fact stays true when something is added, and turns false when something is renamed or removed.
"""

import inspect
import json
import re
from enum import EnumType
from pathlib import Path
from typing import get_args, get_type_hints

import typer.main
from prometheus_client.parser import text_string_to_metric_families

import phasesplit
from phasesplit.rpc import credentials
from phasesplit.v1 import admin_pb2, inference_pb2
from phasesplit_app.cli.main import app
from router.api.http import schemas
from router.scheduling.placement import Reason

_PROTOCOL_METHODS = {"__init__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__next__"}
_MAKE_TARGETS = {"install", "serve", "test", "lint", "check-cuda", "bench", "bench-cuda"}


def python_names():
    for name in phasesplit.__all__:
        exported = getattr(phasesplit, name)
        yield f"python {name}"
        for base in exported.__mro__[1:]:
            if base.__name__ in phasesplit.__all__ or issubclass(base, BaseException):
                yield f"python {name} is a {base.__name__}"
        for field in inspect.get_annotations(exported):
            yield f"python {name}.{field}"
        for member_name, member in inspect.getmembers(exported):
            is_public = not member_name.startswith("_") or member_name in _PROTOCOL_METHODS
            if is_public and inspect.isfunction(member):
                yield from _signature(f"{name}.{member_name}", member)
            elif is_public and isinstance(member, property):
                yield f"python {name}.{member_name}"


def _signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"python {name} is {'async' if inspect.iscoroutinefunction(function) else 'sync'}"
    # The server fills in the dataclasses, so a later release may give them more fields.
    if not name.endswith("__init__") or "Client" in name:
        yield f"python {name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for index, parameter in enumerate(named):
        yield f"python {name} takes {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} at position {index}"


def commands():
    root = typer.main.get_command(app)
    for name, command in {"phasesplit": root, **root.commands}.items():
        annotations = get_type_hints(command.callback)
        required = sorted(each.opts[0] for each in command.params if each.required)
        yield f"command {name} requires ({', '.join(required)})"
        if not required:  # An option that has become optional breaks no command line.
            yield from (f"command {name} requires ({each.opts[0]})" for each in command.params)
        for parameter in command.params:
            for token_text in parameter.opts + parameter.secondary_opts:
                yield f"command {name} {token_text}"
            for choice in _choices(annotations.get(parameter.name)):
                yield f"command {name} {parameter.opts[0]} {choice}"
            if parameter.envvar:
                yield f"command {name} reads {parameter.envvar}"
    for name, value in vars(credentials).items():
        if name.endswith("_VARIABLE"):
            yield f"variable {value}"
    makefile = Path(phasesplit.__file__).parents[1].joinpath("Makefile").read_text()
    for target in _MAKE_TARGETS & set(re.findall(r"^([\w-]+):", makefile, re.M)):
        yield f"make {target}"


def _choices(annotation):
    if isinstance(annotation, EnumType):
        return [member.value for member in annotation]
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def protos():
    for file in (inference_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR):
        for message in file.message_types_by_name.values():
            for field in message.fields:
                kind = field.message_type.name if field.message_type else f"type {field.type}"
                repeated = "repeated " * field.is_repeated
                yield f"proto {field.full_name} = {field.number}, {repeated}{kind}"
        for service in file.services_by_name.values():
            for method in service.methods:
                returns = "stream " * method.server_streaming + method.output_type.name
                yield f"proto {method.full_name}({method.input_type.name}) returns {returns}"


def served(cluster, log_records):
    """What a running router offers. `log_records` must be collecting the request log."""
    for route in cluster.router.front_end.http._runner.app.router.routes():
        if route.resource.canonical != "/live":
            yield f"http {route.method} {route.resource.canonical}"
    for model in vars(schemas).values():
        if isinstance(model, type) and model.__module__ == schemas.__name__:
            yield from (f"http body field {field}" for field in getattr(model, "model_fields", ()))
    yield from (f"route reason {reason}" for reason in Reason)
    cluster.client.generate([5, 6, 7], max_tokens=3, ignore_eos=True)
    for family in text_string_to_metric_families(cluster.http("/metrics")[2]):
        for sample in family.samples if family.name.startswith("phasesplit_") else ():
            yield f"metric {family.name} is a {family.type}"
            for label, value in sample.labels.items():
                yield f"metric {family.name} {label}" + (f"={value}" if label != "le" else "")
    for record in log_records:
        if record.name == "phasesplit.requests":
            yield from (f"log key {key}" for key in json.loads(record.message))
