"""The `data-assets` command. Each module here adds its commands with `register`."""

import argparse
import signal
import sys
from collections.abc import Sequence

from dagster_project import default_config
from dagster_project.cli import build, exchange, look, pack, upkeep
from dagster_project.cli.commands import Commands
from data_assets.errors import DataAssetsError, explain


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="data-assets", description="Builds training data, as datasets.yaml describes it."
    )
    commands = Commands(parser, default_config())
    for module in (build, look, upkeep, pack, exchange):
        module.register(commands)
    arguments = parser.parse_args(argv)
    # A scheduler's SIGTERM then ends a run as tidily as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        return 141
    except (DataAssetsError, OSError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Finished parts are kept.", file=sys.stderr)
        return 130
    return 0
