"""Walks the headers of a ustar, GNU or PAX archive.

`tarfile` is many times slower, and says nothing of an archive that is cut between members.
"""

import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import xxhash

from data_assets.shards.limits import DEFAULT_LIMITS, Limits
from data_assets.shards.samples import COPY_AGAIN, BrokenShard

BLOCK = 512
_ZEROS = bytes(BLOCK)
_MOST_PADDING = 4 << 20  # Downloaders fill a file with zeros ahead of its data.
_MOST_HEADER = 1 << 20
_READ = 1 << 20
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")


class TarFile(NamedTuple):
    name: str
    offset: int
    size: int
    digest: str
    data: bytes | None = None
    """The bytes of a `.json` file that is within the limit for documents."""
    link: str | None = None
    """The target of a link that leads to no bytes in the archive."""


class TarWalker:
    """Iterates over the files of an archive, reading it once, front to back."""

    def __init__(self, stream: BinaryIO, limits: Limits = DEFAULT_LIMITS) -> None:
        self._stream, self._limits = stream, limits
        self._offset = 0
        self.terminated = False
        """Whether end-of-archive blocks followed the last file."""

    def __iter__(self) -> Iterator[TarFile]:
        seen: dict[str, TarFile] = {}
        extended: dict[bytes, bytes] = {}
        while header := self._header():
            kind, size = header[156:157], self._number(header[124:136])
            if kind in b"xXgLK":
                extended |= self._extension(kind, size)
                continue
            name = _text(extended.get(b"path") or _name(header))
            if b"size" in extended:
                size = self._number(extended[b"size"], base=10)
            if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
                raise BrokenShard(f'holds {name} as a sparse file. Pack it without "--sparse".')
            if kind in b"12":
                link = _text(extended.get(b"linkpath") or header[157:257].partition(b"\0")[0])
                target = seen.get(link) if kind == b"1" else None
                yield target._replace(name=name) if target else TarFile(name, 0, 0, "", link=link)
            elif kind not in b"3456":  # Devices, folders and pipes have no bytes.
                file = self._file(name, size)
                if kind in b"0\x007" and not name.endswith("/"):
                    seen[name] = file
                    yield file
            extended = {}
        if extended:
            raise self._cut("a header")

    def _header(self) -> bytes | None:
        """The next header. It may follow zeros, as where two archives were concatenated."""
        start = self._offset
        while (header := self._read(BLOCK)) == _ZEROS:
            if self._offset - start > _MOST_PADDING:
                raise BrokenShard(
                    f"holds only zeros for megabytes from byte {start:,}, as an unfinished "
                    f"download does. {COPY_AGAIN}"
                )
        if len(header) < BLOCK:
            if any(header):
                raise self._cut("a header") if start else self._damaged(0)
            self.terminated = self._offset - start >= BLOCK
            return None
        # The low half of Adler-32 is one plus the sum of the bytes, modulo 65521.
        total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
        if (total - self._number(header[148:156])) % 65521:
            raise self._damaged(self._offset - BLOCK)
        return header

    def _extension(self, kind: bytes, size: int) -> dict[bytes, bytes]:
        start = self._offset - BLOCK
        if size > _MOST_HEADER:
            raise self._damaged(start)
        data = self._exactly(size + -size % BLOCK, "a header")[:size]
        if kind in b"LK":
            return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
        records, at = {}, 0
        while at < len(data) and data[at]:
            match = _PAX_RECORD.match(data, at)
            if not match or not match.end() < at + int(match[1]) <= len(data):
                raise self._damaged(start)
            at += int(match[1])
            records[match[2]] = data[match.end() : at - 1]
        return {} if kind == b"g" else records

    def _file(self, name: str, size: int) -> TarFile:
        limits, offset, hasher = self._limits, self._offset, xxhash.xxh3_128()
        if size > limits.member_bytes:
            raise BrokenShard(f"holds {name} of {size:,} bytes, {limits.past('member_bytes')}.")
        keep = name[-5:].lower() == ".json" and size <= limits.document_bytes
        kept: list[bytes] | None = [] if keep else None
        for start in range(0, size, _READ):
            data = self._exactly(min(_READ, size - start), f"member {name}")
            hasher.update(data)
            if kept is not None:
                kept.append(data)
        self._exactly(-size % BLOCK, f"member {name}")
        return TarFile(
            name, offset, size, hasher.hexdigest(), None if kept is None else b"".join(kept)
        )

    def _number(self, field: bytes, base: int = 8) -> int:
        if field[:1] == b"\x80":  # GNU writes sizes of 8 GiB and more in base 256.
            return int.from_bytes(field[1:], "big")
        try:
            number = int(field.partition(b"\0")[0].strip() or b"0", base)
        except ValueError:
            number = -1
        if number < 0:
            raise self._damaged(self._offset - BLOCK)
        return number

    def _read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._offset += len(data)
        return data

    def _exactly(self, size: int, what: str) -> bytes:
        data = self._read(size)
        if len(data) < size:
            raise self._cut(what)
        return data

    def _cut(self, what: str) -> BrokenShard:
        return BrokenShard(f"ends inside {what} (at byte {self._offset:,}). {COPY_AGAIN}")

    def _damaged(self, offset: int) -> BrokenShard:
        problem = f"has a damaged header at byte {offset:,}" if offset else "is not a tar archive"
        return BrokenShard(f"{problem}. {COPY_AGAIN}")


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    # GNU archives keep times where ustar has the prefix.
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _text(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")
