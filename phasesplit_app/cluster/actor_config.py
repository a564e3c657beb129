"""The settings that every actor is started with."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from phasesplit.core.errors import first_line
from phasesplit.engine.settings import EngineSettings
from phasesplit.model import source
from phasesplit_app import logs
from router.scheduling.worker_state import Role
from router.settings import RouterSettings
from router.workers.pools import AutoscaleSettings

STARTUP_TIMEOUT_S = 900

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActorConfig:
    """Passed as a constructor argument, because it holds secrets.

    Environment variables would not do: Ray shows a job's environment to anyone who lists the jobs.
    """

    model: str
    """Where the actors load the model from: a folder, or a hub name pinned to a commit."""
    model_name: str
    """The model as the user named it, which is its default name in the API."""
    engine: EngineSettings
    router: RouterSettings
    startup_timeout_s: float = STARTUP_TIMEOUT_S
    """How long a worker may wait for a node with free resources."""
    pool_engines: Mapping[Role, EngineSettings] = field(default_factory=dict)
    """These replace `engine` for the workers that start in a role."""
    log_level: logs.LogLevel = field(default_factory=logs.log_level)
    autoscale: AutoscaleSettings = field(default_factory=AutoscaleSettings)
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that each actor's process is started with. They must hold no secret."""

    def for_pool(self, role: Role) -> "ActorConfig":
        return replace(self, engine=self.pool_engines.get(role, self.engine))

    def ranks_of(self, role: Role) -> int:
        return self.for_pool(role).engine.tensor_parallel

    async def hub_token(self) -> str | None:
        """This process's Hugging Face token, for an actor that is about to download the model.

        It is read each time, because a token from a browser login expires and is renewed.
        """
        if source.is_path(self.model):
            return None
        from huggingface_hub import get_token

        try:
            return await asyncio.to_thread(get_token)
        except Exception as error:  # The model may be public, or in the node's cache.
            _log.warning("Cannot read the Hugging Face token: %s", first_line(error))
            return None
