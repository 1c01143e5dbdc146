"""One split of one snapshot: its manifest, and the tables that say where its samples lie."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_assets.errors import DataAssetsError, choices, listing
from data_assets.runtime.cache.node import Cache
from data_assets.runtime.files import Files
from data_assets.storage import is_remote
from data_assets.store import Store
from data_assets.store.snapshots import read_manifest, snapshot_id


class Trace(NamedTuple):
    """Where a sample came from."""

    shard: str
    key: str
    meta: dict[str, Any]


class Split:
    def __init__(
        self, store: str | os.PathLike[str], dataset: str, name: str, snapshot: str | None
    ) -> None:
        self.store, self.name = Store(store), name
        self.manifest = read_manifest(self.store, dataset, snapshot)
        self.snapshot = snapshot_id(self.manifest)
        if name not in (known := self.manifest["samples"]):
            raise DataAssetsError(
                f'"{dataset}" has no split "{name}". {choices(str(name), known)} '
                'To add one, set "splits" in datasets.yaml and materialize.'
            )
        self.files = Files(self.store)
        self._shards = self.store.read_table(self.manifest["tables"]["shards"], ["name", "rows"])

    def __str__(self) -> str:
        return f'the {self.name} split of "{self.manifest["dataset"]}"'

    def use_cache(self, place: str | os.PathLike[str] | None, limit: int | str | None) -> None:
        if place is None and is_remote(self.store.root):
            place = "scratch"
        if place is not None:
            cache = Cache(self.store, self.manifest["tables"]["files"], place, limit)
            self.files = Files(self.store, cache)
        elif limit is not None:
            raise DataAssetsError('cache_limit= needs cache=: a folder, "memory" or "scratch".')

    def table(self, name: str) -> pa.Table:
        """This split's rows of `groups` or `spans`."""
        return self._own(self.store.read_table(self.manifest["tables"][name]))

    def rows(self, shard: int, columns: Sequence[str]) -> pa.Table:
        return self.files.table(self.rows_path(shard), columns)

    def rows_path(self, shard: int) -> str:
        return self._shards["rows"][shard].as_py()

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """Where this split's documents start in a shard's chunk, ascending, and their rows."""
        table = self.rows(shard, ["split", "token_start"])
        rows = integers(pc.indices_nonzero(self._mask(table)))
        starts = integers(self._own(table)["token_start"])
        order = np.argsort(starts)
        return starts[order], rows[order]

    def trace(self, shard: int, rows: Iterable[int]) -> list[Trace]:
        fields = list(self.manifest["meta"])
        table = self.rows(shard, ["key", *(f"meta.{field}" for field in fields)])
        return [
            Trace(
                self._shards["name"][shard].as_py(),
                table["key"][row].as_py(),
                {f: json.loads(table[f"meta.{f}"][row].as_py() or "null") for f in fields},
            )
            for row in rows
        ]

    def matches(
        self, keys: Sequence[str], shards: np.ndarray, columns: Sequence[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """Each row of this split, in these shards, that has one of the keys."""
        wanted = set(keys)
        for shard in np.unique(shards).tolist():
            table = self.rows(shard, ["key", "split", *columns])
            for row, key in enumerate(table["key"].to_pylist()):
                if key in wanted and table["split"][row].as_py() == self.name:
                    values = {column: table[column][row].as_py() for column in columns}
                    yield {"key": key, "shard": shard, "row": row, **values}

    def one_each(self, keys: Sequence[str], found: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The one match of each key, in the order of the keys."""
        shards: dict[str, list[str]] = {key: [] for key in keys}
        for match in found:
            shards[match["key"]].append(self._shards["name"][match["shard"]].as_py())
        problems = [f'"{key}" is asked for {n} times' for key, n in Counter(keys).items() if n > 1]
        problems += [
            f'"{key}" is in {" and ".join(names)}' if names else f'"{key}" is missing'
            for key, names in shards.items()
            if len(names) != 1
        ]
        if problems:
            raise DataAssetsError(
                f"Each key must name exactly one sample of {self}. Mend or leave out these:"
                + listing(problems)
            )
        by_key = {match["key"]: match for match in found}
        return [by_key[key] for key in keys]

    def _own(self, table: pa.Table) -> pa.Table:
        return table.filter(self._mask(table))

    def _mask(self, table: pa.Table) -> pa.ChunkedArray:
        return pc.equal(table["split"], self.name)


def integers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Always int64, since sums of offsets pass 2^31."""
    return np.array(column, dtype=np.int64)
