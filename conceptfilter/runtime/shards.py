"""One process's part of a job that several processes run together."""

from collections.abc import Callable
from typing import Any


class Shard:
    """A single process. `DistributedShard` is the subclass for torch.distributed.

    All processes must call the collective methods in the same order.
    """

    rank, world_size = 0, 1

    @property
    def strided_slice(self) -> slice:
        """This process's items of a list under round-robin assignment, which balances a sorted list."""
        return slice(self.rank, None, self.world_size)

    def get_contiguous_slice(self, row_count: int) -> slice:
        """Return this process's rows of a matrix that is split into consecutive parts."""
        return slice(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def all_reduce_sum(self, array: Any) -> Any:
        """Sum the arrays of all processes. `array` may be overwritten."""
        return array

    def all_gather[Item](self, item: Item) -> list[Item]:
        """List the items of all processes by rank."""
        return [item]

    def broadcast_from_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 only, and return its result on every rank."""
        return function()


SINGLE_PROCESS = Shard()
