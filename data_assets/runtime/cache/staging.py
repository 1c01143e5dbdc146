"""Downloads what a loop's batches will read, ahead of them and in their order."""

import atexit
import heapq
import itertools
import logging
import math
import os
import queue
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from data_assets.runtime.cache.download import Stopped
from data_assets.runtime.cache.items import Item
from data_assets.runtime.cache.node import Cache, report, show_size
from data_assets.runtime.mixes import Mix
from data_assets.runtime.schedule import Plan, TrainSchedule

_THREADS = 16
_POLL = 0.05
_REPORT_EVERY = 60

Key = tuple[str, Item]
"""A cache's folder, and an item there."""


def caches(mix: Mix) -> dict[int, Cache]:
    """By source, for those that have one."""
    found = (dataset._split.files.cache for dataset in mix._datasets)
    return {source: cache for source, cache in enumerate(found) if cache}


def shuffle_windows(schedule: TrainSchedule) -> Counter[str]:
    """The bytes that this node reads from at a time, by folder. Warns of a cache too small."""
    lanes, world = schedule.lanes, schedule.sizes.ranks.world_size
    share = math.ceil(lanes * _ranks_here(world) / world) / lanes
    windows, totals, limits = Counter[str](), Counter[str](), {}
    for source, cache in caches(schedule.mix).items():
        # These draws meet both parts of each lane's first window, and seldom a third.
        ids = [
            stream.ids(np.arange(lanes * min(64, stream.size // len(stream.bucket.counts))))
            for stream in schedule.streams[source]
        ]
        uses = schedule.mix._datasets[source]._uses(cache, np.concatenate(ids))
        items = {use.item for use in uses}
        windows[cache.folder.path] += int(share * sum(item.size for item in items))
        totals[cache.folder.path] += cache.total
        limits[cache.folder.path] = cache.limit
    for folder, limit in limits.items():
        # The next windows must arrive while these are read.
        if limit < (needed := min(2 * windows[folder], totals[folder])):
            warnings.warn(
                f"The cache in {folder} holds {show_size(limit)}, and this node's shuffle windows "
                f'need cache_limit="{show_size(needed)}". With less, parts may be downloaded many '
                "times over. Raise it, or start the run with fewer lanes=.",
                stacklevel=4,
            )
    return windows


class _Wanted(NamedTuple):
    first: int
    last: int
    cache: Cache
    item: Item


class Stager:
    """Readers depend on none of this: they fetch what is not there, and raise if they cannot."""

    def __init__(
        self, mix: Mix, plans: Iterator[Plan], world: int, windows: Counter[str], ahead: float
    ) -> None:
        """Looks at most `ahead` steps beyond the batch that the loop waits for."""
        self._mix, self._caches, self._ahead = mix, caches(mix), ahead
        self._folders = {cache.folder.path: cache.folder for cache in self._caches.values()}
        self._budgets = {path: self._budget(path, world, windows[path]) for path in self._folders}
        self._before = {path: folder.counts() for path, folder in self._folders.items()}
        self._began = self._reported = time.monotonic()
        self._step, self._started, self._process = 0, False, os.getpid()
        self._last_use: dict[Key, int] = {}
        self._expiries: list[tuple[int, int, Key]] = []
        self._staged, self._order = Counter[str](), itertools.count()
        self._failed: set[Key] = set()
        self._queue: queue.SimpleQueue[tuple[Cache, Item] | None] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._plan, args=(plans,), daemon=True)]
        self._threads += [
            threading.Thread(target=self._fetch, daemon=True) for _ in range(_THREADS)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def delivered(self, plan: Plan) -> None:
        self._step = plan.step + bool(plan.completes or plan.valid is not None)
        if not self._started:
            self._report("first_batch")
            self._started = True
        elif time.monotonic() > self._reported + _REPORT_EVERY:
            self._report("progress")

    def close(self) -> None:
        if self._process != os.getpid() or self._stop.is_set():
            return
        atexit.unregister(self.close)
        self._stop.set()
        for _ in range(_THREADS):
            self._queue.put(None)
        deadline = time.monotonic() + 5  # A request that hangs must not hold up the training.
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))
        self._report("done")

    def _budget(self, folder: str, world: int, windows: int) -> float:
        """The bytes that this rank may have staged and not yet finished with.

        The node's ranks look ahead by half of what the windows leave, so that the least recently
        used file is always one that they have finished with.
        """
        sharing = [cache for cache in self._caches.values() if cache.folder.path == folder]
        limit = min(cache.limit for cache in sharing)
        if sum(cache.total for cache in sharing) <= limit:
            return math.inf
        return (limit + min(windows, limit)) / 2 / _ranks_here(world)

    def _plan(self, plans: Iterator[Plan]) -> None:
        size = 1
        while not self._stop.is_set():
            began = time.thread_time()
            if not (block := list(itertools.islice(plans, size))):
                return
            if size == 1:
                self._step = max(self._step, block[0].step)
            uses = sorted(self._uses(block), key=lambda use: use.first)
            if block[0].step > self._step + 256:  # With time in hand, leave the GIL to the loop.
                self._stop.wait(10 * (time.thread_time() - began))
            size = min(4 * size, 256)
            for use in uses:
                self._admit(use)

    def _uses(self, block: list[Plan]) -> Iterator[_Wanted]:
        steps = np.repeat([plan.step for plan in block], [len(plan.ids) for plan in block])
        sources = np.concatenate([plan.sources for plan in block])
        ids = np.concatenate([plan.ids for plan in block])
        for source, cache in self._caches.items():
            own = steps[rows := sources == source].tolist()
            uses = self._mix._datasets[source]._uses(cache, ids[rows])
            yield from (_Wanted(own[first], own[last], cache, item) for first, last, item in uses)

    def _admit(self, use: _Wanted) -> None:
        key = folder, item = use.cache.folder.path, use.item
        while not self._has_turn(use):
            if self._stop.wait(_POLL):
                return
        new = key not in self._last_use
        self._last_use[key] = max(use.last, self._last_use.get(key, 0))
        heapq.heappush(self._expiries, (use.last, next(self._order), key))
        if new:
            self._staged[folder] += item.size
        if new or key in self._failed:
            self._failed.discard(key)
            self._queue.put((use.cache, item))

    def _has_turn(self, use: _Wanted) -> bool:
        while self._expiries and self._expiries[0][0] < self._step:
            last, _, key = heapq.heappop(self._expiries)
            if self._last_use.get(key) == last:
                del self._last_use[key]
                self._staged[key[0]] -= key[1].size
        if use.first <= self._step:
            return True
        # Until the first batch is out, nothing else may take from its bandwidth.
        if not self._started or use.first > self._step + self._ahead:
            return False
        folder = use.cache.folder.path
        fits = self._staged[folder] + use.item.size <= self._budgets[folder]
        return fits or (folder, use.item) in self._last_use

    def _fetch(self) -> None:
        while task := self._queue.get():
            cache, item = task
            key, began = (cache.folder.path, item), time.monotonic()
            try:
                while self._last_use.get(key, -1) >= self._step and not self._stop.is_set():
                    if cache.stage(item, self._stop.is_set):
                        break
                    self._stop.wait(_POLL)
            except Stopped:
                return
            except (OSError, ValueError) as error:
                report(logging.WARNING, "failed", began, path=item.path, error=str(error))
                self._failed.add(key)

    def _report(self, event: str) -> None:
        """The counts are the whole node's, since the loop began."""
        self._reported = time.monotonic()
        for path, folder in self._folders.items():
            before, now = vars(self._before[path]), vars(folder.counts())
            facts = {name: now[name] - before[name] for name in ("files", "bytes", "evicted")}
            report(logging.INFO, event, self._began, cache=path, held=now["held"], **facts)


def _ranks_here(world: int) -> int:
    return min(world, int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or 1))
