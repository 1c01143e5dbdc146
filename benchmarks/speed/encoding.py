"""Encoding on the CPU: photos with a real model and with a light one, and captions."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.encoding_inputs import captions, photos, vit_latent, write_shards
from benchmarks.speed.encoding_trials import bare_model, dataloader_loop, padding_loop, rank
from benchmarks.speed.stage import OURS, Contender, Goal, Setup, Stage

BARE, LOOP, PADDING = "bare model", "DataLoader loop", "loop that pads"


def stages(setup: Setup) -> Iterator[Stage]:
    yield _real_model(setup)
    yield _light_model(setup)
    yield _text(setup)


def photo_shards(setup: Setup, count: int) -> tuple[Path, str]:
    """A folder of shards, and what they hold."""
    size = (400, 300) if setup.tiny else (4000, 3000)
    folder = setup.once(f"photos-{count}", lambda to: write_shards(to, "jpg", photos(*size), count))
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / count / 1e6
    return folder, f"{count:,} JPEGs of {size[0]} by {size[1]} pixels and {megabytes:.2g} MB"


def _real_model(setup: Setup) -> Stage:
    shards, work = photo_shards(setup, 8 if setup.tiny else 16)
    width, layers = (64, 1) if setup.tiny else (768, 12)
    latent = vit_latent(224, 4, patch=16, width=width, layers=layers, outputs=width)
    arguments = {"shards": shards, "latent": latent}
    return Stage(
        "image encoding",
        f"{work}, ViT-B/16 at 224",
        "images/s",
        [Contender(OURS, rank, arguments, shards), Contender(BARE, bare_model, arguments)],
        [Goal(0.9, (BARE,))],
        tolerance=1e-4,
    )


def _light_model(setup: Setup) -> Stage:
    shards, work = photo_shards(setup, 8 if setup.tiny else 32)
    # At these sizes the crop starts on a whole pixel, so all contenders cut the same one.
    latent = vit_latent(48 if setup.tiny else 240, 4, patch=16, width=64, layers=0, outputs=64)
    arguments = {"shards": shards, "latent": latent}
    cores = os.cpu_count() or 1
    workers = ({"num_workers": cores}, {"num_workers": 2 * cores})[: 1 if setup.tiny else 2]
    return Stage(
        "image decoding",
        f"{work}, a patch embedding at {latent['size']}",
        "images/s",
        [
            Contender(OURS, rank, arguments, shards),
            Contender(LOOP, dataloader_loop, arguments, shards, workers),
            Contender(
                f"{LOOP} with Pillow's draft",
                dataloader_loop,
                arguments | {"draft": True},
                shards,
                workers[:1],
            ),
        ],
        [Goal(2, (LOOP,))],
        tolerance=0.03,  # A JPEG that is decoded at a fraction of its size differs a little.
    )


def _text(setup: Setup) -> Stage:
    count = 8 if setup.tiny else 512
    shards = setup.once("captions", lambda to: write_shards(to, "txt", captions(), count))
    latent = {"encoder": "text", "model": "google-t5/t5-small", "options": {"max_length": 77}}
    arguments = {"shards": shards, "latent": latent | {"batch_size": 16}}
    return Stage(
        "text encoding",
        f"{count} captions of mixed length, T5-small, stored as 77 tokens",
        "captions/s",
        [Contender(OURS, rank, arguments), Contender(PADDING, padding_loop, arguments)],
        [Goal(3, (PADDING,))],
        tolerance=1e-4,
    )
