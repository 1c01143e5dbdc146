"""The `identity` encoder: stores arrays, pixels or sound as they are decoded."""

from collections.abc import Callable

import torch


def build(*, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda batch: batch
