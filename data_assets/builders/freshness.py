"""Whether a dataset needs a run, told without reading any shard: for the sensor and schedule."""

import time

from data_assets.builders.build import Build
from data_assets.builders.project import Project
from data_assets.errors import DataAssetsError
from data_assets.shards.samples import Shard
from data_assets.store import digest, snapshots
from data_assets.store.snapshots import Manifest


def fingerprint(build: Build) -> str:
    """Changes with the dataset's config, its recipes, and any of its shards or sidecars."""
    files = [(s.file.url, s.file.version, s.sidecar and s.sidecar.version) for s in build.shards]
    recipes = {asset: recipe.identity for asset, recipe in build.recipes.items()}
    return digest(build.config.model_dump(mode="json"), recipes, files)


def mark_fresh(build: Build, manifest: Manifest) -> None:
    # Naming one of the snapshot's files makes gc keep the mark for as long as the snapshot.
    table = manifest["tables"]["shards"]
    entry = build.store.storage.stat(build.store.url(table))
    record = {"files": {table: entry.size} if entry else {}, "fresh": True}
    build.store.commit(_address(build, snapshots.snapshot_id(manifest)), record)


def is_fresh(build: Build) -> bool:
    """Whether the latest snapshot was made from just this."""
    return bool(build.store.find(_address(build, snapshots.latest(build.store, build.dataset))))


def freeze_settled(project: Project, dataset: str) -> tuple[Build, list[str]]:
    """A build without the new shards that may still be arriving, and the names of those.

    A published shard that is being replaced cannot be left out, or its samples would go missing.
    """
    build, store = Build.freeze(project, dataset), project.store
    seconds = project.config.sensor.settle_seconds
    since = time.time() - seconds
    arriving = {shard.name for shard in build.shards if _modified(shard) > since}
    if not arriving:
        return build, []
    published = set()
    if snapshots.latest(store, dataset):
        tables = snapshots.read_manifest(store, dataset)["tables"]
        published = set(store.read_table(tables["shards"], ["name"])["name"].to_pylist())
    settled = [shard for shard in build.shards if shard.name not in arriving]
    # A renamed shard looks like one that is gone and one that is arriving.
    if not settled or not published <= {shard.name for shard in settled}:
        raise DataAssetsError(
            f"{min(arriving & published or arriving)} changed less than {seconds} seconds ago, "
            "and may still be being copied."
        )
    return build.model_copy(update={"shards": settled}), sorted(arriving)


def _modified(shard: Shard) -> float:
    return max(entry.modified for entry in (shard.file, shard.sidecar) if entry)


def _address(build: Build, snapshot: str | None) -> str:
    return digest("fresh", build.dataset, fingerprint(build), snapshot)
