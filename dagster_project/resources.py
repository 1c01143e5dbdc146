"""The resource that gives all steps of a run the same frozen build."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from pydantic import PrivateAttr

from data_assets.builders.build import Build
from data_assets.builders.project import Project
from data_assets.errors import DataAssetsError, explain
from data_assets.store import digest


class Builds(dg.ConfigurableResource):
    config_path: str
    _builds: dict[tuple[str, str], Build] = PrivateAttr(default_factory=dict)

    @contextmanager
    def step(self, context: dg.AssetExecutionContext, dataset: str) -> Iterator[Build]:
        """Gives the build, and turns a fault that the user can mend into a failure that says so."""
        try:
            key = (context.run.run_id, dataset)
            if key not in self._builds:
                self._builds[key] = self._freeze(context.run, dataset)
            yield self._builds[key]
        except (DataAssetsError, OSError) as error:
            raise dg.Failure(explain(error)) from None

    def _freeze(self, run: dg.DagsterRun, dataset: str) -> Build:
        project = Project(self.config_path)
        backfill = run.tags.get("dagster/backfill")
        if backfill is None or run.parent_run_id:
            return Build.freeze(project, dataset)
        # The UI's backfills publish in a later run, which must not wait for newer shards.
        record = project.store.ensure(
            digest("backfill", backfill, dataset),
            lambda: {"files": {}, "build": Build.freeze(project, dataset).model_dump(mode="json")},
        )
        return Build.model_validate(record["build"])
