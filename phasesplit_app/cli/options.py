"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from phasesplit.engine import settings
from router.policy import PolicyName

_ENGINE = "Engine"
_ROUTER = "Router"

Model = Annotated[str, Argument(help="A Hugging Face hub name, or a folder.", show_default=False)]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The gRPC port. 0 picks a free one.")]
Address = Annotated[str, Option(metavar="HOST:PORT", help="The server's gRPC address.")]

Device = Annotated[
    str,
    Option(
        help="auto, cpu or cuda. With reference kernels, any torch device.", rich_help_panel=_ENGINE
    ),
]
Dtype = Annotated[
    settings.Dtype,
    Option(help="For weights and KV. auto is 16 bits wide.", rich_help_panel=_ENGINE),
]
Kernels = Annotated[
    settings.KernelChoice,
    Option(help="reference is plain torch, and slower.", rich_help_panel=_ENGINE),
]
LoadFormat = Annotated[
    settings.LoadFormat,
    Option(help="dummy makes random weights, and needs only a config.", rich_help_panel=_ENGINE),
]
MaxModelLen = Annotated[
    int | None,
    Option(
        min=3,
        help="The limit on prompt plus reply, in tokens.",
        show_default="the model's",
        rich_help_panel=_ENGINE,
    ),
]
KvCacheTokens = Annotated[
    int | None,
    Option(
        min=1,
        help="The size of each worker's KV pool.",
        show_default="from free memory",
        rich_help_panel=_ENGINE,
    ),
]
StepTokens = Annotated[
    int | None,
    Option(
        min=1,
        help="The most tokens in one step. Longer prompts go in chunks.",
        show_default="512 on a CPU, 2048 on a GPU",
        rich_help_panel=_ENGINE,
    ),
]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        max=1024,
        help="CPU threads for each worker.",
        show_default="an equal share of the cores",
        rich_help_panel=_ENGINE,
    ),
]

Policy = Annotated[PolicyName, Option(help="How workers are chosen.", rich_help_panel=_ROUTER)]
MaxQueued = Annotated[
    int,
    Option(
        min=1, help="Requests that may wait for room. More are refused.", rich_help_panel=_ROUTER
    ),
]
