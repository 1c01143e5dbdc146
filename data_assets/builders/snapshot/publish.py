"""The one way by which a draft becomes the latest snapshot."""

from typing import cast

from data_assets.builders.exchange import imported_format
from data_assets.builders.freshness import mark_fresh
from data_assets.builders.snapshot.checks import CHECKS
from data_assets.builders.snapshot.draft import Draft
from data_assets.builders.snapshot.manifest import write_manifest
from data_assets.errors import DataAssetsError
from data_assets.store import snapshots
from data_assets.store.snapshots import Manifest


def require_publishable(draft: Draft) -> None:
    store, dataset = draft.build.store, draft.build.dataset
    # The latest may be lost to a repair, and this very build be about to restore it.
    path = snapshots.manifest_path(dataset, snapshots.latest(store, dataset) or "none")
    if (latest := store.read_json(path)) and imported_format(cast(Manifest, latest)):
        raise DataAssetsError(
            f'"{dataset}" in {store.root} was imported, and this build would replace it. '
            "Give the dataset another name in the config."
        )
    for check in CHECKS:
        if (finding := check(draft)) and finding.blocks:
            raise DataAssetsError(f'"{dataset}" is not published. {finding.message}')


def publish_draft(draft: Draft) -> str:
    """Returns the id of the latest snapshot. Checks again, since Dagster can be told not to."""
    require_publishable(draft)
    build, manifest = draft.build, write_manifest(draft)
    latest = snapshots.publish(build.store, manifest, started=build.started)
    mark_fresh(build, manifest)
    return latest
