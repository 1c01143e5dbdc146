"""What every dataset offers to users, and the little that loaders need of one."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict

from data_assets.errors import DataAssetsError
from data_assets.runtime.arguments import whole
from data_assets.runtime.batches import Columns, Key, Layout, to_sample
from data_assets.runtime.cache.items import Use
from data_assets.runtime.cache.node import Cache
from data_assets.runtime.split import Split
from data_assets.store import digest


class Bucket(NamedTuple):
    """Samples that can share a batch, as runs of ids. The samples of a run share their files."""

    layout: Layout
    starts: np.ndarray
    counts: np.ndarray
    shards: np.ndarray | None = None
    """The shard of each run, if the dataset has other buckets, which share its files."""

    @property
    def size(self) -> int:
        return int(self.counts.sum())


Picks = Mapping[Key, np.ndarray]
"""For some fields, the entries of their first axis to read: a row of indices for each sample."""


class Dataset(torch.utils.data.Dataset, ABC):
    """Names with an underscore are for the rest of the runtime, not for users."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._selection = ""

    @property
    def snapshot(self) -> str:
        return self._split.snapshot

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> TensorDict:
        ids = np.array([checked_index(index, len(self))])
        return to_sample({**self._read(ids, {}), ("id",): torch.from_numpy(ids)}, 0)

    def __repr__(self) -> str:
        name = self._split.manifest["dataset"]
        return f"<{name} ({self._identity()}): {len(self):,} of snapshot {self.snapshot}>"

    def select(self, keys: Iterable[str]) -> Self:
        """Just the samples with these keys, in this order."""
        wanted = [] if isinstance(keys, str) else list(keys)
        if isinstance(keys, str) or not all(isinstance(key, str) for key in wanted):
            raise DataAssetsError('select takes a list of strings, such as ["000412", "000007"].')
        narrowed = self._narrowed(wanted)
        narrowed._keep_keys(wanted)
        return narrowed

    def take(self, count: int) -> Self:
        """The first `count` samples, or all if there are fewer."""
        if (count := whole("The count to take", count, 0)) > len(self):
            return self  # With the tail that evaluation adds to tokens.
        narrowed = self._narrowed(count)
        narrowed._keep_first(count)
        return narrowed

    def _narrowed(self, by: object) -> Self:
        narrowed = copy.copy(self)
        narrowed._selection = digest(self._selection, by)[:12]
        return narrowed

    @abstractmethod
    def _keep_keys(self, keys: list[str]) -> None: ...

    @abstractmethod
    def _keep_first(self, count: int) -> None: ...

    def _identity(self) -> str:
        """All that, with the snapshot, decides which sample an id stands for."""
        return self._split.name + (f", selection={self._selection}" if self._selection else "")

    @abstractmethod
    def _buckets(self, evaluation: bool = False) -> list[Bucket]:
        """Those that have samples."""

    @abstractmethod
    def _read(self, ids: np.ndarray, picks: Picks) -> Columns:
        """Samples of one bucket, or of buckets that differ only in the axes that are picked."""

    def _uses(self, cache: Cache, ids: np.ndarray) -> Iterable[Use]:
        """What `_read` will ask of the cache. It runs in another thread, and reads no file."""
        return ()

    def _view_assets(self) -> list[str]:
        """The assets whose first axis counts a scene's views."""
        return []

    def _mask(self, columns: Columns, padding: np.ndarray) -> None:
        """Keeps the padding rows of an evaluation batch out of a loss, where a field can."""


def checked_index(index: int, length: int) -> int:
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"There is no sample {index:,} among {length:,}.")
    return index % length
