"""The kinds of file that can be a shard, by suffix."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO, Protocol

from data_assets.errors import DataAssetsError
from data_assets.shards import tar_shards
from data_assets.shards.samples import BrokenShard, Member, Scan, Shard
from data_assets.store import checksum


class Format(Protocol):
    def scan(self, shard: Shard) -> Scan: ...

    def unpacked(self, shard: Shard) -> AbstractContextManager[BinaryIO]: ...


FORMATS: dict[str, Format] = dict.fromkeys(tar_shards.SUFFIXES, tar_shards)


def suffix_of(url: str) -> str | None:
    """The suffix that makes this file a shard, if it has one."""
    return next((suffix for suffix in FORMATS if url.lower().endswith(suffix)), None)


def format_of(shard: Shard) -> Format:
    return FORMATS[suffix_of(shard.file.url) or ".tar"]


@contextmanager
def member_reader(shard: Shard) -> Iterator[Callable[[Member], bytes]]:
    """Reads members, and makes sure that they are still the ones that were indexed."""
    changed = DataAssetsError(
        f"{shard.name} changed after it was indexed. Materialize again once it is in place."
    )

    def read(member: Member) -> bytes:
        file.seek(member.offset)
        data = file.read(member.size)
        if checksum(data) != member.digest:
            raise changed
        return data

    try:
        with format_of(shard).unpacked(shard) as file:
            yield read
    except BrokenShard:
        raise changed from None
