"""The one way by which a draft becomes the latest snapshot."""

from data_assets.builders.freshness import mark_fresh
from data_assets.builders.snapshot.checks import CHECKS
from data_assets.builders.snapshot.draft import Draft
from data_assets.builders.snapshot.manifest import write_manifest
from data_assets.errors import DataAssetsError
from data_assets.store import snapshots


def require_publishable(draft: Draft) -> None:
    for check in CHECKS:
        if (finding := check(draft)) and finding.blocks:
            raise DataAssetsError(f'"{draft.build.dataset}" is not published. {finding.message}')


def publish_draft(draft: Draft) -> str:
    """Returns the id of the latest snapshot. Checks again, since Dagster can be told not to."""
    require_publishable(draft)
    build, manifest = draft.build, write_manifest(draft)
    latest = snapshots.publish(build.store, manifest, started=build.started)
    mark_fresh(build, manifest)
    return latest
