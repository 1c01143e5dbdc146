"""Images: upright, RGB, and fitted to a size or to the nearest bucket."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from data_assets.builders.config import LatentConfig
from data_assets.errors import Rejected

# Pillow would also run Ghostscript on what looks like PostScript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF")
_QUARTER_TURNS = (5, 6, 7, 8)

Size = tuple[int, int]
"""Height and width."""


def decode_image(data: bytes, config: LatentConfig) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """`uint8 [3, H, W]`, with the `original_size`, the `resized_size` and the `crop`'s corner."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        original = (image.width, image.height) if turned else (image.height, image.width)
        target = config.size or nearest_bucket(original, config.buckets or [original])
        resized = target if config.fit == "stretch" else cover(original, target)
        # JPEGs decode much faster at a fraction of their size. Twice the need keeps the quality.
        height, width = resized[::-1] if turned else resized
        image.draft(None, (2 * width, 2 * height))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        image = _rgb(image)
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise Rejected("cannot be decoded: it is not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise Rejected(f"cannot be decoded: {error}") from None
    top, left = (resized[0] - target[0]) // 2, (resized[1] - target[1]) // 2
    y, x = image.height / resized[0], image.width / resized[1]
    right, bottom = (left + target[1]) * x, (top + target[0]) * y
    box = (left * x, top * y, min(right, image.width), min(bottom, image.height))
    image = image.resize(target[::-1], Image.Resampling.BICUBIC, box)
    facts = {"original_size": original, "resized_size": resized, "crop": (top, left)}
    return np.asarray(image).transpose(2, 0, 1), {k: np.array(v) for k, v in facts.items()}


def nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """By aspect ratio and, among buckets of one ratio, by area."""

    def distance(bucket: Size) -> tuple[float, float]:
        ratio = bucket[0] * size[1] / (bucket[1] * size[0])
        return abs(math.log(ratio)), abs(math.log(math.prod(bucket) / math.prod(size)))

    return min(buckets, key=distance)


def cover(size: Size, target: Size) -> Size:
    """The smallest size of the same aspect ratio that covers the target."""
    scale = max(target[0] / size[0], target[1] / size[1])
    return max(target[0], round(size[0] * scale)), max(target[1], round(size[1] * scale))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits at 255.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
