"""Which KV blocks are free."""


class BlockPool:
    def __init__(self, total_blocks: int) -> None:
        self.total_blocks = total_blocks
        # A stack, so that a pool which is never full never touches most of its memory.
        self._free = list(reversed(range(total_blocks)))

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - len(self._free)

    def take(self, count: int) -> list[int]:
        assert count <= len(self._free)
        return [self._free.pop() for _ in range(count)]

    def release(self, block_ids: list[int]) -> None:
        self._free.extend(reversed(block_ids))
