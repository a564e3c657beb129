"""The phasesplit library. The names exported here, the client's, are the public Python API.

Every subpackage is internal. They hold what the services are built from, such as the engine, the
model and the kernels. Importing the client loads none of those three.
"""

from phasesplit.client.async_client import AsyncClient, AsyncStream
from phasesplit.client.replies import (
    Chunk,
    KvLinkStatus,
    PoolStatus,
    Reply,
    Route,
    Status,
    Timing,
    ToolCall,
    Usage,
    WorkerStatus,
)
from phasesplit.client.requests import Options
from phasesplit.client.sync_client import Client, Stream
from phasesplit.core.errors import (
    InvalidRequest,
    Overloaded,
    PhasesplitError,
    Timeout,
    Unauthenticated,
    Unavailable,
)
from phasesplit.core.sampling import TokenLogprob

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "InvalidRequest",
    "KvLinkStatus",
    "Options",
    "Overloaded",
    "PhasesplitError",
    "PoolStatus",
    "Reply",
    "Route",
    "Status",
    "Stream",
    "Timeout",
    "Timing",
    "TokenLogprob",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "WorkerStatus",
]
