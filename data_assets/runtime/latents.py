"""Datasets of stored latents, read a batch at a time from memory-mapped parts."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDict

from data_assets.errors import DataAssetsError, choices
from data_assets.runtime.arguments import one_of, whole
from data_assets.runtime.batches import Columns, Key, Layout, as_tensor
from data_assets.runtime.cache.items import GroupRows, Item, Use, first_and_last
from data_assets.runtime.cache.node import Cache
from data_assets.runtime.dataset import Bucket, Dataset, Picks, checked_index
from data_assets.runtime.files import Recent
from data_assets.runtime.gathering import gather
from data_assets.runtime.split import Split, Trace, integers
from data_assets.runtime.statistics import channel_moments
from data_assets.store.snapshots import imported_format
from data_assets.store.tensors import BARE, DTYPES, INPUT, META_DTYPES, Field, batch_key

_REQUEST_COST = 64 << 10  # In bytes that could have been downloaded instead.


def open_latents(
    store: str | os.PathLike[str],
    dataset: str,
    split: str = "train",
    *,
    snapshot: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
) -> "Latents":
    """One split of a dataset's latest snapshot, or of the given one.

    `cache` is a folder, "memory" or "scratch": where this node keeps a copy of the parts that it
    reads, of at most `cache_limit`, such as "200GB". A store on S3 always has one.
    """
    opened = Split(store, dataset, split, snapshot)
    if not opened.manifest["latents"]:
        raise DataAssetsError(
            f'"{dataset}" has no latents. Open it with open_tokens or open_samples, '
            'or add "latents" to it in datasets.yaml and materialize.'
        )
    opened.use_cache(cache, cache_limit)
    return Latents(opened)


class _Group(NamedTuple):
    """What a shard's `rows` table says of one group, by asset and by metadata field."""

    files: dict[str, str | Item | None]
    rows: dict[str, Sequence[int]]
    meta: dict[str, Any]


class Latents(Dataset):
    """The samples are runs of consecutive rows of the snapshot's groups, laid end to end."""

    def __init__(self, split: Split) -> None:
        super().__init__(split)
        manifest = split.manifest
        self._assets = manifest["latents"]
        self._meta = {name: META_DTYPES.get(kind, kind) for name, kind in manifest["meta"].items()}
        groups = split.table("groups")
        self._files = {asset: groups[f"file.{asset}"] for asset in self._assets}
        self._shard, self._bucket, self._start, self._count = (
            integers(groups[column]) for column in ("shard", "bucket", "start", "count")
        )
        self._groups: Recent[int, _Group] = Recent(items=8192, size=128 << 20)
        self._tensors = [
            {asset: self._fields(asset, shape) for asset, shape in bucket.items()}
            for bucket in manifest["buckets"]
        ]
        self._set_runs(np.arange(len(groups)), np.zeros(len(groups), np.int64), self._count)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def trace(self, index: int) -> Trace:
        """The shard, key and kept metadata of a sample."""
        (group,), (offset,) = self._locate(np.array([checked_index(index, len(self))]))
        return self._split.trace(int(self._shard[group]), [int(self._start[group]) + offset])[0]

    def empty(self, asset: str) -> torch.Tensor | TensorDict:
        """The stored encoding of the empty prompt, in the form of `dataset[i][asset]`."""
        stored = self._asset(asset)
        if stored["empty"] is None:
            raise DataAssetsError(
                f'"{asset}" has no stored empty prompt: only text encoders give one. '
                'To drop it as a condition, use fill="zeros".'
            )
        fields = {
            name: as_tensor(np.array(array[0]), stored["shapes"][0][name][0])
            for name, array in self._split.files.arrays(stored["empty"]).items()
            if not name.startswith(INPUT)
        }
        return fields[BARE] if BARE in fields else TensorDict(fields, batch_size=[])

    def normalization(
        self,
        asset: str,
        by: Literal["model", "train"] = "model",
        *,
        axis: int | None = None,
        samples: int = 10_000,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The shift and scale of `(latent - shift) * scale`, shaped to broadcast over a batch.

        They are the VAE's own, or give each channel mean 0 and variance 1 over at most `samples`
        samples that are spread evenly over the snapshot's whole train split. `axis` is that of a
        sample's channels: by default its first, or the one after its views.
        """
        one_of("by", by, ("model", "train"))
        shapes, info = self._latent_shapes(asset), self._asset(asset)["info"]
        if by == "model" and "scale" not in info:
            raise DataAssetsError(f'The encoder of "{asset}" states no scale. Use by="train".')
        if by == "model":
            shift, scale = info.get("shift", 0.0), info["scale"]
            if np.ndim(shift) == np.ndim(scale) == 0:
                return torch.tensor([float(shift)]), torch.tensor([float(scale)])
        axis, _ = self._channels(asset, axis)
        if by == "train":
            (split := copy.copy(self._split)).name = "train"
            keys = self._latent_keys(asset)
            shift, variance = channel_moments(
                Latents(split), keys["mean"], keys["std"], axis, whole("samples", samples)
            )
            scale = np.where(variance > 0, variance, 1) ** -0.5
        shape = along(axis, len(shapes[0]))
        return (
            torch.tensor(shift, dtype=torch.float32).reshape(shape),
            torch.tensor(scale, dtype=torch.float32).reshape(shape),
        )

    def _latent_keys(self, asset: str) -> dict[str, Key]:
        """Where a batch has an asset's "mean", "std" and "sample", if it has them."""
        keys: dict[str, Key] = {name: (asset, name) for name in ("mean", "std", "sample")}
        if not any(BARE in fields for fields in self._asset(asset)["shapes"]):
            return keys
        # MMAudio's caches have a "mean" and a "std" that belong to no asset.
        return {name: (name,) for name in keys} if asset == "mean" else keys | {"mean": (asset,)}

    def _latent_shapes(self, asset: str) -> list[tuple[int, ...]]:
        found = [fields.get("mean", fields.get(BARE)) for fields in self._asset(asset)["shapes"]]
        if not found or None in found:
            raise DataAssetsError(
                f'"{asset}" is not one tensor and has no "mean", so it cannot be normalized. '
                "Scale its fields in a batch transform of your own."
            )
        return [tuple(shape) for _, shape in found]

    def _channels(self, asset: str, axis: int | None) -> tuple[int, int]:
        """The axis of a sample's channels, and their number."""
        shapes, remedy = self._latent_shapes(asset), "Give the axis of its channels as axis=."
        where = f'"{asset}" in {self._split} has shapes such as {[list(s) for s in shapes[:3]]}'
        if axis is None:
            if imported_format(self._split.manifest) and len(shapes[0]) == 2:
                raise DataAssetsError(
                    f"{where}, and was imported. Give axis=-1 for [time, channel], or axis=0 for "
                    "[channel, time]."
                )
            axis = int(asset in self._view_assets())
        if axis in (0, 1) and all(len(shape) <= axis for shape in shapes):
            return axis, 1  # A single number, or one for each view.
        if not all(type(axis) is int and -len(shape) <= axis < len(shape) for shape in shapes):
            raise DataAssetsError(f"{where}, with no axis {axis!r}. {remedy}")
        if len(sizes := {shape[axis] for shape in shapes}) > 1:
            raise DataAssetsError(
                f"{where}, whose axis {axis} varies in size. {remedy} If it has none, give "
                "Normalize two numbers."
            )
        return axis, sizes.pop()

    def _asset(self, asset: str) -> Any:
        if asset not in self._assets:
            raise DataAssetsError(
                f'There is no asset "{asset}" in {self._split}. {choices(asset, self._assets)}'
            )
        return self._assets[asset]

    def _view_assets(self) -> list[str]:
        return [name for name, a in self._assets.items() if a["recipe"].get("input") == ["views"]]

    def _fields(self, asset: str, shape: int | None) -> dict[str, tuple[Key, Field]]:
        """By a tensor's name in the file: its key in a batch, and its type."""
        stored = {} if shape is None else self._assets[asset]["shapes"][shape]
        return {
            name: (batch_key(asset, name), Field(dtype, tuple(sizes)))
            for name, (dtype, sizes) in stored.items()
        }

    def _set_runs(self, groups: np.ndarray, offsets: np.ndarray, counts: np.ndarray) -> None:
        self._run_group, self._run_offset = groups, offsets
        self._edges = np.concatenate([[0], np.cumsum(counts)])

    def _keep_first(self, count: int) -> None:
        runs = np.searchsorted(self._edges, count)
        counts = np.diff(np.minimum(self._edges[: runs + 1], count))
        self._set_runs(self._run_group[:runs], self._run_offset[:runs], counts)

    def _keep_keys(self, keys: list[str]) -> None:
        # A sample's place: its shard in the high bits, its row of that shard's table in the low.
        shards = self._shard[self._run_group]
        firsts = (shards << 32) + self._start[self._run_group] + self._run_offset
        by_place = np.argsort(firsts)
        places, counts = firsts[by_place], np.diff(self._edges)
        found = []
        for match in self._split.matches(keys, shards):
            place = (match["shard"] << 32) + match["row"]
            run = by_place[np.searchsorted(places, place, "right") - 1]
            if 0 <= place - firsts[run] < counts[run]:
                found.append({**match, "run": run, "offset": place - firsts[run]})
        chosen = self._split.one_each(keys, found)
        runs, offsets = (np.array([m[c] for m in chosen], np.int64) for c in ("run", "offset"))
        self._set_runs(self._run_group[runs], self._run_offset[runs] + offsets, np.ones_like(runs))

    def _buckets(self, evaluation: bool = False) -> list[Bucket]:
        if not len(self):
            return []
        shard, bucket = self._shard[self._run_group], self._bucket[self._run_group]
        # Samples with and without an optional input are two groups, but must shuffle as one.
        heads = np.flatnonzero(np.r_[True, (np.diff(shard) != 0) | (np.diff(bucket) != 0)])
        starts, bucket = self._edges[heads], bucket[heads]
        counts = np.diff(starts, append=len(self))
        order = np.argsort(bucket, kind="stable")
        shard, several = shard[heads], bucket.min() < bucket.max()
        return [
            Bucket(
                self._layout(bucket[runs[0]]),
                starts[runs],
                counts[runs],
                shard[runs] if several else None,
            )
            for runs in np.split(order, np.flatnonzero(np.diff(bucket[order])) + 1)
        ]

    def _layout(self, bucket: int) -> Layout:
        layout: Layout = {}
        for asset, fields in self._tensors[bucket].items():
            layout.update(fields.values())
            if not self._assets[asset]["required"]:
                layout["present", asset] = Field("bool", ())
        return layout | {("meta", name): Field(dtype, ()) for name, dtype in self._meta.items()}

    def _locate(self, ids: np.ndarray) -> tuple[list[int], list[int]]:
        """Each sample's group, and its offset there."""
        runs = self._edges.searchsorted(ids, "right") - 1
        offsets = ids - self._edges[runs] + self._run_offset[runs]
        return self._run_group[runs].tolist(), offsets.tolist()

    def _read(self, ids: np.ndarray, picks: Picks) -> Columns:
        numbers, offsets = self._locate(ids)
        groups = {number: self._groups.get(number, self._load) for number in set(numbers)}
        samples = list(zip(map(groups.__getitem__, numbers), offsets, strict=True))
        columns: Columns = {}
        arrays = self._split.files.arrays
        for asset, fields in self._tensors[self._bucket[numbers[0]]].items():
            mapped = {n: arrays(path) for n, one in groups.items() if (path := one.files[asset])}
            files = list(map(mapped.get, numbers))
            rows = [group.rows[asset][offset] for group, offset in samples]
            for name, (key, field) in fields.items():
                columns[key] = gather(files, rows, name, field, picks.get(key))
            if not self._assets[asset]["required"]:
                columns["present", asset] = torch.tensor([file is not None for file in files])
        for name, dtype in self._meta.items():
            values = [group.meta[name][offset] for group, offset in samples]
            if dtype == "json":
                columns["meta", name] = _decode([value.as_py() for value in values])
            else:
                columns["meta", name] = torch.from_numpy(np.array(values, dtype))
        return columns

    def _uses(self, cache: Cache, ids: np.ndarray) -> Iterator[Use]:
        numbers = self._run_group[self._edges.searchsorted(ids, "right") - 1]
        for number, first, last in first_and_last(numbers):
            yield Use(first, last, cache.whole(self._split.rows_path(int(self._shard[number]))))
            for asset, paths in self._files.items():
                if path := paths[number].as_py():
                    yield Use(first, last, self._item(cache, number, asset, path))

    def _item(self, cache: Cache, number: int, asset: str, path: str) -> Item:
        """A small split has a few rows in every file, and must not download them all for that."""
        whole, samples = cache.whole(path), self._split.manifest["samples"]
        if 4 * samples[self._split.name] > sum(samples.values()):
            return whole
        stored = self._tensors[self._bucket[number]][asset]
        fields = [(name, field) for name, (_, field) in stored.items()]
        fields.sort(key=lambda one: -DTYPES[one[1].dtype][1].itemsize)  # Keeps each aligned.
        table = self._split.rows_path(int(self._shard[number]))
        start, count = int(self._start[number]), int(self._count[number])
        rows = GroupRows(path, tuple(fields), table, f"row.{asset}", start, count)
        return rows if rows.size + count * len(fields) * _REQUEST_COST < whole.size / 2 else whole

    def _load(self, number: int) -> tuple[_Group, int]:
        files = {asset: paths[number].as_py() for asset, paths in self._files.items()}
        present = [asset for asset, path in files.items() if path]
        columns = [f"row.{asset}" for asset in present] + [f"meta.{name}" for name in self._meta]
        table = self._split.rows(int(self._shard[number]), columns)
        table = table.slice(int(self._start[number]), int(self._count[number]))
        # A memoryview gives plain ints, which index several times faster than NumPy's.
        rows: dict[str, Any] = {asset: integers(table[f"row.{asset}"]).data for asset in present}
        meta = {}
        for name, dtype in self._meta.items():
            texts = table[f"meta.{name}"]
            if dtype == "json":  # Copied, since a slice would keep the whole table in memory.
                meta[name] = pa.concat_arrays(texts.chunks)
            else:
                meta[name] = np.array(_decode(texts.to_pylist()), dtype)
        size = sum(column.nbytes for column in (*rows.values(), *meta.values()))
        if cache := self._split.files.cache:
            for asset in present:
                if isinstance(item := self._item(cache, number, asset, files[asset]), GroupRows):
                    files[asset], rows[asset] = item, range(item.rows)
        absent = dict.fromkeys(files, range(table.num_rows))
        return _Group(files, absent | rows, meta), size


def along(axis: int, ndim: int) -> list[int]:
    """The shape that lays a flat tensor along one axis of a sample."""
    return [-1 if axis in (a, a - ndim) else 1 for a in range(ndim)]


def _decode(texts: list[str | None]) -> list[Any]:
    return json.loads(f"[{','.join(text or 'null' for text in texts)}]")
