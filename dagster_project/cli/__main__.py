"""`python -m dagster_project.cli`, for where the command is not on the PATH."""

import sys

from dagster_project.cli import main

sys.exit(main())
