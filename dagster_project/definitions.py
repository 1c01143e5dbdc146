"""What `workspace.yaml` loads."""

from dagster_project import build_definitions, default_config

defs = build_definitions(default_config())
