"""What each step tells the UI. Tables are capped, so bookkeeping does not grow with the data."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import dagster as dg

from data_assets.builders.build import Build, Indexed, Survey
from data_assets.builders.snapshot.draft import Draft
from data_assets.store import digest
from data_assets.store.snapshots import read_manifest

_MOST_ROWS = 10
_MOST_MESSAGES = 20


def shards(context: dg.AssetExecutionContext, build: Build, survey: Survey) -> dg.MaterializeResult:
    rows = [{"shard": name, "samples": 0, "status": why} for name, why in survey.broken.items()]
    rows += [
        {"shard": one.shard.name, "samples": one.samples, "status": " ".join(one.warnings) or "ok"}
        for one in sorted(survey.indexed, key=lambda one: not one.warnings)
    ]
    _by_partition(context, build, rows)
    warnings = [warning for one in survey.indexed for warning in one.warnings]
    for log, messages in (
        (context.log.error, [*survey.broken.values()]),
        (context.log.warning, warnings),
    ):
        for message in messages[:_MOST_MESSAGES]:
            log(message)
        if rest := len(messages[_MOST_MESSAGES:]):
            log(f"and {rest:,} more of these")
    samples = sum(one.samples for one in survey.indexed)
    context.log.info(f"{_name(context)}: {samples:,} samples in {len(survey.indexed):,} shards")
    version = digest([one.index for one in survey.indexed])
    return dg.MaterializeResult(data_version=dg.DataVersion(version))


def parts(
    context: dg.AssetExecutionContext,
    build: Build,
    asset: str,
    indexed: Sequence[Indexed],
    made: Sequence[Indexed],
) -> dg.MaterializeResult:
    new = {one.shard.name for one in made}
    rows: list[dict[str, Any]] = [
        {
            "shard": one.shard.name,
            "status": "computed" if one.shard.name in new else "reused",
            **{name: part[name] for name in ("samples", "rejected", "rank", "host")},
            "seconds": round(part["seconds"], 2),
        }
        for one in sorted(indexed, key=lambda one: one.shard.name not in new)
        if (part := build.part(one, asset))
    ]
    _by_partition(context, build, rows)
    reused = len(rows) - len(made)
    context.log.info(f"{_name(context)}: {len(made):,} parts computed, {reused:,} reused")
    version = digest([build.address(one, asset) for one in indexed])
    return dg.MaterializeResult(
        metadata={"parts computed in this run": len(made), "parts reused in this run": reused},
        data_version=dg.DataVersion(version),
    )


def splits(draft: Draft) -> dict[str, Any]:
    metadata: dict[str, Any] = {f"{split} samples": n for split, n in draft.samples.items()}
    metadata |= {f"{split} tokens": n for split, n in draft.tokens.items()}
    metadata |= {name: draft.total(name) for name in ("rejected", "filtered")}
    if metadata["rejected"]:
        metadata["rejected samples (the first 100)"] = table(draft.rejected(), most=100)
    return metadata


def snapshot(context: dg.AssetExecutionContext, build: Build, latest: str) -> dg.MaterializeResult:
    manifest = read_manifest(build.store, build.dataset, latest)
    counts = ", ".join(f"{count:,} {split}" for split, count in manifest["samples"].items())
    context.log.info(f"{_name(context)}: {latest}, with {counts}")
    if manifest["rejected"]:
        context.log.warning(
            f"{build.dataset}: rejected samples: {manifest['rejected']:,}. "
            f'To see why, run "data-assets inspect {build.dataset}".'
        )
    return dg.MaterializeResult(
        metadata={
            "snapshot": latest,
            "store": build.store.root,
            "dagster/row_count": sum(manifest["samples"].values()),
        },
        data_version=dg.DataVersion(latest),
    )


def table(rows: Iterable[dict[str, Any]], most: int = _MOST_ROWS) -> dg.MetadataValue:
    return dg.MetadataValue.table([dg.TableRecord(row) for row in itertools.islice(rows, most)])


def _by_partition(
    context: dg.AssetExecutionContext, build: Build, rows: Iterable[dict[str, Any]]
) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[str(build.partition_of(row["shard"]))].append(row)
    for key in context.partition_keys:
        metadata: dict[str, Any] = {
            "shards": len(groups[key]),
            "dagster/partition_row_count": sum(row["samples"] for row in groups[key]),
        }
        if groups[key]:
            metadata[f"shards (the first {_MOST_ROWS})"] = table(groups[key])
        context.add_asset_metadata(metadata, partition_key=key)


def _name(context: dg.AssetExecutionContext) -> str:
    return context.asset_key.to_user_string()
