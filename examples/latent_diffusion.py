"""Trains a small latent diffusion model on the assets "image" (a VAE) and "prompt" (text).

    torchrun --nproc-per-node 2 examples/latent_diffusion.py --store demo/store --out runs/ldm

Kill it at any moment and run it again, on any number of ranks: it goes on from its last checkpoint.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
from denoiser import TRAIN_TRANSFORMS, Denoiser

from data_assets.runtime import open_latents, train_loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="store")
    parser.add_argument("--dataset", default="photos")
    parser.add_argument("--out", type=Path, default=Path("runs/latent_diffusion"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()

    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo")
    run(args, device)
    gc.collect()  # If the DDP model outlives its process group, gloo can hang as it is freed.
    dist.destroy_process_group()


def run(args: argparse.Namespace, device: torch.device) -> None:
    # The dataset may have been published again since: a resumed run reopens its own snapshot, and
    # a new run takes rank 0's.
    file = args.out / "checkpoint.pt"
    saved = torch.load(file, map_location=device, weights_only=True) if file.exists() else None
    snapshot = [
        saved["data"]["snapshot"] if saved else open_latents(args.store, args.dataset).snapshot
    ]
    dist.broadcast_object_list(snapshot)
    photos = open_latents(args.store, args.dataset, "train", snapshot=snapshot[0])
    loader = train_loader(
        photos,
        global_batch_size=args.global_batch_size,
        steps=args.save_every,
        batch_transforms=TRAIN_TRANSFORMS,
        device=device,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Denoiser(photos[0]).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    parts = {"model": model.module, "optimizer": optimizer, "data": loader}
    if saved:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        if dist.get_rank() == 0:
            print(f"resumed at step {loader.step}", flush=True)

    while loader.step < args.steps:
        for batch in loader:
            loss = model(batch).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:  # The loader's state is the same on every rank.
            args.out.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(file)
            print(f"step {loader.step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
