"""Chooses the decoder for an input."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_assets.builders.config import LatentConfig
from data_assets.builders.media.image import decode_image
from data_assets.builders.media.text import decode_text, require_text
from data_assets.errors import Rejected
from data_assets.shards.inputs import kind_of
from data_assets.store.tensors import DTYPES


class Decoded(NamedTuple):
    value: np.ndarray | str | bytes
    facts: dict[str, np.ndarray]
    """What trainers need to know of the input, such as its original size."""


def decode(name: str, members: Sequence[bytes], value: Any, config: LatentConfig) -> Decoded:
    """Decodes the input `name` from the bytes of its members, or else from a metadata value."""
    if not members:
        textual = isinstance(value, str) or config.encoder == "text"
        return Decoded(require_text(value) if textual else _numbers(value), {})
    match kind_of(name):
        case "image":
            return Decoded(*decode_image(members[0], config))
        case "text":
            # Editors end a caption's file with a line break that is no part of the caption.
            return Decoded(decode_text(members[0]).strip(), {})
        case "array":
            return Decoded(_array(members[0]), {})
        case _:
            return Decoded(members[0], {})


def _array(data: bytes) -> np.ndarray:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise Rejected(f"cannot be read as a .npy array: {error}") from None
    return _numbers(array)


def _numbers(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Rejected("is a ragged list, not an array") from None
    if array.dtype.kind == "u" and array.dtype.name not in DTYPES:
        array = array.astype(np.int64)  # torch computes with no unsigned type but uint8.
    if array.dtype.name not in DTYPES:
        raise Rejected(f"holds {array.dtype.name} values, where real numbers are needed")
    return array.astype(array.dtype.name, copy=False)
