"""Snapshots: immutable manifests, and each dataset's history of publishing them."""

import time
from pathlib import PurePosixPath
from typing import Any, Literal, TypedDict, cast

from data_assets.errors import DataAssetsError, choices
from data_assets.store.store import Store, digest

SPLITS = ("train", "val", "test")

MetaType = Literal["bool", "int", "float", "json"]


class Latents(TypedDict):
    recipe: dict[str, Any]
    required: bool
    shapes: list[dict[str, Any]]
    """Every layout that a sample has in this asset: from field to `[dtype, shape]`."""
    info: dict[str, Any]
    """What the encoder says of itself, such as a VAE's `scale` and `shift`."""
    empty: str | None
    """A latent file with one row: the encoding of the empty prompt."""


class Tokenizer(TypedDict):
    recipe: dict[str, Any]
    dtype: str
    eos: int | None
    """None where imported tokens do not tell."""
    vocab_size: int


class Manifest(TypedDict):
    dataset: str
    samples: dict[str, int]
    tokens: dict[str, int]
    rejected: int
    filtered: int
    meta: dict[str, MetaType]
    latents: dict[str, Latents]
    tokenizer: Tokenizer | None
    buckets: list[dict[str, int | None]]
    """For each asset, an index into its `shapes`; None if no sample has that optional input."""
    tables: dict[str, str]
    """The Parquet files `shards`, `groups`, `spans`, `rejected` and `files`."""


class Publication(TypedDict):
    snapshot: str
    started: float
    """When the build listed its shards."""
    published: float


def snapshot_id(manifest: Manifest) -> str:
    return digest(manifest)[:16]


def manifest_path(dataset: str, snapshot: str) -> str:
    return f"datasets/{dataset}/snapshots/{snapshot}.json"


def publish(store: Store, manifest: Manifest, *, started: float) -> str:
    """Makes the manifest the latest, unless a build that began later has published since.

    Returns the id of the latest snapshot.
    """
    dataset, snapshot = manifest["dataset"], snapshot_id(manifest)
    store.create_json(manifest_path(dataset, snapshot), manifest)
    while True:
        number, last = _last_publication(store, dataset)
        if last and (last["snapshot"] == snapshot or started < last["started"] <= time.time()):
            return last["snapshot"]
        entry = Publication(snapshot=snapshot, started=started, published=time.time())
        if store.create_json(f"datasets/{dataset}/history/{number + 1:08}.json", entry):
            return snapshot


def latest(store: Store, dataset: str) -> str | None:
    _, last = _last_publication(store, dataset)
    return last["snapshot"] if last else None


def history(store: Store, dataset: str) -> dict[str, Publication]:
    """By path, oldest first."""
    paths = sorted(store.walk(f"datasets/{dataset}/history"))
    return {path: cast(Publication, store.read_json(path)) for path in paths}


def stored(store: Store, dataset: str, folder: str = "snapshots") -> list[str]:
    """The ids that have a manifest or, in the folder "pins", a pin."""
    return sorted(PurePosixPath(path).stem for path in store.walk(f"datasets/{dataset}/{folder}"))


def pin_path(dataset: str, snapshot: str) -> str:
    return f"datasets/{dataset}/pins/{snapshot}.json"


def files_of(store: Store, manifest: Manifest) -> list[str]:
    """Every data file that the snapshot needs, its own tables among them."""
    listed = store.read_table(manifest["tables"]["files"], ["path"])["path"].to_pylist()
    return [*manifest["tables"].values(), *listed]


def datasets(store: Store) -> list[str]:
    """The names that have a snapshot."""
    paths = [PurePosixPath(path).parts for path in store.walk("datasets")]
    return sorted({parts[1] for parts in paths if parts[2:3] == ("history",)})


def read_manifest(store: Store, dataset: str, snapshot: str | None = None) -> Manifest:
    """The manifest of the given snapshot, or of the latest."""
    newest = None if snapshot else latest(store, dataset)
    if chosen := snapshot or newest:
        if manifest := store.read_json(manifest_path(dataset, chosen)):
            return cast(Manifest, manifest)
        if newest:
            raise store.damaged(manifest_path(dataset, newest), "is missing")
    known = datasets(store)
    if dataset in known:
        raise DataAssetsError(
            f'"{dataset}" has no snapshot {snapshot} in {store.root}. '
            f"The latest is {latest(store, dataset)}."
        )
    hint = choices(dataset, known) if known else "Check the store's path."
    raise DataAssetsError(
        f'{store.root} has no snapshot of "{dataset}". {hint} '
        'To build one, run "data-assets materialize".'
    )


def _last_publication(store: Store, dataset: str) -> tuple[int, Publication | None]:
    path = max(store.walk(f"datasets/{dataset}/history"), default=None)
    if path is None:
        return 0, None
    return int(PurePosixPath(path).stem), cast(Publication, store.read_json(path))
