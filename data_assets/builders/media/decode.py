"""Chooses the decoder for an input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_assets.builders.config import WHOLE, ClipConfig, LatentConfig
from data_assets.builders.media.arrays import decode_array, numbers
from data_assets.builders.media.geometry import Facts
from data_assets.builders.media.image import decode_image, decode_views
from data_assets.builders.media.text import decode_text, require_document, require_text
from data_assets.shards.inputs import kind_of
from data_assets.shards.limits import DEFAULT_LIMITS, Limits


class Decoded(NamedTuple):
    value: np.ndarray | str | bytes
    facts: Facts


def decode(
    name: str,
    members: Sequence[bytes],
    value: Any,
    config: LatentConfig,
    clip: ClipConfig = WHOLE,
    limits: Limits = DEFAULT_LIMITS,
) -> Decoded:
    """Decodes the input `name` from the bytes of its members, or else from a metadata value."""
    if not members:
        return Decoded(_from_metadata(value, config), {})
    match kind_of(name):
        case "image":
            return Decoded(*decode_image(members[0], config, limits))
        case "views":
            return Decoded(*decode_views(members, config, limits))
        case "audio":
            from data_assets.builders.media.audio import decode_audio  # PyAV is an extra.

            return Decoded(*decode_audio(members[0], config, clip, limits))
        case "video":
            from data_assets.builders.media.video import decode_video

            return Decoded(*decode_video(members[0], config, clip, limits))
        case "text":
            require_document(len(members[0]), limits)
            # Editors end a caption's file with a line break that is no part of the caption.
            return Decoded(decode_text(members[0]).strip(), {})
        case "array":
            return Decoded(decode_array(members[0]), {})
        case _:
            return Decoded(members[0], {})


def _from_metadata(value: Any, config: LatentConfig) -> np.ndarray | str:
    if config.encoder == "identity":
        # JSON writes 1.0 as 1, which must not give a camera a type, and so a bucket, of its own.
        return numbers(value).astype(np.float64) if config.dtype else numbers(value)
    textual = isinstance(value, str) or config.encoder == "text"
    return require_text(value) if textual else numbers(value)
