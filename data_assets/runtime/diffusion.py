"""Batch transforms for what diffusion trainers do to every batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal

import torch
from tensordict import TensorDict

from data_assets.errors import DataAssetsError, choices
from data_assets.runtime.arguments import one_of
from data_assets.runtime.batches import Key, flatten, show
from data_assets.runtime.hashing import key_of, scramble, uniform
from data_assets.runtime.latents import Latents
from data_assets.runtime.mixes import Mix
from data_assets.runtime.seeding import current_seeds

BatchTransform = Callable[[TensorDict], Any]


class BuiltIn(ABC):
    """A batch transform that is shown the loader's data first, and may refuse it."""

    @abstractmethod
    def _bind(self, mix: Mix) -> BatchTransform: ...


class SampleLatents(BuiltIn):
    """Adds `batch[asset, "sample"]`, a draw from the stored `mean` and `std`."""

    def __init__(self, asset: str) -> None:
        self._asset = asset

    def _bind(self, mix: Mix) -> BatchTransform:
        for dataset in _holders(mix, self._asset).values():
            if not all({"mean", "std"} <= set(s) for s in dataset._asset(self._asset)["shapes"]):
                raise DataAssetsError(
                    f'"{self._asset}" in {dataset._split} has no "mean" and "std" to draw from. '
                    "Name an asset that a VAE made."
                )
        return partial(self._apply, key_of("sample", self._asset))

    def _apply(self, salt: int, batch: TensorDict) -> TensorDict:
        if (mean := batch.get((self._asset, "mean"), None)) is None:
            return batch
        noise = torch.empty_like(mean, dtype=_working(mean), memory_format=torch.contiguous_format)
        generator = torch.Generator(mean.device)
        # Row by row, so that a sample's noise does not depend on who shares its batch.
        for row, seed in zip(noise, scramble(salt, current_seeds()).tolist(), strict=True):
            row.normal_(generator=generator.manual_seed(seed))
        sample = noise.mul_(batch[self._asset, "std"]).add_(mean).to(mean.dtype)
        return batch.set((self._asset, "sample"), sample)


class Normalize(BuiltIn):
    """Makes an asset's latents `(latent - shift) * scale`; a `std` is only scaled.

    `by` is as in `dataset.normalization`, asked of each source, or one `(shift, scale)` for all.
    """

    def __init__(
        self, asset: str, by: Literal["model", "train"] | tuple[Any, Any] = "model"
    ) -> None:
        if not (isinstance(by, tuple) and len(by) == 2):
            one_of("by", by, ("model", "train"))
        self._asset, self._by = asset, by

    def _bind(self, mix: Mix) -> BatchTransform:
        pairs = {
            source: self._by
            if isinstance(self._by, tuple)
            else dataset.normalization(self._asset, self._by)
            for source, dataset in _holders(mix, self._asset).items()
        }
        shifts, scales = (
            _BySource({source: torch.as_tensor(pair[i]) for source, pair in pairs.items()}, mix)
            for i in (0, 1)
        )
        return partial(self._apply, shifts, scales)

    def _apply(self, shifts: "_BySource", scales: "_BySource", batch: TensorDict) -> TensorDict:
        present = batch.get(("present", self._asset), None)
        for key, latent in _tensors(batch, self._asset).items():
            if key[1:] in ((), ("mean",), ("std",), ("sample",)):
                result = latent.to(_working(latent))
                if key[1:] != ("std",):
                    result = result - shifts.rows(batch, latent)
                result = result * scales.rows(batch, latent)
                if present is not None:
                    result = result * _per_row(present, latent)
                batch.set(key, result.to(latent.dtype) if latent.is_floating_point() else result)
        return batch


class DropConditions(BuiltIn):
    """Replaces the assets together, in each row with probability `p`.

    `fill` is "zeros", or "empty" for the stored empty prompt. `batch["dropped", asset]` says where.
    """

    def __init__(
        self, assets: str | Sequence[str], p: float, fill: Literal["zeros", "empty"] = "zeros"
    ) -> None:
        one_of("fill", fill, ("zeros", "empty"))
        if not isinstance(p, Real) or not 0 <= float(p) <= 1:
            raise DataAssetsError(f"p is {p!r}. Give a probability from 0 to 1.")
        self._assets: list[str] = [assets] if isinstance(assets, str) else list(assets)
        self._p: float = p
        self._fill: str = fill
        if not self._assets:
            raise DataAssetsError("DropConditions has no asset to drop. Name at least one.")

    def _bind(self, mix: Mix) -> BatchTransform:
        empties: dict[Key, dict[int, torch.Tensor]] = {}
        for asset in self._assets:
            for source, dataset in _holders(mix, asset).items():
                if self._fill == "empty":
                    for key, value in flatten({asset: dataset.empty(asset)}).items():
                        empties.setdefault(key, {})[source] = value
        for key, values in empties.items():
            shapes = {b.layout[key].shape for source in values for b in mix._buckets(source)}
            if len(shapes | {tuple(value.shape) for value in values.values()}) > 1:
                raise DataAssetsError(
                    f'The empty prompt cannot stand in for "{show(key)}", whose shapes differ. '
                    'Encode every prompt to one max_length, or use fill="zeros".'
                )
        fills = {key: _BySource(values, mix) for key, values in empties.items()}
        return partial(self._apply, key_of("drop", sorted(self._assets)), fills)

    def _apply(self, salt: int, fills: dict[Key, "_BySource"], batch: TensorDict) -> TensorDict:
        dropped = torch.from_numpy(uniform(salt, current_seeds()) < self._p)
        dropped = dropped.to(batch["id"].device, non_blocking=True)
        for asset in self._assets:
            for key, value in _tensors(batch, asset).items():
                fill = fills[key].rows(batch, value) if key in fills else value.new_zeros(())
                batch.set(key, torch.where(_per_row(dropped, value), fill.to(value.dtype), value))
            # An earlier group may have dropped the same asset.
            batch.set(("dropped", asset), dropped | batch.get(("dropped", asset), False))
        return batch


class _BySource:
    """A constant for each source, which follows the batches to their device."""

    def __init__(self, values: dict[int, torch.Tensor], mix: Mix) -> None:
        # A source without the asset gives only zeros that are marked absent, or nothing.
        some = next(iter(values.values()))
        every = [values.get(source, some) for source in range(len(mix.sources))]
        try:
            self._table = torch.stack(torch.broadcast_tensors(*every))
        except RuntimeError:
            raise DataAssetsError(
                "The sources' latents have different channels under one name. Use one encoder for "
                "all of them, or name their assets differently."
            ) from None

    def rows(self, batch: TensorDict, like: torch.Tensor) -> torch.Tensor:
        self._table = self._table.to(like.device)
        rows = self._table[batch["source"]] if len(self._table) > 1 else self._table
        while rows.ndim > like.ndim:  # Given with a batch axis of its own, as in [1, C, 1, 1].
            rows = rows.flatten(0, 1)
        return rows.reshape(len(rows), *[1] * (like.ndim - rows.ndim), *rows.shape[1:])


def _holders(mix: Mix, asset: str) -> dict[int, Latents]:
    """The sources that have the asset."""
    latents = {
        n: dataset for n, dataset in enumerate(mix._datasets) if isinstance(dataset, Latents)
    }
    if holders := {n: dataset for n, dataset in latents.items() if asset in dataset._assets}:
        return holders
    known = [name for dataset in latents.values() for name in dataset._assets]
    raise DataAssetsError(f'The loader\'s data has no asset "{asset}". {choices(asset, known)}')


def _tensors(batch: TensorDict, asset: str) -> dict[Key, torch.Tensor]:
    value = batch.get(asset, None)
    return {} if value is None else flatten({asset: value})


def _per_row(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def _working(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
