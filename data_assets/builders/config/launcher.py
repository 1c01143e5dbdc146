"""The `launcher:` section."""

from typing import Literal

from data_assets.builders.config.section import Count, Section


class LauncherConfig(Section):
    kind: Literal["local"] = "local"
    nproc_per_node: Count | Literal["auto"] = "auto"
