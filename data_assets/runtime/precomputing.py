"""Encodes inside the trainer: a window of samples at a time, with one encoder in memory."""

import gc
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data_assets.errors import DataAssetsError
from data_assets.runtime.arguments import whole
from data_assets.runtime.fingerprints import of_code, of_value
from data_assets.runtime.hashing import key_of
from data_assets.runtime.ranks import find_ranks
from data_assets.runtime.seeding import borrowed_generators
from data_assets.runtime.windows import DiskWindow, MemoryWindow

Encoder = Callable[[Any, torch.Generator], Any]


def precompute(
    samples: Iterable[Any],
    encoders: Mapping[str, Callable[[], Encoder]],
    *,
    window: int = 512,
    once: bool = False,
    directory: str | os.PathLike[str] | None = None,
    seed: int = 0,
    recipe: Any = None,
    group: "dist.ProcessGroup | None" = None,
) -> Iterator[dict[str, Any]]:
    """For each of this rank's samples, yields every encoder's result under the encoder's name.

    Args:
        encoders: By name, a function that loads a model and returns `encode(sample, generator)`.
        window: How many samples are encoded each time that the models are loaded.
        once: Cycles over the first window for ever, in place of taking the next.
        directory: Keeps results there and not in memory, for this run and for later ones.
        recipe: Whatever decides the results and cannot be seen in the loading functions.
        group: The data-parallel group. Processes of equal rank in theirs get equal generators.
    """
    if (
        not isinstance(encoders, Mapping)
        or not encoders
        or not all(map(callable, encoders.values()))
    ):
        raise DataAssetsError(
            'encoders takes functions that load a model, by name: {"text": load_text_encoder}.'
        )
    for name, load in encoders.items():
        if _needs_arguments(load):
            raise DataAssetsError(
                f'"{name}" takes arguments, as an encoder does. Give a function of none that loads '
                "the model and returns the encoder, so that the model can be freed."
            )
    window, seed = whole("window", window), whole("seed", seed, 0)
    ranks, remaining = find_ranks(None, None, group), iter(samples)
    facts = {}
    if directory is not None:
        facts = {f'the encoder "{name}"': of_code(name, load) for name, load in encoders.items()}
        facts |= {"seed=": str(seed), "recipe=": of_value(recipe), "group=": str(ranks.rank)}

    def results_of(number: int) -> MemoryWindow | DiskWindow | None:
        ranks.confirm()
        if not (taken := list(itertools.islice(remaining, window))):
            return None
        results: MemoryWindow | DiskWindow = MemoryWindow(len(taken))
        if directory is not None:
            # By global rank, since model-parallel peers must not write each other's files.
            folder = Path(directory).expanduser() / f"rank-{find_ranks(None, None, None).rank}"
            made_from = facts | {"window=": str(window), "the samples": of_value(taken)}
            results = DiskWindow(folder / f"window-{number}", list(encoders), len(taken), made_from)
            if results.reusable():
                return results
        with results.writing() as keep:
            for name, load in encoders.items():
                seeds = [
                    key_of(seed, ranks.rank, name, number * window + i) for i in range(len(taken))
                ]
                _encode(name, load, taken, seeds, keep)
                gc.collect()  # Hooks and wrappers put most models in a cycle of references.
                if torch.accelerator.is_available():
                    torch.get_device_module().empty_cache()
        return results

    def items() -> Iterator[dict[str, Any]]:
        for number in itertools.count():
            if (results := results_of(number)) is None:
                if number:
                    return
                raise DataAssetsError(
                    f"Rank {ranks.rank} has no samples to precompute. Give it some."
                )
            yield from results
            while once:
                yield from results
            del results  # Or two windows would be in memory while the next is encoded.

    return items()


def _needs_arguments(load: Callable[..., Any]) -> bool:
    try:
        inspect.signature(load.forward if isinstance(load, torch.nn.Module) else load).bind()
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)  # The other means that it has no signature.
    return False


def _encode(
    name: str,
    load: Callable[[], Encoder],
    samples: Sequence[Any],
    seeds: Sequence[int],
    keep: Callable[[str, int, Any], None],
) -> None:
    # The model's dropout must draw the same numbers whether results were encoded or reused.
    device = (
        torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    )
    with borrowed_generators(device) as reseed, torch.no_grad():
        if not callable(encode := load()):
            raise DataAssetsError(
                f'Loading "{name}" gave a {type(encode).__name__}. Return a function of a sample '
                "and a generator."
            )
        for index, (sample, seed) in enumerate(zip(samples, seeds, strict=True)):
            reseed(key_of("global", seed))
            keep(name, index, _plain(encode(sample, torch.Generator().manual_seed(seed)), name))


def _plain(value: Any, name: str) -> Any:
    """A copy on the CPU that keeps no model alive, and that loads with `weights_only=True`."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return tensor.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: _plain(inner, name) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        copies = [_plain(inner, name) for inner in value]
        return copies if isinstance(value, list) else tuple(copies)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise DataAssetsError(
        f'The encoder "{name}" returned a {type(value).__name__}. Return tensors, numbers and '
        "text, alone or in dicts and lists."
    )
