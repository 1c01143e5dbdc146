"""The `vision` encoder: hidden states and pooled output of a transformers image model."""

import inspect

import numpy as np
import torch
import transformers

from data_assets.builders.latents.encoders.frames import one_by_one
from data_assets.builders.latents.encoders.pretrained import load_tower


class VisionEncoder:
    def __init__(
        self,
        *,
        device: torch.device,
        precision: torch.dtype,
        model: str,
        subfolder: str,
        revision: str | None,
    ) -> None:
        where = {"subfolder": subfolder, "revision": revision}
        self.tower = load_tower(model, where, device, precision, text=False)
        self.network = self.tower.body
        # A pipeline keeps the processor of `image_encoder` in `feature_extractor`.
        where["subfolder"] = subfolder.replace("image_encoder", "feature_extractor")
        self.processor = transformers.AutoImageProcessor.from_pretrained(
            model, backend="pil", trust_remote_code=False, **where
        )
        normalizes = getattr(self.processor, "do_normalize", False)
        values = (self.processor.image_mean, self.processor.image_std) if normalizes else (0.0, 1.0)
        self.mean, self.std = (torch.tensor(v, device=device).view(-1, 1, 1) for v in values)
        self.scale = self.processor.rescale_factor if self.processor.do_rescale else 1.0
        self.precision = precision
        any_size = "interpolate_pos_encoding"
        takes = inspect.signature(self.tower.body.forward).parameters
        self.arguments = {any_size: True} if any_size in takes else {}

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """The model's own resize and crop, for a config that sets no size."""
        if image.ndim == 4:
            return np.stack([self.prepare(frame) for frame in image])
        return self.processor(
            image, do_rescale=False, do_normalize=False, input_data_format="channels_first"
        )["pixel_values"][0].astype(np.uint8)

    def __call__(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        if images.ndim == 5:
            return one_by_one(self, images)
        pixels = ((images * self.scale - self.mean) / self.std).to(self.precision)
        output = self.tower.body(pixel_values=pixels, **self.arguments)
        hidden = output.last_hidden_state
        if (pooled := self.tower.pooled(output)) is None:
            pooled = hidden.mean(1) if hidden.ndim == 3 else hidden.mean((2, 3))
        return {"hidden_states": hidden, "pooled": pooled.flatten(1)}


build = VisionEncoder
