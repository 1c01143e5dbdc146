"""The resource that gives all steps of a run the same frozen build, under a lease."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dagster as dg
from pydantic import PrivateAttr

from dagster_project.jobs import BACKFILL_TAG, FINGERPRINT_TAG
from data_assets.builders.build import Build
from data_assets.builders.freshness import freeze_settled
from data_assets.builders.maintenance.leases import building
from data_assets.builders.project import Project
from data_assets.errors import DataAssetsError, explain, listing
from data_assets.store import digest


class Builds(dg.ConfigurableResource):
    config_path: str
    _builds: dict[str, Build] = PrivateAttr(default_factory=dict)
    _leases: ExitStack = PrivateAttr(default_factory=ExitStack)

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._builds.clear()
        self._leases.close()

    @contextmanager
    def step(self, context: dg.AssetExecutionContext, dataset: str) -> Iterator[Build]:
        """Gives the build, and turns a fault that the user can mend into a failure that says so."""
        try:
            if dataset not in self._builds:
                project = Project(self.config_path)
                lease = building(project.store, dataset, context.log, context.run.run_id)
                self._leases.enter_context(lease)
                self._builds[dataset] = _freeze(context, project, dataset)
            yield self._builds[dataset]
        except (DataAssetsError, OSError) as error:
            raise dg.Failure(explain(error)) from None


def _freeze(context: dg.AssetExecutionContext, project: Project, dataset: str) -> Build:
    tags = context.run.tags
    if FINGERPRINT_TAG in tags:
        build, arriving = freeze_settled(project, dataset)
        if arriving:
            context.log.info(f"Left for a later run, as they may be arriving:{listing(arriving)}")
        return build
    if BACKFILL_TAG not in tags or context.run.parent_run_id:
        return Build.freeze(project, dataset)
    # The UI's backfills publish in a later run, which must not wait for newer shards.
    record = project.store.ensure(
        digest("backfill", tags[BACKFILL_TAG], dataset),
        lambda: {"files": {}, "build": Build.freeze(project, dataset).model_dump(mode="json")},
    )
    return Build.model_validate(record["build"])
