"""The settings that every actor is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from phasesplit.engine.settings import EngineSettings
from router.scheduling.cluster_state import Role
from router.settings import RouterSettings

STARTUP_TIMEOUT_S = 900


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
    hub_token: str | None = field(default=None, repr=False)
    pool_engines: Mapping[Role, EngineSettings] = field(default_factory=dict)
    """These replace `engine` for the workers that start in a role."""

    def for_pool(self, role: Role) -> "ActorConfig":
        return replace(self, engine=self.pool_engines.get(role, self.engine))
