"""The one door to a store's data files, and the caches that keep memory bounded behind it."""

import ctypes
import io
import mmap
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from data_assets.store import Store, tensors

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
_MAPS: Recent[tuple[str, str], Any] = Recent(items=1024, size=64 << 30)


class Files:
    """Reads data files by their paths in the store. Arrays are read-only views of a map."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def table(self, path: str, columns: Sequence[str] | None = None) -> pa.Table:
        return self._store.read_table(path, columns)

    def latents(self, path: str) -> dict[str, np.ndarray]:
        return _MAPS.get((self._store.root, path), self._map)

    def chunk(self, path: str) -> np.ndarray:
        return _MAPS.get((self._store.root, path), self._map)

    def _map(self, key: tuple[str, str]) -> tuple[Any, int]:
        _, path = key
        try:
            data = _map_file(self._store.url(path))
        except FileNotFoundError:
            raise self._store.damaged(path, "is missing") from None
        try:
            return (_npy(data) if path.endswith(".npy") else tensors.arrays(data)), len(data)
        except (ValueError, TypeError, KeyError):
            raise self._store.damaged(path, "is cut short or overwritten") from None


def _npy(data: np.ndarray) -> np.ndarray:
    head = io.BytesIO(data[:4096].tobytes())
    np.lib.format.read_magic(head)
    shape, _, dtype = np.lib.format.read_array_header_1_0(head)
    return np.frombuffer(data, dtype, shape[0], head.tell())


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _map_file(file: str) -> np.ndarray:
    """Before Python 3.13, each `mmap.mmap` holds a descriptor, and a job may have only 1,024."""
    with open(file, "rb", buffering=0) as opened:
        size = os.fstat(opened.fileno()).st_size
        if not size:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), file)
    return np.asarray(_Map(address, size))


class _Map:
    """The base of every array that views a map, so the map ends with the last of them."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
