"""A loader as a contender: it is timed over an epoch, and may shuffle as it likes."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.speed.stage import Trial, rate

WORKERS = tuple({"num_workers": n} for n in (0, min(8, len(os.sched_getaffinity(0)))))


def epochs(epoch: Callable[[], Iterable[Sequence[Any]]], per_row: float = 1) -> Trial:
    """Each batch of an epoch is a list of its fields, and each row counts `per_row` units."""
    torch.set_num_threads(1)  # As under torchrun.

    def delivered() -> str:
        rows, kinds = [], set()
        for batch in epoch():
            fields = [np.ascontiguousarray(np.asarray(field)) for field in batch]
            kinds.add(str([(field.dtype.name, field.shape[1:]) for field in fields]))
            rows += zip(*(map(zlib.crc32, field) for field in fields), strict=True)
        return f"{len(rows)} rows of {kinds}: {hashlib.sha256(np.array(sorted(rows))).hexdigest()}"

    return Trial(lambda: per_row * rate(lambda: (len(batch[0]) for batch in epoch())), delivered)
