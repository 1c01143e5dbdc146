"""Which share of each global batch is this process's, and how large that batch is."""

import os
from dataclasses import dataclass

import torch.distributed as dist

from data_assets.errors import DataAssetsError
from data_assets.runtime.arguments import whole


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    inferred: bool

    def confirm(self) -> None:
        """Refuses to give every rank the same batches because a loader was made too early."""
        if self.inferred and (now := find_ranks(None, None, None)) != self:
            raise DataAssetsError(
                f"This loader was made as rank {self.rank} of {self.world_size}, but the process "
                f"is now rank {now.rank} of {now.world_size}. Make loaders after torch.distributed "
                "starts (in Lightning: in train_dataloader(), or with our DataModule), or pass "
                "rank= and world_size=."
            )


def find_ranks(
    rank: int | None, world_size: int | None, group: "dist.ProcessGroup | None"
) -> Ranks:
    inferred = rank is None and world_size is None and group is None
    if (rank is None) != (world_size is None):
        raise DataAssetsError("Give both rank= and world_size=, or neither.")
    if rank is None:
        if group is not None or (dist.is_available() and dist.is_initialized()):
            rank, world_size = dist.get_rank(group), dist.get_world_size(group)
            if rank < 0:
                raise DataAssetsError(
                    "This process is not in group=. Pass its data-parallel group."
                )
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            rank, world_size = 0, 1
    ranks = Ranks(whole("rank", rank, 0), whole("world_size", world_size), inferred)
    if ranks.rank >= ranks.world_size:
        raise DataAssetsError(f"rank is {rank}. With {world_size} ranks, count them from 0.")
    return ranks


@dataclass(frozen=True)
class Sizes:
    ranks: Ranks
    accumulate: int
    rows: int | None
    """In one rank's micro-batch. None where a budget of views decides."""
    view_budget: int | None

    def global_batch(self, views: int) -> int:
        rows = self.rows or max(1, (self.view_budget or 0) // views)
        return rows * self.ranks.world_size * self.accumulate

    def share(self, global_batch: int) -> slice:
        rows = global_batch // self.ranks.world_size
        return slice(self.ranks.rank * rows, (self.ranks.rank + 1) * rows)


def find_sizes(
    ranks: Ranks,
    accumulate: int,
    batch_size: int | None,
    global_batch_size: int | None,
    view_budget: int | None,
) -> Sizes:
    accumulate = whole("accumulate", accumulate)
    if sum(size is not None for size in (batch_size, global_batch_size, view_budget)) != 1:
        raise DataAssetsError(
            "Give exactly one of batch_size= (for each rank), global_batch_size= (for all ranks "
            "together) and, with views=, view_budget=."
        )
    if view_budget is not None:
        return Sizes(ranks, accumulate, None, whole("view_budget", view_budget))
    if batch_size is not None:
        return Sizes(ranks, accumulate, whole("batch_size", batch_size), None)
    pieces = ranks.world_size * accumulate
    rows, left = divmod(whole("global_batch_size", global_batch_size), pieces)
    if left:
        micro = f" with {accumulate} micro-batches each" if accumulate > 1 else ""
        near = " or ".join(str(n * pieces) for n in (rows, rows + 1) if n)
        raise DataAssetsError(
            f"global_batch_size={global_batch_size} does not divide among {ranks.world_size} "
            f"ranks{micro}. Use a multiple of {pieces}, such as {near}."
        )
    return Sizes(ranks, accumulate, rows, None)
