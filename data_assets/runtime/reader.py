"""The work of a loader's workers: from a plan to the columns of its batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from data_assets.errors import DataAssetsError
from data_assets.runtime.batches import Columns, flatten, interleave, stack, to_sample
from data_assets.runtime.mixes import Mix
from data_assets.runtime.schedule import Plan
from data_assets.runtime.seeding import borrowed_generators, making_batch
from data_assets.runtime.views import Views

Transform = Callable[[TensorDict], Any]


class Reader(torch.utils.data.Dataset):
    def __init__(self, mix: Mix, views: Views | None, transform: Transform | None) -> None:
        self._mix, self._views, self._transform = mix, views, transform

    def __len__(self) -> int:
        return len(self._mix)

    def __getitem__(self, plan: Plan) -> Columns:
        labels: Columns = {("id",): torch.from_numpy(plan.ids.copy())}
        if self._mix._named:
            labels["source",] = torch.from_numpy(plan.sources.copy())
        if plan.valid is not None:
            labels["valid",] = torch.from_numpy(plan.valid)
        with making_batch(plan.step, plan.seeds):
            if self._mix._per_sample:
                slots = [np.flatnonzero(plan.sources == s) for s in np.unique(plan.sources)]
                columns = interleave([self._read(plan, rows) for rows in slots], slots)
            else:
                columns = self._read(plan, slice(None))
            if self._transform is not None:
                samples = (to_sample(columns | labels, row) for row in range(len(plan.ids)))
                seeds, names = plan.seeds.tolist(), plan.ids.tolist()
                columns = transformed(self._transform, samples, seeds, names)
        return _Parcel(columns | labels)

    def _read(self, plan: Plan, rows: np.ndarray | slice) -> Columns:
        source, ids = int(plan.sources[rows][0]), plan.ids[rows]
        if self._views:
            columns = self._views.read(source, ids, plan.seeds[rows], plan.views)
        else:
            with making_batch(plan.step, plan.seeds[rows]):  # For a source's own transform.
                columns = self._mix._read(source, ids, {})
        if plan.valid is not None:
            self._mix._datasets[source]._mask(columns, ~plan.valid[rows])
        return columns


def transformed(
    transform: Callable[[Any], Any],
    samples: Iterable[Any],
    seeds: Iterable[int],
    names: Sequence[object],
) -> Columns:
    """The results for each sample under its seed, stacked. `names` are for errors."""
    results = []
    with borrowed_generators() as reseed:
        for sample, seed, name in zip(samples, seeds, names, strict=False):
            reseed(seed)
            try:
                result = transform(sample)
            except StopIteration as error:  # The loop would take it for the end of the data.
                raise DataAssetsError(
                    f"The transform raised StopIteration on the sample {name!r}. Give its next() "
                    "a default, or an iterator that does not run out."
                ) from error
            except Exception as error:
                error.add_note(f"The transform was given the sample {name!r}.")
                raise
            if not isinstance(result, Mapping):
                raise DataAssetsError(
                    f"The transform returned {type(result).__name__}. Return the sample, as a "
                    "dict or a TensorDict. To leave samples out, use select."
                )
            results.append(flatten(result))
    return stack(results)


class _Parcel(dict):
    """Leaves a worker with its small tensors inline: shared memory costs a descriptor for each."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, ({key: c.numpy() if _is_small(c) else c for key, c in self.items()},)


def _is_small(column: Any) -> bool:
    plain = torch.bool, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64
    return (
        isinstance(column, torch.Tensor)
        and column.nbytes <= 1 << 16
        and column.dtype in plain
        and not column.requires_grad
    )


def _unwrap(columns: Columns) -> Columns:
    return {k: torch.from_numpy(c) if isinstance(c, np.ndarray) else c for k, c in columns.items()}
