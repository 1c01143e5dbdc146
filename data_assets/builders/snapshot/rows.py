"""A shard's `rows` table: each sample's split or rejection, and where each asset holds it."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from data_assets.builders.build import Indexed
from data_assets.builders.config import DatasetConfig
from data_assets.builders.config.schema import TOKENS
from data_assets.builders.splits import content_digest, split_at, split_hash
from data_assets.errors import Rejected
from data_assets.shards.index import read_index
from data_assets.shards.inputs import find_input
from data_assets.shards.samples import Sample
from data_assets.store import Record, Store, digest

Parts = Mapping[str, Record | None]
"""A shard's part for each asset; None where no sample has the asset's input."""

Row = dict[str, Any]


def rows_address(indexed: Indexed, config: DatasetConfig, parts: Parts) -> str:
    ledgers = {asset: part and part["ledger"] for asset, part in parts.items()}
    required = {name: latent.required for name, latent in config.latents.items()}
    rule = config.splits.model_dump()
    return digest("rows", indexed.index, ledgers, config.inputs, required, rule, config.meta)


def write_rows(store: Store, indexed: Indexed, config: DatasetConfig, parts: Parts) -> Record:
    ledgers = {
        asset: store.read_table(part["ledger"]).to_pydict() for asset, part in parts.items() if part
    }
    samples = read_index(store, indexed.index)
    rows = [_row(position, sample, config, ledgers) for position, sample in enumerate(samples)]
    kept = sorted((row for row in rows if row["split"]), key=_group)
    rejected = [row for row in rows if not row["split"]]
    path, size = store.add_table(pa.Table.from_pylist(kept + rejected, _schema(config)))
    groups, start = [], 0
    for (split, files), run in itertools.groupby(kept, _group):
        count = len(list(run))
        numbers = dict(zip(sorted(config.latents), files, strict=True))
        groups.append({"split": split, "start": start, "count": count, "files": numbers})
        start += count
    accepted = [samples[row["position"]] for row in kept]
    return {
        "files": {path: size},
        "rows": path,
        "groups": groups,
        "spans": _spans(kept) if config.tokens else [],
        "rejected": len(rejected),
        "filtered": 0,
        "meta": {name: sorted({_type(s.get(name)) for s in accepted}) for name in config.meta},
    }


def _row(
    position: int, sample: Sample, config: DatasetConfig, ledgers: Mapping[str, Mapping[str, Any]]
) -> Row:
    row: Row = {"key": sample.key, "position": position, "split": None, "files": []}
    row["content"] = content_digest(sample, config.all_inputs)
    for name in config.meta:
        row[f"meta.{name}"] = None if (value := sample.get(name)) is None else json.dumps(value)
    try:
        if sample.problem:
            raise Rejected(sample.problem)
        for asset in config.inputs:
            entry = {name: column[position] for name, column in ledgers.get(asset, {}).items()}
            _place(row, asset, entry, sample, config)
        row["split"] = split_at(split_hash(sample, config), config.splits)
    except Rejected as reason:
        row["reason"] = str(reason)
    return row


def _place(row: Row, asset: str, entry: Row, sample: Sample, config: DatasetConfig) -> None:
    """Notes where the asset holds the sample, given the sample's entry in the part's ledger."""
    if entry.get("reason"):
        raise Rejected(f"{asset}: {entry['reason']}")
    present = any(value is not None for value in entry.values())
    if not present and (asset == TOKENS or config.latents[asset].required):
        names = (
            name for name in config.inputs[asset] if not find_input(sample, name, config.all_inputs)
        )
        members = ", ".join(f".{member.extension}" for member in sample.members)
        raise Rejected(f"{asset}: it has no {' and no '.join(names)} (its members: {members})")
    if asset == TOKENS:
        row["token_start"], row["token_stop"] = entry["start"], entry["stop"]
    else:
        row["files"].append(entry["file"] if present else -1)
        row[f"row.{asset}"] = entry.get("row")


def _group(row: Row) -> tuple[str, list[int]]:
    return row["split"], row["files"]


def _spans(rows: Iterable[Row]) -> list[list[Any]]:
    """`[split, start, stop]`: one for each split, unless other assets have rejected documents."""
    spans: list[list[Any]] = []
    for split, start, stop in sorted((r["split"], r["token_start"], r["token_stop"]) for r in rows):
        if spans and spans[-1][0] == split and spans[-1][2] == start:
            spans[-1][2] = stop
        else:
            spans.append([split, start, stop])
    return spans


def _type(value: Any) -> str:
    if type(value) is int and abs(value) > 1 << 53:  # Too large to share a column with floats.
        return "long" if abs(value) < 1 << 63 else "json"
    return {type(None): "null", bool: "bool", int: "int", float: "float"}.get(type(value), "json")


def _schema(config: DatasetConfig) -> pa.Schema:
    def columns(names: Sequence[str], kind: pa.DataType) -> dict[str, pa.DataType]:
        return dict.fromkeys(names, kind)

    return pa.schema(
        columns(["key", "split", "reason", "content"], pa.string())
        | columns([f"meta.{name}" for name in config.meta], pa.string())
        | columns(["position", *(f"row.{name}" for name in sorted(config.latents))], pa.int32())
        | columns(["token_start", "token_stop"] if config.tokens else [], pa.int64())
    )
