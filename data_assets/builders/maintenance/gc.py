"""Finds and removes what no kept snapshot uses."""

import itertools
import time
from dataclasses import dataclass

from data_assets.builders.maintenance.leases import all_leases, maintaining
from data_assets.store import Store, snapshots

KEEP_DAYS = 30.0
_DAY = 24 * 60 * 60


@dataclass(frozen=True)
class Garbage:
    snapshots: list[tuple[str, str]]
    """Dataset and id."""
    stages: list[dict[str, int]]
    """Paths and sizes. What refers to a file comes a stage before it, so gc may be killed."""

    @property
    def files(self) -> dict[str, int]:
        return {path: size for stage in self.stages for path, size in stage.items()}


def collect_garbage(store: Store, keep_days: float = KEEP_DAYS) -> Garbage:
    with maintaining(store):
        garbage = find_garbage(store, keep_days)
        for stage in garbage.stages:
            store.each(store.delete, stage)
    return garbage


def find_garbage(store: Store, keep_days: float = KEEP_DAYS) -> Garbage:
    """Whatever was written within `keep_days` stays too: it is the work of unfinished builds."""
    since = time.time() - keep_days * _DAY
    catalog, records, files = (store.walk(name) for name in ("datasets", "records", "files"))
    used: set[str] = set()
    doomed: list[tuple[str, str]] = []
    publications = []
    for dataset in snapshots.datasets(store):
        history = snapshots.history(store, dataset)
        entries = list(history.values())
        snapshots.read_manifest(store, dataset)  # Without the latest, all would look unused.
        kept = {entries[-1]["snapshot"], *snapshots.stored(store, dataset, "pins")}
        kept |= {
            entry["snapshot"]
            for entry, successor in itertools.pairwise(entries)
            if successor["published"] > since
        }
        for name in snapshots.stored(store, dataset):
            if name in kept:
                used.update(
                    snapshots.files_of(store, snapshots.read_manifest(store, dataset, name))
                )
            else:
                doomed.append((dataset, name))
        publications += [path for path, entry in history.items() if entry["snapshot"] not in kept]

    needs = {
        path: set(record["files"])
        for path, record in zip(records, store.each(store.read_json, records), strict=True)
        if record
    }
    for path, entry in records.items():
        if entry.modified > since:
            used |= needs[path]
    stale = [
        path
        for path, entry in records.items()
        if entry.modified <= since and not (needs[path] and needs[path] <= used)
    ]
    unused = [path for path, entry in files.items() if path not in used and entry.modified <= since]
    leases = store.walk("leases")
    dead = [path for path, lease in all_leases(store).items() if not lease and path in leases]
    scratch = store.walk("scratch")
    entries_by_path = catalog | records | files | leases | scratch
    manifests = [snapshots.manifest_path(*snapshot) for snapshot in doomed]
    stages = [publications, manifests, stale, [*unused, *dead, *scratch]]
    return Garbage(doomed, [{path: entries_by_path[path].size for path in s} for s in stages])
