"""What training imports: a store's datasets, and loaders with an exact order."""

from data_assets.errors import DataAssetsError
from data_assets.runtime.diffusion import DropConditions, Normalize, SampleLatents
from data_assets.runtime.latents import open_latents
from data_assets.runtime.loaders import eval_loader, train_loader
from data_assets.runtime.mixes import mix
from data_assets.runtime.seeding import current_step
from data_assets.runtime.tokens import open_tokens

__all__ = [
    "DataAssetsError",
    "DropConditions",
    "Normalize",
    "SampleLatents",
    "current_step",
    "eval_loader",
    "mix",
    "open_latents",
    "open_tokens",
    "train_loader",
]
