"""The step and the seeds that transforms run under."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

from data_assets.errors import DataAssetsError

_BATCH: ContextVar[tuple[int, np.ndarray]] = ContextVar("batch")


def current_step() -> int:
    """In a transform or a view sampler: the step that the batch is for, counted from 0.

    It is that step however far ahead the workers are. In evaluation it counts that loop's batches.
    """
    return _batch()[0]


def current_seeds() -> np.ndarray:
    """A seed for each row of the batch, which depends on the sample's position alone."""
    return _batch()[1]


def _batch() -> tuple[int, np.ndarray]:
    try:
        return _BATCH.get()
    except LookupError:
        raise DataAssetsError(
            "No loader is making a batch here. Pass this code to a loader as transform= or in "
            "batch_transforms=. In the training loop, the step is loader.step."
        ) from None


class making_batch:
    """A class, since it runs for every batch and `contextmanager` costs several times as much."""

    def __init__(self, step: int, seeds: np.ndarray) -> None:
        self._batch = step, seeds

    def __enter__(self) -> None:
        self._token = _BATCH.set(self._batch)

    def __exit__(self, *error: object) -> None:
        _BATCH.reset(self._token)


@contextmanager
def borrowed_generators(device: torch.device | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds Python, NumPy and torch, and afterwards restores all three.

    Without workers, transforms share these generators with the model's dropout.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    python, numpy = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in generators]

    def reseed(seed: int) -> None:
        # Python and NumPy share an algorithm, so equal seeds would give equal draws.
        random.seed(seed)
        np.random.seed(seed >> 32)
        for generator in generators:
            generator.manual_seed(seed)

    try:
        yield reseed
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
