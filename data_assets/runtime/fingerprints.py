"""Digests of the samples and of the loading functions that precomputed results were made from."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict

from data_assets.errors import DataAssetsError
from data_assets.store import checksum, digest

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf"}
_SETTINGS = str, bytes, int, float, type(None), os.PathLike, Enum, torch.dtype


def of_value(value: Any) -> str:
    """By content. A path to a file stands for that file's bytes."""
    if isinstance(value, bytes | bytearray):
        return checksum(bytes(value))
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):
        with open(value, "rb") as file:
            return checksum(file)
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        return digest(str(value.dtype), value.shape, of_value(flat.view(torch.uint8).numpy()))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return digest(value.dtype.str, value.shape, checksum(value.tobytes()))
    if isinstance(value, Image.Image):
        return digest(value.mode, value.size, value.getpalette(), checksum(value.tobytes()))
    if isinstance(value, TensorDict):
        return of_value({key: value[key] for key in value.keys()})  # noqa: SIM118 (iterates rows)
    if isinstance(value, Mapping):
        # Webdataset's `__url__` would stand for the bytes of the sample's whole shard.
        return digest({repr(k): of_value(inner) for k, inner in value.items() if k != "__url__"})
    if isinstance(value, list | tuple):
        return digest(list(map(of_value, value)))
    if dataclasses.is_dataclass(value):
        return of_value({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, _SETTINGS):
        return digest(repr(value))
    raise DataAssetsError(
        f"With directory=, samples and recipe= are compared with an earlier run's, and a "
        f"{type(value).__name__} cannot be. Use paths, bytes, text, numbers, arrays and images."
    )


def of_code(load: Callable[..., Any]) -> str:
    """Of a function, the user's code that it reaches, and the settings that all this names.

    It must be known without a call, which would load the model.
    """
    names: set[str] = set()
    while True:  # A helper that is met late may read a setting of an object that was met early.
        known, description = len(names), _Walk(names).describe(load)
        if len(names) == known:
            return digest(description)


class _Walk:
    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._seen: dict[int, Any] = {}
        self._in_function = False

    def describe(self, value: Any) -> Any:
        if isinstance(value, _SETTINGS):
            return [repr(value), _weights(value)]
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value  # Kept alive, so that no other value gets its id.
        if isinstance(value, torch.Tensor | np.ndarray):
            return of_value(value)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, Mapping):
            return [(self.describe(key), self.describe(inner)) for key, inner in value.items()]
        if isinstance(value, list | tuple):
            is_log = isinstance(value, list) and "append" in self._names
            return None if is_log else list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            return sorted(digest(self.describe(one)) for one in value)
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, staticmethod | classmethod | FunctionType | type | ModuleType):
            return self._definition(value)
        # Of a config, only what the code reads: another learning rate then encodes nothing.
        weights = value.state_dict() if isinstance(value, torch.nn.Module) else None
        return [type(value).__name__, self._attributes(value), self.describe(weights)]

    def _definition(self, value: Any) -> Any:
        if not isinstance(value, ModuleType) and hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        if self._in_function and _is_library(value):
            return value.__name__
        if not isinstance(value, FunctionType):
            return self._attributes(value, "__init__")
        code, outer, self._in_function = value.__code__, self._in_function, True
        self._names.update(used := sorted(set(_names(code))))
        reached = {name: value.__globals__[name] for name in used if name in value.__globals__}
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that is assigned later has no value yet.
                reached[name] = cell.cell_contents
        settings = self.describe((value.__defaults__, value.__kwdefaults__, reached))
        self._in_function = outer
        return [_instructions(code), settings]

    def _attributes(self, value: Any, *also: str) -> dict[str, Any]:
        names = sorted({*self._names, "__call__", "forward", *also})
        found = {name: inspect.getattr_static(value, name, None) for name in names}
        return {name: self.describe(one) for name, one in found.items() if one is not None}


def _is_library(definition: Any) -> bool:
    module = inspect.getmodule(definition)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(installed) or name.partition(".")[0] in {*sys.stdlib_module_names, "data_assets"}


def _instructions(constant: Any) -> Any:
    """Without file names or line numbers, so that a comment changes nothing."""
    if isinstance(constant, CodeType):
        return [
            constant.co_code.hex(),
            constant.co_names,
            [*map(_instructions, constant.co_consts)],
        ]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _weights(value: Any) -> list[tuple[int, int]]:
    """The size and time of the weights in a file or in a Hugging Face folder."""
    if not isinstance(value, str | os.PathLike) or not value:
        return []
    is_model = any(
        os.path.isfile(Path(value, name)) for name in ("config.json", "model_index.json")
    )
    files = sorted(Path(value).rglob("*")) if is_model else [Path(value)]
    found = [file.stat() for file in files if file.suffix in _WEIGHTS and os.path.isfile(file)]
    return [(info.st_size, info.st_mtime_ns) for info in found]
