"""Encodes one shard into one part."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from data_assets.builders.build import Build, Indexed
from data_assets.builders.latents.batching import Item, ahead, batches
from data_assets.builders.latents.encoder import Encoder, Tensors, dtype_name
from data_assets.builders.latents.part import PartWriter
from data_assets.builders.media import decode
from data_assets.builders.selection import select
from data_assets.builders.snapshot.checks import NOT_FINITE
from data_assets.errors import DataAssetsError, Rejected
from data_assets.shards.formats import member_reader
from data_assets.shards.index import read_index
from data_assets.shards.inputs import Source
from data_assets.store import Record, Store
from data_assets.store.tensors import INPUT

log = logging.getLogger(__name__)


def encode_shard(
    build: Build, asset: str, indexed: Indexed, encoder: Encoder, advance: Callable[[int], None]
) -> Record:
    """Calls `advance` with the number of samples after each batch."""
    began = time.monotonic()
    samples = read_index(build.store, indexed.index)
    # An encoder that draws random numbers then gives the same part on any rank.
    torch.manual_seed(int(indexed.inputs[asset]["digest"][:15], 16))
    with part_writer(build.store, len(samples)) as part, member_reader(indexed.shard) as read:
        jobs = (
            partial(_decode, encoder, part, at, sources, [[*map(read, s.members)] for s in sources])
            for at, sources in select(samples, build.config, asset)
        )
        items = ahead(jobs, torch.get_num_threads(), 2 * encoder.batch_size)
        for batch in batches(filter(None, items), encoder.batch_size):
            for done, tensors in _encode(batch, encoder):
                _keep_finite(done, tensors, part)
            advance(len(batch))
        return part.finish() | {"seconds": time.monotonic() - began}


def encode_empty(store: Store, encoder: Encoder) -> dict[str, int]:
    """Stores the encoding of the empty prompt, if the encoder has one. Returns its file's size."""
    if (empty := encoder.extra("empty")) is None:
        return {}
    with part_writer(store, 1) as part:
        part.add([0], encoder([empty]))
        record = part.finish()
    return {data["path"]: record["files"][data["path"]] for data in record["data"]}


@contextmanager
def part_writer(store: Store, positions: int) -> Iterator[PartWriter]:
    with store.scratch_file() as scratch, scratch.open("w+b") as spool:
        yield PartWriter(store, spool, positions)


def _decode(
    encoder: Encoder,
    part: PartWriter,
    position: int,
    sources: Sequence[Source],
    members: Sequence[Sequence[bytes]],
) -> Item | None:
    config, item = encoder.config, Item(position, [], {})
    for name, source, data in zip(config.input, sources, members, strict=True):
        try:
            value, facts = decode(name, data, source.value, config)
        except Rejected as reason:
            part.reject(position, f"its {name} {reason}")
            return None
        if not (config.size or config.buckets) and (prepare := encoder.extra("prepare")):
            value, facts = prepare(value), {"original_size": facts["original_size"]}
        item.values.append(value)
        item.facts.update(facts | item.facts)  # Of several inputs, the first is described.
    return item


def _encode(batch: list[Item], encoder: Encoder) -> Iterator[tuple[list[Item], Tensors]]:
    """Encodes the batch, in smaller pieces from now on if the device runs out of memory."""
    while batch:
        piece = batch[: encoder.batch_size]
        try:
            tensors = encoder(list(zip(*(item.values for item in piece), strict=True)))
        except torch.OutOfMemoryError as error:
            if len(piece) == 1:
                raise DataAssetsError(
                    f"The encoder ran out of memory on a single sample ({error}). Lower "
                    '"size" or "precision", or free the device.'
                ) from error
            encoder.batch_size = len(piece) // 2
            log.warning(f"out of memory; going on with batches of {encoder.batch_size}")
            continue
        yield piece, tensors
        batch = batch[len(piece) :]


def _keep_finite(items: list[Item], tensors: Tensors, part: PartWriter) -> None:
    keep = torch.ones(len(items), dtype=torch.bool)
    for tensor in tensors.values():
        finite = tensor.isfinite().reshape(len(items), tensor[0].numel()).all(1)
        for item in (items[row] for row in (keep & ~finite).nonzero()):
            part.reject(
                item.position,
                f"its encoding has {NOT_FINITE} values in {dtype_name(tensor)}; if it "
                'overflows, set a wider "dtype" or "precision" (bfloat16 or float32)',
            )
        keep &= finite
    if not keep.all():
        items = [item for item, kept in zip(items, keep, strict=True) if kept]
        tensors = {name: tensor[keep] for name, tensor in tensors.items()}
    if items:
        facts = {
            INPUT + name: torch.from_numpy(np.stack([item.facts[name] for item in items]))
            for name in items[0].facts
        }
        part.add([item.position for item in items], tensors | facts)
