"""What a published snapshot holds, as plain values."""

from typing import Any

from data_assets.store import Store
from data_assets.store.snapshots import read_manifest, snapshot_id


def describe(store: Store, dataset: str, snapshot: str | None = None) -> dict[str, Any]:
    manifest = read_manifest(store, dataset, snapshot)
    files = store.read_table(manifest["tables"]["files"], ["size"])
    return {
        "dataset": dataset,
        "snapshot": snapshot_id(manifest),
        "shards": len(store.read_table(manifest["tables"]["shards"], ["name"])),
        "bytes": int(files["size"].to_numpy().sum()),
        "samples": manifest["samples"],
        "tokens": manifest["tokens"],
        "filtered": manifest["filtered"],
        "latents": manifest["latents"],
        "tokenizer": manifest["tokenizer"],
        "meta": manifest["meta"],
        "rejected": store.read_table(manifest["tables"]["rejected"]).to_pylist(),
    }
