"""Tar shards in the WebDataset convention: files that share a name up to its first dot."""

import gzip
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from data_assets.shards.samples import BrokenShard, Member, Sample, Scan, Shard
from data_assets.shards.tar import TarFile, TarWalker
from data_assets.storage import storage_for

SUFFIXES = (".tar", ".tar.gz", ".tgz")

# What operating systems and WebDataset's own writers leave beside the samples.
_NOT_DATA = re.compile(
    r"(^|/)(\.[^/]*|thumbs\.db|desktop\.ini)$|(^|/)(__MACOSX/|__[^/]*__($|/))", re.IGNORECASE
)


def scan(shard: Shard) -> Scan:
    samples: dict[str, Sample] = {}
    unnamed = []
    with _stream(shard) as stream:
        walker = TarWalker(stream)
        for file in walker:
            name = file.name.removeprefix("./")
            if _NOT_DATA.search(name):
                continue
            dot = name.find(".", name.rfind("/") + 1)
            if dot < 0:
                unnamed.append(name)
                continue
            key = name[:dot]
            sample = samples.get(key) or samples.setdefault(key, Sample(key))
            _add(sample, name[dot + 1 :], file)
    result = Scan(list(samples.values()), terminated=walker.terminated)
    if unnamed:
        result.warnings.append(
            f"has files with no extension, which are not samples: {len(unnamed):,}, "
            f"such as {unnamed[0]}."
        )
    return result


@contextmanager
def unpacked(shard: Shard) -> Iterator[BinaryIO]:
    """A seekable file in which each member lies at its offset."""
    with _stream(shard) as stream:
        if not _compressed(shard):
            yield stream
            return
        # A sample's members may lie far apart, and gzip seeks back by starting over.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield copy


def _add(sample: Sample, extension: str, file: TarFile) -> None:
    if file.link is not None:
        sample.problem = (
            f"its .{extension} is a link to {file.link}, whose bytes the shard does not hold; "
            'pack with "tar --dereference"'
        )
        return
    if extension.lower() == "json":
        if any(member.extension.lower() == "json" for member in sample.members):
            raise BrokenShard(f"holds {sample.key}.json twice. Give each sample its own key.")
        try:
            text = (file.data or b"").decode("utf-8-sig")
            if isinstance(json.loads(text), dict):
                sample.meta = text
        except (ValueError, RecursionError) as error:
            sample.problem = f"its .json is not valid JSON: {error}"
    sample.members.append(Member(extension, file.offset, file.size, file.digest))


def _compressed(shard: Shard) -> bool:
    return shard.file.url.lower().endswith("gz")


@contextmanager
def _stream(shard: Shard) -> Iterator[BinaryIO]:
    with storage_for(shard.file.url).open(shard.file.url) as file:
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if _compressed(shard) else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BrokenShard(
                f'is not a whole gzip file ({error}). Copy it again, or remove it from "shards".'
            ) from None
