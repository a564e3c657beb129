"""The event loop of the router's processes."""

import asyncio


def use_uvloop() -> None:
    """Have later event loops be uvloop's, as Ray's actors have. Call it before `asyncio.run`."""
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
