"""Tar shards in the WebDataset convention: files that share a name up to its first dot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from data_assets.errors import Rejected
from data_assets.shards import json_text
from data_assets.shards.compression import seekable, streamed
from data_assets.shards.limits import Limits
from data_assets.shards.samples import BrokenShard, Member, Reader, Sample, Scan, Shard, Wanted
from data_assets.shards.tar import TarFile, TarWalker

SUFFIXES = (".tar", ".tar.gz", ".tgz")

# What operating systems, Jupyter and WebDataset's own writers leave beside the samples.
# Search a path with a slash before it: a pattern that starts with a literal is much the quicker.
NOT_DATA = re.compile(
    r"/((\.[^/]*|thumbs\.db|desktop\.ini)$|__MACOSX/|\.ipynb_checkpoints/|__[^/]*__($|/))",
    re.IGNORECASE,
)


def scan(shard: Shard, wanted: Wanted) -> Scan:
    samples: dict[str, Sample] = {}
    result, unnamed = Scan(samples.values()), []
    with streamed(shard.file.url, wanted.limits) as stream:
        walker = TarWalker(stream, wanted.limits)
        for file in walker:
            name = file.name.removeprefix("./")
            if NOT_DATA.search("/" + name):
                continue
            key, extension = split_name(name)
            if not extension:
                unnamed.append(name)
                continue
            sample = samples.get(key) or samples.setdefault(key, Sample(key, []))
            try:
                _add(sample, extension, file, wanted.limits)
            except Rejected as reason:
                result.reject(sample, f"its .{extension}", reason)
    result.terminated = walker.terminated
    if unnamed:
        result.warnings.append(
            f"has files with no extension, which are not samples: {len(unnamed):,}, "
            f"such as {unnamed[0]}."
        )
    return result


@contextmanager
def reader(shard: Shard) -> Iterator[Reader]:
    def read(member: Member) -> bytes:
        file.seek(member.offset)
        return file.read(member.size)

    with seekable(shard.file.url) as file:
        yield read


def split_name(name: str) -> tuple[str, str]:
    """A file's key and extension."""
    dot = name.find(".", name.rfind("/") + 1)
    return (name, "") if dot < 0 else (name[:dot], name[dot + 1 :])


def _add(sample: Sample, extension: str, file: TarFile, limits: Limits) -> None:
    if file.link is not None:
        raise Rejected(
            f"is a link to {file.link}, whose bytes the shard does not hold; "
            'pack with "tar --dereference"'
        )
    sample.members.append(Member(extension, file.offset, file.size, file.digest))
    if extension.lower() == "json":
        for member in sample.members[:-1]:
            if member.extension.lower() == "json":
                raise BrokenShard(f"holds {sample.key}.json twice. Give each sample its own key.")
        if isinstance(json_text.parse(data := file.data or b"", file.size, limits), dict):
            sample.meta = data.decode().removeprefix("\N{BYTE ORDER MARK}")
