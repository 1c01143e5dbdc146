"""The commands that read and change nothing."""

from argparse import Namespace
from typing import Any

from dagster_project.cli.commands import Commands, print_json, printable, size
from data_assets.builders.inspection import describe
from data_assets.builders.project import Project
from data_assets.errors import listing
from data_assets.store.tensors import BARE


def register(commands: Commands) -> None:
    parser = commands.add("inspect", inspect)
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--snapshot", metavar="ID", help="default: the latest")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def inspect(arguments: Namespace) -> None:
    """show what a dataset's snapshot holds"""
    found = describe(Project(arguments.config).store, arguments.dataset, arguments.snapshot)
    if arguments.json:
        print_json(found)
    else:
        _print_snapshot(found)


def _print_snapshot(found: dict[str, Any]) -> None:
    print(
        f"{found['dataset']}: snapshot {found['snapshot']}, "
        f"{found['shards']:,} shards, {size(found['bytes'])}"
    )
    for split, count in found["samples"].items():
        tokens = f", {found['tokens'][split]:,} tokens" if found["tokens"] else ""
        print(f"  {split:<6}{count:,} samples{tokens}")
    for name, latents in found["latents"].items():
        shapes = (
            ", ".join(
                f"{field} {dtype}{shape}".removeprefix(f"{BARE} ")
                for field, (dtype, shape) in fields.items()
                if "/" not in field
            )
            for fields in latents["shapes"]
        )
        print(f"latents/{name} ({latents['recipe']['encoder']}){listing(shapes)}")
    if found["filtered"]:
        print(f"filtered: {found['filtered']:,}")
    rejected = (printable("{shard}: {key}: {reason}".format(**row)) for row in found["rejected"])
    print(f"rejected: {len(found['rejected']):,}{listing(rejected, most=20)}")
