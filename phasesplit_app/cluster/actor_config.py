"""What every actor starts from."""

from dataclasses import dataclass, field

from phasesplit.engine.settings import EngineSettings
from router.settings import RouterSettings


@dataclass(frozen=True)
class ActorConfig:
    """It holds secrets, so it travels as an argument. Ray would list a job's environment."""

    model: str
    """As the actors' nodes find it."""
    model_name: str
    engine: EngineSettings
    router: RouterSettings
    hub_token: str | None = field(default=None, repr=False)
