"""Per-channel statistics of stored latents."""

import numpy as np

from data_assets.errors import DataAssetsError
from data_assets.runtime.batches import Key
from data_assets.runtime.dataset import Dataset
from data_assets.runtime.order import Stored


def channel_moments(
    dataset: Dataset, key: Key, std_key: Key, axis: int, samples: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance along a sample's `axis`. For a VAE, they are those of its draws."""
    asset = key[0]
    count, total, squares = 0, np.float64(0), np.float64(0)
    for bucket in dataset._buckets():
        share = min(bucket.size, -(-samples * bucket.size // len(dataset)))
        ids = Stored(bucket).ids(np.arange(share) * bucket.size // share)
        unread = [k for k, f in bucket.layout.items() if k not in (key, std_key) and f.shape]
        for start in range(0, share, 32):
            some = ids[start : start + 32]
            columns = dataset._read(some, dict.fromkeys(unread, np.empty((len(some), 0), np.int64)))
            rows = columns.get(("present", asset), slice(None))
            mean = columns[key][rows].double().numpy()
            std = columns[std_key][rows].double().numpy() if std_key in columns else 0
            # NumPy sums in one thread, so every rank gets the same bits whatever its cores.
            channels = axis + 1 if axis >= 0 else axis + mean.ndim
            others = tuple(a for a in range(mean.ndim) if a != channels)
            count += int(np.prod([mean.shape[a] for a in others]))
            total = total + mean.sum(others)
            squares = squares + (mean**2 + std**2).sum(others)
    if not count:
        raise DataAssetsError(
            f'No sample that was read from {dataset._split} has "{asset}". Raise samples=, '
            "or give Normalize a shift and a scale."
        )
    return np.asarray(total / count), np.asarray(squares / count - (total / count) ** 2)
