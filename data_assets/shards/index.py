"""A shard's index: made once for each version of the file, and kept in the store."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from data_assets.shards import sidecar
from data_assets.shards.formats import format_of, is_corpus
from data_assets.shards.limits import ensure_within
from data_assets.shards.samples import BrokenShard, Member, Sample, Scan, Shard, Wanted
from data_assets.storage import Entry, storage_for
from data_assets.store import FORMAT, Record, Store, digest

_MEMBER = pa.struct(
    {"extension": pa.string(), "offset": pa.int64(), "size": pa.int64(), "digest": pa.string()}
)
_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "members": pa.list_(_MEMBER),
        "meta": pa.large_string(),
        "problem": pa.string(),
    },
    {"data_assets_format": str(FORMAT)},
)
_GROUP_SAMPLES, _GROUP_META_BYTES = 4096, 8 << 20
_LIMITS = ("document_bytes", "json_depth")


def index_shard(store: Store, shard: Shard, wanted: Wanted | None = None) -> Record:
    """The record of the shard's `index` table, with `samples`, `warnings` and `terminated`.

    The sidecar is joined in a step of its own, so that editing it does not read the shard again.
    """
    wanted = wanted or Wanted()
    limits = wanted.limits

    def scan() -> Record:
        result = format_of(shard).scan(shard, wanted) if shard.file.size else Scan()
        record = save_index(store, result)
        if not record["samples"]:
            record["warnings"].append("is empty, and was skipped.")
        _require_unchanged(shard.file)
        return record

    fields = [wanted.texts, wanted.meta] if is_corpus(shard) else []
    address = digest("scan", shard.file.url, shard.file.version, *fields)
    scanned = ensure_within(store, address, limits.address(address, _LIMITS), scan)
    if (lines := shard.sidecar) is None:
        return scanned

    def join() -> Record:
        samples = iter_index(store, scanned["index"])
        result = Scan(samples, list(scanned["warnings"]), scanned["terminated"])
        sidecar.join(result, lines, limits)
        record = save_index(store, result)
        _require_unchanged(lines)
        return record | {"files": record["files"] | scanned["files"]}

    address = digest("join", scanned, lines.url, lines.version)
    return ensure_within(store, address, limits.address(address, _LIMITS), join)


def save_index(store: Store, scan: Scan) -> Record:
    count = 0

    def write(file: BinaryIO) -> None:
        nonlocal count
        with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
            for group in _groups(scan.samples):
                columns = {name: [getattr(one, name) for one in group] for name in _SCHEMA.names}
                writer.write_table(pa.table(columns, _SCHEMA))
                count += len(group)

    path, size = store.add_file(".parquet", write)
    return {
        "files": {path: size},
        "index": path,
        "samples": count,
        "warnings": scan.warnings,
        "terminated": scan.terminated,
        "limited": scan.limited,
    }


def iter_index(store: Store, path: str) -> Iterator[Sample]:
    """Holds a few thousand samples at a time: a corpus shard can have millions."""
    table = pq.ParquetFile(pa.BufferReader(store.read(path)))
    for group in range(table.num_row_groups):
        rows = table.read_row_group(group, use_threads=False)
        keys, lists, metas, problems = (column.combine_chunks() for column in rows.columns)
        flat = list(map(Member, *map(_values, lists.values.flatten())))
        members = [flat[start:stop] for start, stop in pairwise(_values(lists.offsets))]
        yield from map(Sample, _values(keys), members, _values(metas), _values(problems))


def read_index(store: Store, path: str) -> list[Sample]:
    return list(iter_index(store, path))


def _values(column: pa.Array) -> list[Any]:
    return column.to_numpy(zero_copy_only=False).tolist()  # Several times as fast as to_pylist.


def _groups(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    size = 0
    for sample in samples:
        group.append(sample)
        size += len(sample.meta)
        if len(group) == _GROUP_SAMPLES or size > _GROUP_META_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _require_unchanged(entry: Entry) -> None:
    now = storage_for(entry.url).stat(entry.url)
    if now is None or now.version != entry.version:
        raise BrokenShard("changed while it was being read. Materialize again once it is in place.")
