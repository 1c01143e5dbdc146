"""A shard's index: made once for each version of the file, and kept in the store."""

import pyarrow as pa

from data_assets.shards import sidecar
from data_assets.shards.formats import format_of
from data_assets.shards.samples import BrokenShard, Member, Sample, Scan, Shard
from data_assets.storage import Entry, storage_for
from data_assets.store import Record, Store, digest

_MEMBER = pa.struct(
    {"extension": pa.string(), "offset": pa.int64(), "size": pa.int64(), "digest": pa.string()}
)
_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "members": pa.list_(_MEMBER),
        "meta": pa.large_string(),
        "problem": pa.string(),
    }
)


def index_shard(store: Store, shard: Shard) -> Record:
    """The record of the shard's `index` table, with `samples`, `warnings` and `terminated`.

    The sidecar is joined in a step of its own, so that editing it does not read the shard again.
    """

    def scan() -> Record:
        result = format_of(shard).scan(shard) if shard.file.size else Scan()
        if not result.samples:
            result.warnings.append("is empty, and was skipped.")
        _require_unchanged(shard.file)
        return save_index(store, result)

    scanned = store.ensure(digest("scan", shard.file.url, shard.file.version), scan)
    if (lines := shard.sidecar) is None:
        return scanned

    def join() -> Record:
        samples = read_index(store, scanned["index"])
        result = Scan(samples, list(scanned["warnings"]), scanned["terminated"])
        sidecar.join(result, lines)
        _require_unchanged(lines)
        record = save_index(store, result)
        return record | {"files": record["files"] | scanned["files"]}

    return store.ensure(digest("join", scanned, lines.url, lines.version), join)


def save_index(store: Store, scan: Scan) -> Record:
    columns = {name: [getattr(sample, name) for sample in scan.samples] for name in _SCHEMA.names}
    path, size = store.add_table(pa.table(columns, _SCHEMA))
    return {
        "files": {path: size},
        "index": path,
        "samples": len(scan.samples),
        "warnings": scan.warnings,
        "terminated": scan.terminated,
    }


def read_index(store: Store, path: str) -> list[Sample]:
    columns = store.read_table(path).to_pydict()
    return [
        Sample(key, [Member(**member) for member in members], meta, problem)
        for key, members, meta, problem in zip(*columns.values(), strict=True)
    ]


def _require_unchanged(entry: Entry) -> None:
    now = storage_for(entry.url).stat(entry.url)
    if now is None or now.version != entry.version:
        raise BrokenShard("changed while it was being read. Materialize again once it is in place.")
