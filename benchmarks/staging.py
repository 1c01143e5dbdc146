"""Measures a cold node cache, and counts a build's requests, against a MinIO on loopback.

python -m benchmarks.staging [first_batch] [large] [staging] [requests]
"""

import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from boto3.s3.transfer import TransferConfig, create_transfer_manager

from data_assets.runtime import open_latents, train_loader
from data_assets.storage.s3_client import client
from data_assets.store import Store, snapshots
from tests.projects import COLOUR, Workspace, photos, tar_bytes
from tests.runtime.stores import Sample, write
from tests.storage.proxy import Proxy
from tests.storage.servers import Bucket, minio_server, settings

LANES, BATCH, ROWS, ROUNDS = 16, 64, 32, 3


class Events(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.last: dict[str, dict[str, Any]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.last[vars(record)["staging"]["event"]] = vars(record)["staging"]


def publish(bucket: Bucket, folder: Path, parts: int, part_bytes: int) -> str:
    noise = torch.rand(part_bytes // ROWS // 4)
    shards = [
        [Sample(f"{part}-{row}", {"x": noise + part}) for row in range(ROWS)]
        for part in range(parts)
    ]
    url = bucket.upload(write(folder / "store", shards))
    shutil.rmtree(folder / "store")
    return url


def begin(url: str, cache: Path) -> tuple[Iterator[Any], float]:
    """A loop that has given its first batch, and when it was asked for."""
    began = time.perf_counter()
    batches = iter(train_loader(open_latents(url, "data", cache=cache), BATCH, lanes=LANES))
    next(batches)
    return batches, began


def time_first_batch(url: str, cache: Path) -> float:
    batches, began = begin(url, cache)
    seconds = time.perf_counter() - began
    batches.close()  # type: ignore[attr-defined]
    return seconds


def stage(url: str, cache: Path, parts: int) -> float:
    batches, began = begin(url, cache)
    (folder,) = cache.iterdir()
    while sum(name.endswith(".safetensors") for name in os.listdir(folder)) < parts:
        time.sleep(0.01)
    seconds = time.perf_counter() - began
    batches.close()  # type: ignore[attr-defined]
    return seconds


def with_boto3(bucket: Bucket, folder: Path, threads: int) -> float:
    keys = [key for key in bucket.keys() if key.endswith(".safetensors")]  # noqa: SIM118
    folder.mkdir(parents=True)
    began = time.perf_counter()
    with create_transfer_manager(client(), TransferConfig(max_concurrency=threads)) as manager:
        for done in [manager.download(bucket.name, k, str(folder / Path(k).name)) for k in keys]:
            done.result()
    return time.perf_counter() - began


def afresh(folder: Path) -> Path:
    """A new name each time, since a process keeps its maps of a cache for a moment."""
    shutil.rmtree(folder / "caches", ignore_errors=True)
    os.sync()
    return folder / "caches" / str(time.time_ns())


def first_batch(folder: Path, minio: Any) -> None:
    logging.getLogger("data_assets.cache").addHandler(events := Events())
    logging.getLogger("data_assets.cache").setLevel(logging.INFO)
    print(f"The first batch, with {LANES} lanes: one window a lane is {2 * LANES} parts of 256 KiB")
    for parts in (64, 256, 1024):
        url = publish(Bucket(minio, None), folder, parts, 256 << 10)
        seconds = statistics.median(time_first_batch(url, afresh(folder)) for _ in range(ROUNDS))
        fetched = events.last["first_batch"]["files"] // 2  # Each part has a table of rows.
        print(f"  {parts:5,} parts: {fetched} downloaded, {seconds:.2f} s")


def large(folder: Path, minio: Any) -> None:
    """Tables as long and as random as those of 100,000 shards, which all have one small part."""
    shards, store = 100_000, Store(publish(Bucket(minio, None), folder, 1, 256 << 10))
    manifest = snapshots.read_manifest(store, "data")
    tables = {name: store.read_table(path) for name, path in manifest["tables"].items()}
    names = [f"files/00/{os.urandom(16).hex()}.safetensors" for _ in range(5 * shards)]
    listed = tables["files"].to_pylist() + [{"path": name, "size": 1} for name in sorted(names)]
    repeated = {name: tables[name].take([0] * shards) for name in ("shards", "groups")}
    tables = {
        "files": pa.Table.from_pylist(listed),
        "shards": repeated["shards"].append_column("records", [names[:shards]]),
        "groups": repeated["groups"].set_column(0, "shard", [list(range(shards))]),
    }
    manifest["tables"] |= {name: store.add_table(table)[0] for name, table in tables.items()}
    snapshots.publish(store, manifest, started=time.time())
    seconds = statistics.median(time_first_batch(store.root, afresh(folder)) for _ in range(ROUNDS))
    print(f"From opening {shards:,} shards to the first batch, of one small part: {seconds:.2f} s")


def staging(folder: Path, minio: Any) -> None:
    print("Staging a whole dataset, against the better of boto3's 10 and 32 threads")
    for parts, part_bytes in ((64, 8 << 20), (8, 64 << 20)):
        url = publish(bucket := Bucket(minio, None), folder, parts, part_bytes)
        ours, theirs = [], []
        for _ in range(ROUNDS):
            ours.append(stage(url, afresh(folder), parts))
            theirs.append([with_boto3(bucket, afresh(folder), threads) for threads in (10, 32)])
        rate = parts * part_bytes / 1e6 / statistics.median(ours)
        ratio = min(map(statistics.median, zip(*theirs, strict=True))) / statistics.median(ours)
        print(f"  {parts:3} parts of {part_bytes >> 20} MiB: {rate:.0f} MB/s, {ratio:.2f} of boto3")


def requests(folder: Path, minio: Any) -> None:
    print("What each further shard costs, with one encoder and no sidecars")
    few, many = (count_requests(folder, minio, shards) for shards in (20, 70))
    for what in sorted(many):
        print(f"  {what}: {(many[what] - few[what]) / 50:.1f}")


def count_requests(folder: Path, minio: Any, shards: int) -> Counter[str]:
    counts, project = Counter[str](), Workspace(folder / f"project-{shards}")
    with Proxy(minio.port) as proxy:
        bucket = Bucket(minio, proxy)
        bucket.put_all({f"data/{n:06}.tar": tar_bytes(photos([n])) for n in range(shards)})
        top = {"store": f"{bucket.url}/store"}
        project.configure(top, shards=f"{bucket.url}/data", latents={"colour": COLOUR})
        for run in ("first run", "run with nothing to do"):
            project.run("materialize", env=os.environ | settings(minio, proxy.endpoint))
            counts.update(f"{run}, {request.method}" for request in proxy.requests)
            proxy.requests.clear()
    for name, path in snapshots.read_manifest(Store(top["store"]), "d")["tables"].items():
        counts[f"bytes of the {name} table"] = len(bucket.get(f"store/{path}"))
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, minio_server(Path(temporary)) as server:
        os.environ.update(settings(server, server.endpoint))
        for measure in (first_batch, large, staging, requests):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(Path(temporary), server)
