"""The environment variables that set flags: PHASESPLIT_FLAG and PHASESPLIT_COMMAND_FLAG."""

import os
import re
from collections.abc import Iterator

from phasesplit.rpc.credentials import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, CLUSTER_SECRET_VARIABLE
from phasesplit_app.cli.config.flags import Catalog, suggestion

PREFIX = "PHASESPLIT_"
_SECRETS = (API_KEY_VARIABLE, ADMIN_KEY_VARIABLE, CLUSTER_SECRET_VARIABLE)
# For a service named phasesplit-router, Kubernetes gives every pod PHASESPLIT_ROUTER_SERVICE_HOST,
# PHASESPLIT_ROUTER_PORT=tcp://10.0.0.1:80, PHASESPLIT_ROUTER_PORT_80_TCP and others.
_SERVICE_LINK = re.compile(r"_PORT=(tcp|udp|sctp)://|_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")


def upper(key: str) -> str:
    return key.upper().replace("-", "_")


def prefix_of(command: str) -> str:
    return f"{PREFIX}{upper(command)}_"


def flag_variables() -> dict[str, str]:
    """The variables that are meant for a flag. An empty one counts as unset."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and value and name not in _SECRETS
        if not _SERVICE_LINK.search(f"{name}={value[:7]}")
    }


def likely_typos(catalog: Catalog) -> Iterator[str]:
    """Yield a warning for each variable that nearly has a known name. Others may be a script's."""
    known = {
        prefix + upper(key)
        for command, flags in catalog.by_command.items()
        for prefix in (PREFIX, prefix_of(command))
        for key in flags
    }
    for name in sorted(flag_variables().keys() - known):
        if advice := suggestion(name, [*known, *_SECRETS], cutoff=0.93):
            yield f"{name} is ignored. {advice}"
