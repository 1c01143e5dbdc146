"""What training imports: a store's datasets, and loaders with an exact order."""

import importlib
from typing import TYPE_CHECKING, Any

from data_assets.errors import DataAssetsError
from data_assets.runtime.diffusion import DropConditions, Normalize, SampleLatents
from data_assets.runtime.latents import open_latents
from data_assets.runtime.loaders import eval_loader, train_loader
from data_assets.runtime.mixes import mix
from data_assets.runtime.seeding import current_step
from data_assets.runtime.tokens import open_tokens

if TYPE_CHECKING:
    from data_assets.runtime.precomputing import precompute
    from data_assets.runtime.samples import open_samples
    from data_assets.runtime.shapes import batch_by_shape
    from data_assets.runtime.streaming import stream_shards

__all__ = [
    "DataAssetsError",
    "DropConditions",
    "Normalize",
    "SampleLatents",
    "batch_by_shape",
    "current_step",
    "eval_loader",
    "mix",
    "open_latents",
    "open_samples",
    "open_tokens",
    "precompute",
    "stream_shards",
    "train_loader",
]

# Loaded when first named: those who train from latents or tokens need no webdataset or tar reader.
_LATE = {
    "batch_by_shape": "shapes",
    "open_samples": "samples",
    "precompute": "precomputing",
    "stream_shards": "streaming",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
