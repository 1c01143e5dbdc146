"""A vision transformer with seeded weights. It needs only PyTorch, as a bare GPU node has."""

from collections.abc import Callable

import torch
from torch import nn


class ViT(nn.Module):
    """Gives `outputs` values for each patch. With no layers it costs next to nothing."""

    def __init__(
        self, size: int, patch: int, width: int, layers: int, outputs: int, channels: int = 3
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.patches = nn.Conv2d(channels, width, patch, patch)
        self.places = nn.Parameter(0.02 * torch.randn((size // patch) ** 2, width))
        blocks = (
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.patches(pixels).flatten(2).mT.contiguous() + self.places)


def frozen(device: torch.device, precision: torch.dtype, **shape: int) -> ViT:
    with device:
        return ViT(**shape).to(precision).eval()


def normalized(images: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
    return (images / 127.5 - 1).to(precision)


def build(
    device: torch.device, precision: torch.dtype, **shape: int
) -> Callable[[torch.Tensor], dict[str, torch.Tensor]]:
    """As a custom encoder."""
    model = frozen(device, precision, **shape)
    return lambda images: {"hidden_states": model(normalized(images, precision))}
