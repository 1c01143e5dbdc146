"""Loads an asset's encoder, built in or custom, and holds its results to the contract."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from data_assets.builders.config import LatentConfig
from data_assets.builders.config.encoders import BUILT_IN
from data_assets.builders.encoder_source import drop_bytecode
from data_assets.builders.latents.transfer import Tensors, Transfer
from data_assets.builders.recipes import Recipe
from data_assets.errors import DataAssetsError
from data_assets.shards.inputs import kind_of
from data_assets.store.tensors import BARE, DTYPES


class Encoder:
    def __init__(self, config: LatentConfig, recipe: Recipe, root: str, device: torch.device):
        self.config, self.device, self.root = config, device, root
        self.batch_size = config.batch_size
        try:
            factory = _import_factory(config.encoder, root)
            arguments = _arguments(factory, config, recipe)
            self.model = factory(device=device, **arguments)
        except Exception as error:
            what = f'model "{config.model}"' if config.model else f'encoder "{config.encoder}"'
            raise DataAssetsError(f"Cannot load the {what}: {self._describe(error)}") from error
        if not callable(self.model):
            raise DataAssetsError(f'"{config.encoder}" must return a callable that takes a batch.')
        self._autocast = config.precision != "float32" and "precision" not in arguments
        settings = self.extra("settings") or {}
        for key, value in settings.items():
            if getattr(config, key) not in (None, value):
                raise DataAssetsError(f'"{config.model}" takes "{key}: {value}". Remove that key.')
        self.config = config.model_copy(update=settings)
        self._transfer = Transfer(device)
        if config.compile:
            if (network := self.extra("network")) is None:
                self.model = torch.compile(self.model)
            else:
                network.compile()

    def extra(self, name: str) -> Any:
        """An optional attribute of a built-in encoder, or None."""
        return getattr(self.model, name, None) if self.config.encoder in BUILT_IN else None

    def __call__(self, inputs: Sequence[Sequence[Any]]) -> Callable[[], Tensors]:
        """Starts on one batch, given as a list of values for each input.

        Returns the call that waits for the results, and gives them as CPU tensors.
        """
        precision = getattr(torch, self.config.precision) if self._autocast else None
        with self._blamed(), torch.inference_mode():
            with torch.autocast(self.device.type, precision, enabled=self._autocast):
                result = self.model(*map(self._collate, inputs))
            fields = self._fields(result, len(inputs[0]))
            wait = self._transfer.fetch({k: self._for_storage(v) for k, v in fields.items()})
        return self._blamed()(wait)  # A GPU reports a fault only when it is waited for.

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, DataAssetsError):
            raise
        except Exception as error:
            raise DataAssetsError(
                f'The encoder "{self.config.encoder}" raised {self._describe(error)}'
            ) from error

    def _collate(self, values: Sequence[Any]) -> torch.Tensor | list[Any]:
        if not isinstance(values[0], np.ndarray):
            return list(values)
        return self._transfer.send(torch.from_numpy(np.ascontiguousarray(np.stack(values))))

    def _fields(self, result: Any, rows: int) -> Tensors:
        fields = dict(result) if isinstance(result, Mapping) else {BARE: result}
        for name, tensor in fields.items() or [(BARE, result)]:
            if not isinstance(tensor, torch.Tensor):
                problem = f"a {type(tensor).__name__}"
            elif tensor.shape[:1] != (rows,):
                problem = f"the wrong number of rows: shape {list(tensor.shape)} for {rows} samples"
            elif dtype_name(tensor) not in DTYPES:
                problem = f"{tensor.dtype}, which cannot be stored"
            elif not isinstance(name, str) or "/" in name or name == "__metadata__":
                problem = 'a field whose name is not text without "/"'
            else:
                continue
            field = "" if name == BARE else f" (field {name!r})"
            raise DataAssetsError(
                f'The encoder "{self.config.encoder}" returned {problem}{field}. It must return a '
                "tensor or a dict of tensors, batch first."
            )
        return fields

    def _for_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Always a copy: the encoder may reuse its buffer while this one is being written."""
        dtype = tensor.dtype
        if self.config.dtype and tensor.is_floating_point():
            dtype = getattr(torch, self.config.dtype)
        return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _describe(self, error: Exception) -> str:
        """The error, and the last line of the user's own code on the way to it."""
        if isinstance(error, DataAssetsError):
            return str(error)
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f" (at {frame.filename}, line {frame.lineno})"
            for frame in frames
            if self.config.encoder not in BUILT_IN
            and frame.filename.startswith(self.root)
            and "site-packages" not in frame.filename
        ]
        return f"{type(error).__name__}: {str(error).strip()}{own[-1] if own else ''}"


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _import_factory(encoder: str, root: str) -> Callable[..., Any]:
    if encoder in BUILT_IN:
        return importlib.import_module(f"{__package__}.encoders.{encoder}").build
    module, _, name = encoder.partition(":")
    sys.path.insert(0, root)
    drop_bytecode(encoder, root)
    return getattr(importlib.import_module(module), name)


def _arguments(factory: Callable[..., Any], config: LatentConfig, recipe: Recipe) -> dict[str, Any]:
    """The options and the model, and whatever else the factory's signature asks for by name."""
    arguments: dict[str, Any] = dict(config.options)
    offered: dict[str, Any] = {"precision": getattr(torch, config.precision)}
    takes = inspect.signature(factory).parameters
    if model := recipe.model:
        arguments["model"] = model.name
        offered |= {"subfolder": model.subfolder, "revision": model.revision}
    if config.encoder in BUILT_IN:
        offered["kind"] = kind_of(config.input[0])
    if recipe.tokenizer:
        arguments["tokenizer"] = recipe.tokenizer
    # What the user set is passed in any case: a factory that cannot take it must not ignore it.
    asked = {*takes, *(key for key in ("subfolder", "revision") if getattr(config, key))}
    return {key: value for key, value in offered.items() if key in asked} | arguments
