"""Brings other tools' caches into the store, and writes splits in their formats."""

import importlib
from types import ModuleType

from data_assets.store.snapshots import Manifest

# A format is a module of `formats`, with a function `read`, `write` or both.
IMPORTS = ("torch-shards", "tensordict", "finetrainers", "npy-chunks", "megatron", "webdataset")
EXPORTS = ("webdataset", "tensordict", "npy-chunks", "megatron")

IMPORTED = "imported"
"""The `encoder` in the recipe of an imported asset."""


def load_format(name: str) -> ModuleType:
    """Loaded late, so that the command line and Dagster's definitions start without torch."""
    return importlib.import_module(f"{__name__}.formats.{name.replace('-', '_')}")


def imported_format(manifest: Manifest) -> str | None:
    """The format that a snapshot was imported from, or None if it was built."""
    assets = [*manifest["latents"].values(), manifest["tokenizer"]]
    recipes = (asset["recipe"] for asset in assets if asset)
    return next((one["format"] for one in recipes if one.get("encoder") == IMPORTED), None)
