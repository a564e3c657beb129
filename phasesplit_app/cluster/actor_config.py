"""The settings that every actor is started with."""

from dataclasses import dataclass, field

from phasesplit.engine.settings import EngineSettings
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
