"""What remote storages share: each request is slow, so names are matched against listings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from data_assets.storage.base import Entry


class RemoteStorage(ABC):
    concurrency: int

    @abstractmethod
    def _list(self, folder: str, prefix: str, recursive: bool) -> Iterable[Entry]:
        """The files in `folder`. Those whose names do not start with `prefix` may be left out."""

    @abstractmethod
    def _find(self, folder: str, names: list[str]) -> Iterable[Entry]:
        """The files in `folder` that have these sorted names, and perhaps others."""

    def _split(self, url: str) -> tuple[str, str]:
        """A folder, to which a name can be appended as it is, and a name."""
        cut = url.rfind("/") + 1
        return url[:cut], url[cut:]

    def stat_all(self, urls: Iterable[str]) -> Iterator[Entry]:
        wanted = set(urls)
        folders: dict[str, list[str]] = {}
        for folder, name in map(self._split, sorted(wanted)):
            if name and not folder.endswith("://"):
                folders.setdefault(folder, []).append(name)

        def find(folder: str) -> list[Entry]:
            return [entry for entry in self._find(folder, folders[folder]) if entry.url in wanted]

        with ThreadPoolExecutor(self.concurrency) as pool:
            for entries in pool.map(find, folders):
                yield from entries

    def walk(self, folder: str) -> Iterator[Entry]:
        return iter(self._list(folder + "/" if self._split(folder)[1] else folder, "", True))

    def glob(self, pattern: str) -> Iterator[Entry]:
        folder, prefix = self._split(re.split(r"[*?[]", pattern)[0])
        steps = pattern[len(folder) :].split("/")
        for entry in self._list(folder, prefix, len(steps) > 1 or steps == ["**"]):
            if _matches(entry.url[len(folder) :].split("/"), steps):
                yield entry


def _matches(names: Sequence[str], steps: Sequence[str]) -> bool:
    """As Python's glob has it: no wildcard matches a leading dot."""
    if not names or not steps:
        return not names and not steps
    hidden = names[0].startswith(".") and not steps[0].startswith(".")
    if steps[0] == "**":
        deeper = not hidden and (_matches(names[1:], steps) or len(names) == len(steps) == 1)
        return deeper or _matches(names, steps[1:])
    return not hidden and fnmatchcase(names[0], steps[0]) and _matches(names[1:], steps[1:])
