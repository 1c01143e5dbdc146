"""The one door to a store's data files, and the caches that keep memory bounded behind it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from data_assets.runtime.cache.items import Item
from data_assets.runtime.cache.node import Cache
from data_assets.runtime.maps import arrays_of, map_descriptor
from data_assets.store import Store

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps what was used last, within a count and a size. A pickled copy starts empty."""

    # However large they are, the parts of the open shuffle windows must stay.
    AT_LEAST = 48

    def __init__(self, items: int, size: int) -> None:
        self._bounds = items, size
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, self._bounds

    def get(self, key: K, load: Callable[[K], tuple[V, int]]) -> V:
        """`load` gives a missing value, and its size in bytes."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            pass
        value, size = self._entries[key] = load(key)
        self._size += size
        most, largest = self._bounds
        while len(self._entries) > (most if self._size <= largest else self.AT_LEAST):
            self._size -= self._entries.popitem(last=False)[1][1]
        return value


# One bound for the whole process, however many datasets are open. Mapped bytes cost page tables.
_MAPS: Recent[tuple[str, Any], Any] = Recent(items=1024, size=64 << 30)


class Files:
    """Reads data files by their paths in the store. Arrays are read-only views of a map."""

    def __init__(self, store: Store, cache: Cache | None = None) -> None:
        self._store, self.cache = store, cache

    def table(self, path: str, columns: Sequence[str] | None = None) -> pa.Table:
        if self.cache is None:
            return self._store.read_table(path, columns)
        # No threads: loader workers are forked, and Arrow's pool does not survive that.
        data = pa.BufferReader(self.cache.get(path).tobytes())
        return pq.ParquetFile(data).read(columns, use_threads=False)

    def arrays(self, file: str | Item) -> Any:
        """A chunk's tokens, or a latent file's fields. Only a cache gives less than a file."""
        if self.cache is None:
            return _MAPS.get((self._store.root, file), self._map)
        return self.cache.get(file)

    def _map(self, key: tuple[str, Any]) -> tuple[Any, int]:
        _, path = key
        try:
            with open(url := self._store.url(path), "rb", buffering=0) as file:
                data = map_descriptor(file.fileno(), url)
        except FileNotFoundError:
            raise self._store.damaged(path, "is missing") from None
        try:
            return arrays_of(path, data), len(data)
        except (ValueError, TypeError, KeyError):
            raise self._store.damaged(path, "is cut short or overwritten") from None
