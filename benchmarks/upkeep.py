"""What keeping a dataset fresh costs, with 100 shards and with 10,000.

Run it as `python -m benchmarks.upkeep [SHARDS ...]`.
"""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import webdataset
from PIL import Image

CONFIG = """
datasets:
  photos:
    shards: data
    meta: [caption]
    latents:
      colour: {encoder: "toy:colour", input: image, size: 8}
    tokens: {tokenizer: openai-community/gpt2, input: meta.caption}
    splits: {val: 0.1}
"""
ENCODER = "def colour(device):\n    return lambda images: images.float().mean((2, 3))\n"

# The real command, with a stopwatch on the one method through which Dagster records a run.
TIMED = """
import atexit, sys, time
import dagster
from dagster_project.cli import main

spent, record = [], dagster.DagsterInstance.handle_new_event

def timed(*arguments, **options):
    began = time.perf_counter()
    record(*arguments, **options)
    spent.append(time.perf_counter() - began)

dagster.DagsterInstance.handle_new_event = timed
atexit.register(lambda: print(len(spent), sum(spent)))
sys.exit(main(["materialize"]))
"""


def write_shard(folder: Path, number: int) -> None:
    path = folder / f"{number:05}.tar"
    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for sample in range(8):
            image = Image.new("RGB", (8, 8), (number % 256, number // 256, sample))
            image.save(png := io.BytesIO(), "PNG")
            caption = {"caption": f"sample {sample} of shard {number}"}
            writer.write({"__key__": str(sample), "png": png.getvalue(), "json": caption})


def materialize(root: Path) -> str:
    """Seconds, the peak memory of all processes together, and Dagster's share."""
    began, peak = time.perf_counter(), 0
    with (root / "log.txt").open("w") as log:
        command = [sys.executable, "-c", TIMED]
        process = psutil.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=log, text=True)
        while process.poll() is None:
            try:
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in tree))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.2)
    seconds = time.perf_counter() - began
    if process.returncode:
        sys.exit((root / "log.txt").read_text())
    events, bookkeeping = process.stdout.read().split()[-2:]
    return f"{seconds:.1f} s | {peak / 1e9:.2f} GB | {float(bookkeeping):.1f} s | {events}"


def main() -> None:
    print("| shards | run | time | memory | Dagster's bookkeeping | events |\n" + "|---" * 6 + "|")
    for count in map(int, sys.argv[1:] or (100, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            (root / "datasets.yaml").write_text(CONFIG)
            (root / "toy.py").write_text(ENCODER)
            (root / "data").mkdir()
            for number in range(count):
                write_shard(root / "data", number)
            print(f"| {count:,} | first | {materialize(root)} |", flush=True)
            print(f"| {count:,} | nothing to do | {materialize(root)} |", flush=True)
            write_shard(root / "data", count)
            print(f"| {count:,} | one new shard | {materialize(root)} |", flush=True)


if __name__ == "__main__":
    main()
