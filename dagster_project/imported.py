import dagster as dg

from data_assets.builders.project import Project


def imported_assets(project: Project) -> list[dg.AssetSpec]:
    return []
