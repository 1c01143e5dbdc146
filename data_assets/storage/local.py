"""Storage on a local or mounted file system."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from data_assets.storage.base import BLOCK, Entry


class LocalStorage:
    concurrency = 1

    def stat(self, url: str) -> Entry | None:
        try:
            info = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(info.st_mode):
            return None
        # A copy can keep a file's size and mtime, but no program can keep its ctime.
        version = f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}"
        return Entry(url, info.st_size, info.st_ctime, version)

    def stat_all(self, urls: Iterable[str]) -> Iterator[Entry]:
        return filter(None, map(self.stat, urls))

    def walk(self, folder: str) -> Iterator[Entry]:
        for parent, _, names in os.walk(folder, onerror=_raise_unless_absent, followlinks=True):
            yield from filter(None, (self.stat(os.path.join(parent, name)) for name in names))

    def glob(self, pattern: str) -> Iterator[Entry]:
        return self.stat_all(glob.iglob(pattern, recursive=True))

    def open(self, url: str) -> BinaryIO:
        return open(url, "rb")

    def read(self, url: str, start: int, stop: int) -> Iterator[bytes]:
        with open(url, "rb") as file:
            file.seek(start)
            while block := file.read(min(BLOCK, stop - file.tell())):
                yield block

    def create(self, url: str, source: Path) -> bool:
        if os.path.exists(url):
            return False
        with open(source, "rb") as file:
            os.fsync(file.fileno())
        os.makedirs(os.path.dirname(url), exist_ok=True)
        try:
            os.link(source, url)  # Unlike a rename, a link never replaces what is there.
        except FileExistsError:
            return False
        return True

    def delete(self, url: str) -> None:
        Path(url).unlink(missing_ok=True)

    def scratch(self, root: str) -> Path:
        folder = Path(root, "scratch")  # Links do not cross file systems.
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
