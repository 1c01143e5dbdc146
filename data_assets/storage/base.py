"""What a kind of storage must be able to do."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

BLOCK = 1 << 20
"""The most bytes that `Storage.read` gives at a time."""


class Entry(NamedTuple):
    url: str
    size: int
    modified: float
    """When the file last changed or arrived, in seconds since the epoch."""
    version: str
    """Differs whenever the file's bytes may."""


class Storage(Protocol):
    concurrency: int
    """How many small requests are worth having under way at once."""

    def stat(self, url: str) -> Entry | None:
        """The file at `url`, or None if there is no file."""

    def stat_all(self, urls: Iterable[str]) -> Iterator[Entry]:
        """Those of the files that exist, in few requests and in no particular order."""

    def walk(self, folder: str) -> Iterator[Entry]:
        """Every file below `folder`, in no particular order."""

    def glob(self, pattern: str) -> Iterator[Entry]:
        """The files that match a shell pattern, in which `**` crosses folders."""

    def open(self, url: str) -> BinaryIO:
        """A seekable reader. Raises FileNotFoundError if there is no file."""

    def read(self, url: str, start: int, stop: int) -> Iterator[bytes]:
        """A range of a store's file, as far as the file reaches. Nothing more is transferred."""

    def create(self, url: str, source: Path) -> bool:
        """Gives `url` the bytes of a scratch file, whole or not at all, unless it exists.

        Of several writers that race, one wins, and only that one can be told True. It too is told
        False if the answer was lost and a retry found the file.
        """

    def delete(self, url: str) -> None:
        """Removes the file, if there is one."""

    def scratch(self, root: str) -> Path:
        """A local folder for files on their way to `create` below `root`."""
