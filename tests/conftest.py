import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.projects import Workspace

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    DAGSTER_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    PIP_DISABLE_PIP_VERSION_CHECK="1",
)
for variable in ("DAGSTER_HOME", "DATA_ASSETS_CONFIG"):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty project, in a folder whose name would break a shell command or a glob."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Workspace(tmp_path / "it's [a] $(project); é")
