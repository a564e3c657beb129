"""The blocking and asyncio clients."""
