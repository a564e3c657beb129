"""What every actor starts from."""

from dataclasses import dataclass, field

from phasesplit.engine.settings import EngineSettings
from router.settings import RouterSettings

STARTUP_TIMEOUT_S = 900


@dataclass(frozen=True)
class ActorConfig:
    """It holds secrets, so it travels as an argument. Ray would list a job's environment."""

    model: str
    """As the actors' nodes find it."""
    model_name: str
    engine: EngineSettings
    router: RouterSettings
    startup_timeout_s: float = STARTUP_TIMEOUT_S
    hub_token: str | None = field(default=None, repr=False)
