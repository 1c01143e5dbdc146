"""The `vae` encoder: the raw posterior of a diffusers autoencoder."""

from typing import Any

import diffusers
import numpy as np
import torch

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
        self.info = _normalisation(vae.config)

    def __call__(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        (result,) = self.vae.encode((images / 127.5 - 1).to(self.precision), return_dict=False)
        if isinstance(result, torch.Tensor):  # A deterministic autoencoder has no spread.
            return {"mean": result, "std": torch.zeros_like(result)}
        return {"mean": result.mean, "std": result.std}


def _normalisation(config: Any) -> dict[str, Any]:
    """Such that `(latent - shift) * scale` is what the model's pipeline trains on."""
    scale = config.get("scaling_factor") or 1.0
    mean, std = config.get("latents_mean"), config.get("latents_std")
    if mean is None or std is None:
        return {"scale": scale, "shift": config.get("shift_factor") or 0.0}
    return {"scale": (scale / np.array(std)).tolist(), "shift": list(mean)}


build = VaeEncoder
