"""Trains a small transformer on packed documents, with torch.distributed.checkpoint.

    torchrun --nproc-per-node 2 examples/language_model.py --store demo/store --out runs/lm

Kill it at any moment and run it again, on any number of ranks: it goes on from its last checkpoint.
"""

import argparse
import gc
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from data_assets.runtime import eval_loader, open_tokens, train_loader

WIDTH, HEADS = 32, 2


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(seq_len, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, batch: TensorDict) -> torch.Tensor:
        """The summed loss. A token attends only to the earlier tokens of its own document."""
        segments = batch["segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        logits = self.head(self.block(hidden, ~visible.repeat_interleave(HEADS, 0)))
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="store")
    parser.add_argument("--dataset", default="corpus")
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=1)
    args = parser.parse_args()

    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo")
    run(args, device)
    gc.collect()  # If the DDP model outlives its process group, gloo can hang as it is freed.
    dist.destroy_process_group()


def run(args: argparse.Namespace, device: torch.device) -> None:
    split = partial(open_tokens, args.store, args.dataset, seq_len=args.seq_len, documents=True)

    # The dataset may have been published again since: a resumed run reopens its own snapshot, and
    # a new run takes rank 0's. A checkpoint is complete once it has its .metadata.
    last = max((file.parent for file in args.out.glob("step-*/.metadata")), default=None)
    if last:
        dcp.load(saved := {"data": {"snapshot": ""}}, checkpoint_id=last)
        snapshot = [saved["data"]["snapshot"]]
    else:
        dist.broadcast_object_list(snapshot := [split("train").snapshot])
    train = split("train", snapshot=snapshot[0])
    loader = train_loader(
        train,
        global_batch_size=args.global_batch_size,
        accumulate=args.accumulate,
        steps=args.save_every,
        device=device,
    )

    torch.manual_seed(0)
    bare = Transformer(train.vocab_size, args.seq_len).to(device)
    model = nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def checkpoint() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": loader}

    if last:
        dcp.load(state := checkpoint(), checkpoint_id=last)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        report(f"resumed at step {loader.step}")

    while loader.step < args.steps:
        for number, batch in enumerate(loader, 1):
            loss = model(batch) / batch["labels"].numel()
            (loss / args.accumulate).backward()
            if number % args.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        dcp.save(checkpoint(), checkpoint_id=args.out / f"step-{loader.step:08}")
        report(f"step {loader.step}: loss {loss.item():.3f}")

    # Padding has the label -100, so these sums count every token once.
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    val = split("val", snapshot=train.snapshot)
    with torch.no_grad():
        for batch in eval_loader(val, batch_size=8, device=device):
            totals[0] += bare(batch)
            totals[1] += (batch["labels"] != -100).sum()
    dist.all_reduce(totals)
    report(f"validation: loss {totals[0] / totals[1]:.3f} over {int(totals[1])} tokens")
    if dist.get_rank() == 0:
        torch.save(bare.state_dict(), args.out / "weights.pt")


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
