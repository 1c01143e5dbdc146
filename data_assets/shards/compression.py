"""Opens a shard's file, unpacking gzip and Zstandard on the way."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from data_assets.shards.limits import Limits
from data_assets.shards.samples import COPY_AGAIN, BrokenShard
from data_assets.storage import storage_for

_ANY_RATIO_BYTES = 64 << 20  # A small file of padding is no bomb, however well it packs.
_BUFFER = 1 << 18


@contextmanager
def streamed(url: str, limits: Limits | None) -> Iterator[BinaryIO]:
    """The unpacked bytes, to be read front to back."""
    with storage_for(url).open(url) as file:
        raw: Any = _Unpacking(file, codec, limits) if (codec := _codec(url)) else file
        with io.BufferedReader(raw, _BUFFER) as stream:
            yield stream


@contextmanager
def seekable(url: str) -> Iterator[BinaryIO]:
    """The unpacked bytes of a shard that has been indexed, and so is within its limits."""
    if not _codec(url):
        with storage_for(url).open(url) as file:
            yield file
        return
    # Members are read in any order, and a compressed stream seeks back by starting over.
    with streamed(url, None) as stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


def require_ratio(unpacked: int, packed: int, limits: Limits) -> None:
    if unpacked > _ANY_RATIO_BYTES + packed * limits.compression_ratio:
        raise BrokenShard(
            f"unpacks to {unpacked // packed:,} times its size, {limits.past('compression_ratio')}."
        )


def _codec(url: str) -> str | None:
    name = url.lower()
    return "gzip" if name.endswith((".gz", ".tgz")) else "zstd" if name.endswith(".zst") else None


class _Unpacking(io.RawIOBase):
    def __init__(self, file: BinaryIO, codec: str, limits: Limits | None) -> None:
        self._file, self._codec, self._limits = file, codec, limits
        self._unpacked = 0
        self._stream = (
            gzip.GzipFile(fileobj=file) if codec == "gzip" else pa.input_stream(file, codec)
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (EOFError, zlib.error, OSError) as error:
            if not is_format_error(error):
                raise
            raise BrokenShard(
                f"is not a whole {self._codec} file ({error}). {COPY_AGAIN}"
            ) from None
        self._unpacked += count
        if self._limits:
            require_ratio(self._unpacked, self._file.tell(), self._limits)
        return count


def is_format_error(error: Exception) -> bool:
    """Arrow and gzip say "bad data" with an OSError. The machine's have a number or a subclass."""
    if isinstance(error, OSError):
        return type(error) in (OSError, gzip.BadGzipFile) and error.errno is None
    return not isinstance(error, MemoryError)
