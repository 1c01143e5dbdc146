"""A snapshot's view of the node cache: from an item to its arrays, downloading it if need be."""

import errno
import json
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from data_assets.errors import DataAssetsError
from data_assets.runtime.cache.download import download
from data_assets.runtime.cache.folder import Folder
from data_assets.runtime.cache.items import Item, Whole
from data_assets.runtime.maps import map_descriptor
from data_assets.storage import is_remote
from data_assets.store import Store

log = logging.getLogger("data_assets.cache")

_LEASE = 0.5
"""The seconds for which a map is kept. It keeps its file from eviction, in an idle worker too."""
_UNITS = {"": 1} | {
    f"{letter}{binary}": (1024 if binary else 1000) ** power
    for power, letter in enumerate("KMGT", 1)
    for binary in ("", "I")
}


class Cache:
    def __init__(
        self, store: Store, files: str, place: str | os.PathLike[str], limit: int | str | None
    ) -> None:
        """`files` is the snapshot's table of them."""
        self._store, self.folder = store, Folder(_locate(place))
        held = self.folder.counts().held
        room = held + shutil.disk_usage(self.folder.path).free
        self.limit = room // 2 if limit is None else _parse_size(limit)
        table = store.read_table(files).sort_by("path")
        self._paths = np.array(table["path"].to_numpy(), "S")
        self._sizes = np.array(table["size"], np.int64)
        self.total = int(self._sizes.sum())
        self._crowded_until = 0.0

    def whole(self, path: str) -> Whole:
        row = int(self._paths.searchsorted(name := path.encode()))
        if row == len(self._paths) or self._paths[row] != name:
            raise self._store.damaged(path, "is not among its snapshot's files")
        return Whole(path, int(self._sizes[row]))

    def get(self, item: Item | str) -> Any:
        """Waits for the item, or downloads it. A path stands for its whole file."""
        if (view := _leases.views.get(key := (self.folder.path, item))) is None:
            item = self.whole(item) if isinstance(item, str) else item
            _leases.add(key, view := item.view(self._bytes(item)))
        return view

    def stage(self, item: Item, stopped: Callable[[], bool]) -> bool:
        """Downloads the item, unless someone has or does. False if that would crowd out readers."""
        return self._add(item, stopped, spare=2 * _LEASE)

    def _bytes(self, item: Item) -> np.ndarray:
        began = time.monotonic()
        while (data := self.folder.map(item.name)) is None:
            if self.stage(item, _never) or self._squeeze_in(item):
                self.folder.wait(item.name)
            elif (now := time.monotonic()) < self._crowded_until or now > began + 3 * _LEASE:
                # Readers that each hold some of a batch's files must not wait for one another.
                self._crowded_until = now + 60
                with tempfile.TemporaryFile() as file:
                    self._download(item, _never, file.fileno())
                    return map_descriptor(file.fileno(), item.name)
            else:
                time.sleep(_LEASE / 10)
        return data

    def _squeeze_in(self, item: Item) -> bool:
        _leases.views.clear()
        return self._add(item, _never, spare=0)

    def _add(self, item: Item, stopped: Callable[[], bool], spare: float) -> bool:
        if item.size > self.limit:
            raise DataAssetsError(
                f"cache_limit is {show_size(self.limit)}, and {self._store.url(item.path)} alone "
                f"takes {show_size(item.size)}. Raise cache_limit, or choose a larger cache=."
            )
        write = partial(self._download, item, stopped)
        try:
            return self.folder.add(item.name, item.size, self.limit, write, spare)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise DataAssetsError(
                f"The disk of {self.folder.path} is full, before the cache_limit of "
                f"{show_size(self.limit)}. Lower cache_limit, or choose another cache=."
            ) from None

    def _download(self, item: Item, stopped: Callable[[], bool], file: int) -> None:
        began = time.monotonic()
        download(self._store, item, stopped, file)
        report(logging.DEBUG, "downloaded", began, path=item.path, files=1, bytes=item.size)


def _never() -> bool:
    return False


def report(level: int, event: str, began: float, **facts: object) -> None:
    if log.isEnabledFor(level):
        facts = {"event": event, **facts, "seconds": round(time.monotonic() - began, 3)}
        log.log(level, json.dumps(facts), extra={"staging": facts})


def show_size(size: int) -> str:
    """Rounded up, in the form that cache_limit takes."""
    unit = next((unit for unit in "TGMK" if size >= 10 * _UNITS[unit]), "")
    return f"{-(-size // _UNITS[unit])}{unit}B"


def _parse_size(limit: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]I?|)B?", str(limit).upper())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise DataAssetsError(f'cache_limit is {limit!r}. Give bytes, or a size such as "200GB".')
    return size


def _locate(place: str | os.PathLike[str]) -> str:
    """A folder of our own, so that eviction can touch nothing else."""
    if not isinstance(place, str | os.PathLike) or not place or is_remote(str(place)):
        raise DataAssetsError(f'cache is {place!r}. Give a local folder, "memory" or "scratch".')
    if place == "memory":
        place = "/dev/shm"
    elif place == "scratch":
        place = os.environ.get("SLURM_SCRATCH") or tempfile.gettempdir()
    return os.path.join(
        os.path.abspath(os.path.expanduser(place)), f"data-assets-cache-{os.getuid()}"
    )


class _Leases:
    """This process's maps of cached files."""

    def __init__(self) -> None:
        self.views: dict[tuple[str, Item | str], Any] = {}
        self._timed = False

    def add(self, key: tuple[str, Item | str], view: Any) -> None:
        self.views[key] = view
        if not self._timed:
            self._timed, timer = True, threading.Timer(_LEASE, self.end)
            timer.daemon = True
            timer.start()

    def end(self) -> None:
        self._timed = False
        self.views.clear()


_leases = _Leases()
os.register_at_fork(after_in_child=_leases.end)
