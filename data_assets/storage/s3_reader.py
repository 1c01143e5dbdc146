"""Reads one version of an S3 object, by ranges, and resumes where a connection was cut."""

import io
import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import urllib3
from botocore import exceptions

from data_assets.storage.base import BLOCK
from data_assets.storage.s3_client import attempts, client, translated

_CUT = exceptions.IncompleteReadError, exceptions.HTTPClientError, urllib3.exceptions.HTTPError
_LEAST_RANGE = 256 << 10


class S3Object:
    """The first answer fixes the ETag. If the object is replaced, later requests fail."""

    def __init__(self, url: str, where: dict[str, str]) -> None:
        self._url, self._where = url, where
        self.size = 0

    def blocks(self, start: int, stop: int | None) -> Generator[bytes, None, None]:
        """The first block is empty, and comes once the server has answered."""
        cuts = 0
        while True:
            with translated(self._url), closing(self._request(start, stop)) as body:
                stop = self.size if stop is None else min(stop, self.size)
                yield b""
                with suppress(*_CUT):
                    while block := body.read(BLOCK):
                        start, cuts = start + len(block), 0
                        yield block
            if start >= stop:
                return
            if (cuts := cuts + 1) >= attempts():
                raise ConnectionError(
                    f"{self._url}: the connection was cut {cuts} times at byte {start:,}. "
                    "Check the network, and try again."
                )
            time.sleep(min(0.1 * (2 ** (cuts - 1) - 1), 10))

    def _request(self, start: int, stop: int | None) -> Any:
        # An empty object has no range, not even "0-".
        ranged = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        answer = client().get_object(**self._where, **ranged)
        self._where = self._where | {"IfMatch": answer["ETag"]}
        self.size = int(answer["ContentRange"].split("/")[1]) if ranged else answer["ContentLength"]
        return answer["Body"]


class S3Reader(io.RawIOBase):
    """Front to back it is one request. After a jump it asks for little, then for ever more."""

    def __init__(self, source: S3Object) -> None:
        self._source, self._blocks = source, source.blocks(0, None)
        self._block = memoryview(next(self._blocks))
        self._position = self._jumped_to = 0
        self._block_start, self._stop = 0, source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self._source.size:
            return 0
        reached = self._block_start + len(self._block)
        if not self._block_start <= position <= reached + BLOCK:
            self._jumped_to, self._stop = position, 0
        if position >= self._stop:
            length = max(len(buffer), _LEAST_RANGE, 4 * (position - self._jumped_to))
            self._blocks.close()
            self._stop, self._block_start, self._block = (
                position + length,
                position,
                memoryview(b""),
            )
            self._blocks = self._source.blocks(position, self._stop)
        while position >= (reached := self._block_start + len(self._block)):
            try:
                self._block_start, self._block = reached, memoryview(next(self._blocks))
            except BaseException:
                self._stop = 0  # A caller that reads on must not meet a spent generator.
                raise
        data = self._block[position - self._block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = bytearray(max(0, self._source.size - self._position))
        rest = memoryview(data)
        while rest:
            rest = rest[self.readinto(rest) :]
        return bytes(data)

    def close(self) -> None:
        self._blocks.close()
        super().close()
