"""The `vae` encoder: the raw posterior of a diffusers autoencoder."""

from typing import Any

import diffusers
import numpy as np
import torch

from data_assets.builders.latents.encoders.frames import Fields, one_by_one
from data_assets.errors import DataAssetsError


class VaeEncoder:
    def __init__(
        self,
        *,
        device: torch.device,
        precision: torch.dtype,
        model: str,
        subfolder: str,
        revision: str | None,
        kind: str = "image",
    ) -> None:
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()
        where = {"subfolder": subfolder or None, "revision": revision}
        config = diffusers.AutoencoderKL.load_config(model, **where)
        architecture = getattr(diffusers, config.get("_class_name", ""), None)
        if not hasattr(architecture, "encode"):
            raise DataAssetsError("it is not a diffusers autoencoder")
        # The activations of SDXL's autoencoder overflow float16, and its config says so.
        if precision == torch.float16 and config.get("force_upcast", True):
            precision = torch.float32
        vae, report = architecture.from_pretrained(  # type: ignore[union-attr]
            model, torch_dtype=precision, output_loading_info=True, **where
        )
        if missing := sorted(report["missing_keys"]):
            raise DataAssetsError(f"it lacks weights, such as {missing[0]}")
        self.vae, self.precision = vae.to(device).eval(), precision
        self.network, self.info, self.kind = vae.encoder, _normalisation(vae), kind
        self.temporal = any(isinstance(layer, torch.nn.Conv3d) for layer in vae.encoder.modules())

    def __call__(self, batch: torch.Tensor) -> Fields:
        """A video's latent is `[C, T, H, W]`, whether or not the model compresses time."""
        if self.kind == "image":
            return self._pictures(batch)
        if self.kind == "video" and self.temporal:
            return self._encode(batch.transpose(1, 2))
        fields = one_by_one(self._pictures, batch)
        return fields if self.kind == "views" else {k: v.transpose(1, 2) for k, v in fields.items()}

    def _pictures(self, images: torch.Tensor) -> Fields:
        return self._encode(images.unsqueeze(2) if self.temporal else images)

    def _encode(self, pixels: torch.Tensor) -> Fields:
        # Wan's family encodes one frame and then four at a time, and drops the rest unsaid.
        if "temperal_downsample" in self.vae.config and pixels.shape[2] % 4 != 1:
            raise DataAssetsError(
                f"The model takes 1, 5, 9, ... frames, and got {pixels.shape[2]}. "
                'Set "frames" or "buckets" to one more than a multiple of 4.'
            )
        (result,) = self.vae.encode((pixels / 127.5 - 1).to(self.precision), return_dict=False)
        if hasattr(result, "logvar"):
            return {"mean": result.mean, "std": result.std}
        # A deterministic autoencoder has no spread.
        mean = result if isinstance(result, torch.Tensor) else result.mode()
        return {"mean": mean, "std": torch.zeros_like(mean)}


def _normalisation(vae: Any) -> dict[str, Any]:
    """Such that `(latent - shift) * scale` is what the model's pipeline trains on."""
    # LTX keeps these among its weights; the others keep them in their config.
    stated = dict(vae.config) | dict(vae.named_buffers(recurse=False))
    scale = stated.get("scaling_factor") or 1.0
    mean, std = stated.get("latents_mean"), stated.get("latents_std")
    if hasattr(vae, "bn"):  # Flux 2 has statistics for each place in a patch, not for a channel.
        return {}
    if mean is None or std is None:
        return {"scale": scale, "shift": stated.get("shift_factor") or 0.0}
    mean, std = (np.array(v.tolist() if isinstance(v, torch.Tensor) else v) for v in (mean, std))
    if mean.size != stated.get("latent_channels", mean.size):  # Cosmos has them for each frame.
        return {}
    return {"scale": (scale / std).tolist(), "shift": mean.tolist()}


build = VaeEncoder
