"""Copies an item out of a store: in ranges side by side, and checked where it has a checksum."""

import os
import threading
from collections.abc import Callable, Iterator

import xxhash

from data_assets.runtime.cache.items import Item, Whole
from data_assets.storage.base import BLOCK
from data_assets.store import Store

_RANGE = 32 << 20
_THREADS = 4


class Stopped(Exception):
    """The item is no longer wanted."""


def download(store: Store, item: Item, stopped: Callable[[], bool], file: int) -> None:
    def copy(offset: int, start: int, stop: int) -> None:
        for block in store.storage.read(store.url(item.path), start, stop):
            if stopped():
                raise Stopped
            start, rest = start + len(block), memoryview(block)
            while rest:
                written = os.pwrite(file, rest, offset)
                offset, rest = offset + written, rest[written:]
        if start < stop:
            raise store.damaged(item.path, "is cut short")

    for _ in range(2):  # Once may be the network's doing.
        try:
            _side_by_side(copy, list(_requests(item.ranges(store))))
        except FileNotFoundError:
            raise store.damaged(item.path, "is missing") from None
        if not isinstance(item, Whole) or _checksum(file, item.size) == item.checksum:
            return
    raise store.damaged(item.path, "does not match its checksum")


def _requests(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """An offset in the copy and a range to put there. Joins short ranges and cuts long ones."""
    joined: list[tuple[int, int]] = []
    for start, stop in ranges:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    offset = 0
    for start, stop in joined:
        for first in range(start, stop, _RANGE):
            yield offset + first - start, first, min(first + _RANGE, stop)
        offset += stop - start


def _side_by_side(copy: Callable[..., None], requests: list[tuple[int, int, int]]) -> None:
    """Not by a ThreadPoolExecutor, whose threads would hold up the end of the process."""
    pending = iter(requests)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors and (request := next(pending, None)):
                copy(*request)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work, daemon=True) for _ in requests[1:_THREADS]]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _checksum(file: int, size: int) -> str:
    hasher = xxhash.xxh3_128()
    for offset in range(0, size, BLOCK):
        hasher.update(os.pread(file, BLOCK, offset))
    return hasher.hexdigest()
