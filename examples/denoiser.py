"""The small text-conditioned flow-matching model that both diffusion examples train."""

import torch
from tensordict import TensorDict
from torch import nn

from data_assets.runtime import DropConditions, Normalize, SampleLatents

WIDTH = 32


def add_noise(batch: TensorDict) -> TensorDict:
    """A batch transform, so its draws are seeded by position and a resumed run repeats them."""
    latent = batch["image", "sample"].float()
    batch["time"] = torch.rand(len(latent), 1, 1, 1, device=latent.device)
    noise = torch.randn_like(latent)
    batch["noisy"], batch["target"] = torch.lerp(latent, noise, batch["time"]), noise - latent
    return batch


EVAL_TRANSFORMS = [SampleLatents("image"), Normalize("image", by="train"), add_noise]
TRAIN_TRANSFORMS = [*EVAL_TRANSFORMS, DropConditions("prompt", p=0.1, fill="empty")]


class Denoiser(nn.Module):
    def __init__(self, sample: TensorDict) -> None:
        super().__init__()
        channels = sample["image", "mean"].shape[0]
        self.condition = nn.Linear(sample["prompt", "pooled"].shape[-1], WIDTH)
        self.enter = nn.Conv2d(channels + 1, WIDTH, 3, padding=1)
        self.leave = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(WIDTH, channels, 3, padding=1),
        )

    def forward(self, batch: TensorDict) -> torch.Tensor:
        """The loss of each row."""
        noisy = batch["noisy"]
        hidden = self.enter(torch.cat([noisy, batch["time"].expand_as(noisy[:, :1])], dim=1))
        hidden = hidden + self.condition(batch["prompt", "pooled"].float())[:, :, None, None]
        return (self.leave(hidden) - batch["target"]).square().mean((1, 2, 3))
