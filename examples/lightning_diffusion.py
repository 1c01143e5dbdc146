"""Trains the small latent diffusion model with Lightning.

    python examples/lightning_diffusion.py --store demo/store --out runs/lightning --devices 2

Run it again with more --epochs: it goes on from its last checkpoint, on that run's snapshot.
"""

import argparse
from functools import partial
from pathlib import Path

import lightning
import torch
from denoiser import EVAL_TRANSFORMS, TRAIN_TRANSFORMS, Denoiser
from lightning.pytorch.callbacks import ModelCheckpoint
from tensordict import TensorDict

from data_assets.runtime import open_latents
from data_assets.runtime.lightning import DataModule, Stage


class Diffusion(lightning.LightningModule):
    def __init__(self, sample: TensorDict) -> None:
        super().__init__()
        self.denoiser = Denoiser(sample)

    def training_step(self, batch: TensorDict) -> torch.Tensor:
        return self.denoiser(batch).mean()

    def on_validation_epoch_start(self) -> None:
        self.totals = torch.zeros(2, device=self.device)

    def validation_step(self, batch: TensorDict) -> None:
        losses = self.denoiser(batch)[batch["valid"]]  # Leaves out the padding rows.
        self.totals[0] += losses.sum()
        self.totals[1] += len(losses)

    def on_validation_epoch_end(self) -> None:
        loss, samples = self.trainer.strategy.reduce(self.totals, reduce_op="sum").tolist()
        self.print(f"step {self.global_step}: loss {loss / samples:.3f} over {samples:.0f} samples")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="store")
    parser.add_argument("--dataset", default="photos")
    parser.add_argument("--out", type=Path, default=Path("runs/lightning_diffusion"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--global-batch-size", type=int, default=8)
    args = parser.parse_args()

    open_split = partial(open_latents, args.store, args.dataset)
    data = DataModule(
        open_split,
        train=Stage(global_batch_size=args.global_batch_size, batch_transforms=TRAIN_TRANSFORMS),
        val=Stage(batch_size=4, batch_transforms=EVAL_TRANSFORMS),
    )
    trainer = lightning.Trainer(
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[ModelCheckpoint(args.out, save_last=True)],
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    torch.manual_seed(0)
    last = args.out / "last.ckpt"
    trainer.fit(Diffusion(open_split("train")[0]), data, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
