"""What a VAE makes of a few inputs, drawn by the rank that has the model loaded."""

import logging
from collections.abc import Iterator

import torch
from PIL import Image

from data_assets.builders.build import Build, Indexed
from data_assets.builders.latents.encoder import Encoder
from data_assets.builders.previews.drawing import grid
from data_assets.builders.previews.sheet import decoded_inputs, first_frame
from data_assets.store import Record

_PAIRS = 3
log = logging.getLogger(__name__)


def add_reconstructions(
    record: Record, build: Build, asset: str, indexed: Indexed, encoder: Encoder
) -> None:
    """Gives a VAE's part a `preview`: a JPEG of inputs, each beside its decoded latent."""
    if encoder.extra("vae") is None:
        return
    try:
        cells = list(_cells(build, asset, indexed, encoder))
    except Exception as error:  # Decoding may need more memory, and is not worth a failed build.
        log.warning(f"there will be no picture of reconstructions: {error}")
        return
    if cells:
        path, size = build.store.add_file(".jpg", lambda file: file.write(grid(cells, 2 * _PAIRS)))
        record["files"][path], record["preview"] = size, path


def _cells(
    build: Build, asset: str, indexed: Indexed, encoder: Encoder
) -> Iterator[tuple[Image.Image, str]]:
    vae, views = encoder.extra("vae"), encoder.config.input == ["views"]
    for _, pixels in decoded_inputs(build, indexed, asset, _PAIRS):
        mean = encoder([[pixels]])()["mean"]  # In the dtype of the store, with its rounding.
        with torch.inference_mode():
            latent = (mean[:, 0] if views else mean).to(encoder.device, vae.dtype)
            if latent.ndim == 5 and not encoder.extra("temporal"):
                latent = latent[:, :, 0]
            (decoded,) = vae.decode(latent, return_dict=False)
        image = decoded[0, :, 0] if decoded.ndim == 5 else decoded[0]
        image = ((image.float().nan_to_num() + 1) * 127.5).clamp(0, 255).byte()
        yield first_frame(pixels), "input"
        yield first_frame(image.cpu().numpy()), "decoded"
