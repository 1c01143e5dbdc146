"""Memory maps that hold no descriptor, and the arrays in them."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from data_assets.runtime.gathering import Arrays
from data_assets.store import tensors

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def arrays_of(path: str, data: np.ndarray) -> Any:
    """A chunk's tokens, or a latent file's fields."""
    return tensors.tokens(data) if path.endswith(".npy") else Arrays(tensors.arrays(data))


def map_descriptor(descriptor: int, name: str) -> np.ndarray:
    """Before Python 3.13, each `mmap.mmap` holds a descriptor, and a job may have only 1,024."""
    if not (size := os.fstat(descriptor).st_size):
        return np.empty(0, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), name)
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
