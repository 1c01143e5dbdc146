"""Writes the chunk of each shard that lacks one."""

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from data_assets.builders.build import Build, Indexed
from data_assets.builders.config.schema import TOKENS
from data_assets.builders.media.text import decode_text, require_text
from data_assets.builders.recipes import require_unchanged
from data_assets.builders.selection import chunk_order, select
from data_assets.builders.tokens.tokenizer import DocumentTokenizer
from data_assets.errors import Rejected
from data_assets.shards.formats import member_reader
from data_assets.shards.index import read_index
from data_assets.shards.samples import Sample
from data_assets.store import Record

_BATCH_CHARACTERS = 1 << 21
LEDGER = pa.schema({"start": pa.int64(), "stop": pa.int64(), "reason": pa.string()})


def tokenize_missing(build: Build, shards: Sequence[Indexed], log: logging.Logger) -> list[Indexed]:
    """Returns the shards that had to be tokenized."""
    missing, recipe = build.missing(shards, TOKENS), build.recipes[TOKENS]
    if not missing or recipe.tokenizer is None:
        return []
    tokenizer = DocumentTokenizer(recipe.tokenizer, recipe.identity["eos"])
    require_unchanged(recipe, build.root, build.store)
    reported = time.monotonic()
    for done, indexed in enumerate(missing, 1):
        build.store.commit(build.address(indexed, TOKENS), _write_chunk(build, indexed, tokenizer))
        if time.monotonic() - reported > 5:
            log.info(f"{build.dataset}/{TOKENS}: {done:,} of {len(missing):,} shards")
            reported = time.monotonic()
    return missing


def _write_chunk(build: Build, indexed: Indexed, tokenizer: DocumentTokenizer) -> Record:
    began, store, width = time.monotonic(), build.store, tokenizer.dtype.itemsize
    samples = read_index(store, indexed.index)
    reasons: list[str | None] = [None] * len(samples)
    offsets, lengths, starts = np.zeros((3, len(samples)), np.int64)

    with store.scratch_file() as scratch, scratch.open("w+b") as spool:
        for batch in _batches(build, indexed, samples, reasons):
            for position, ids in zip(batch, tokenizer.encode(list(batch.values())), strict=True):
                if ids is None:
                    reasons[position] = "its text is empty: the tokenizer finds no token in it"
                else:
                    offsets[position], lengths[position] = spool.tell(), len(ids)
                    spool.write(ids.data)
        order = sorted(np.flatnonzero(lengths), key=lambda p: chunk_order(samples[p], build.config))
        starts[order] = np.cumsum(lengths[order]) - lengths[order]

        def write(file: BinaryIO) -> None:
            shape = (int(lengths.sum()),)
            header = {"descr": tokenizer.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for position in order:
                spool.seek(offsets[position])
                file.write(spool.read(lengths[position] * width))

        chunk, chunk_size = store.add_file(".npy", write)

    bounds = [pa.array(column, mask=lengths == 0) for column in (starts, starts + lengths)]
    ledger, ledger_size = store.add_table(pa.table([*bounds, reasons], schema=LEDGER))
    return {
        "files": {chunk: chunk_size, ledger: ledger_size},
        "ledger": ledger,
        "chunk": chunk,
        "info": {
            "dtype": tokenizer.dtype.name,
            "eos": tokenizer.eos,
            "vocab_size": tokenizer.vocab_size,
        },
        "samples": len(order),
        "rejected": sum(reason is not None for reason in reasons),
        "rank": 0,
        "host": socket.gethostname(),
        "seconds": time.monotonic() - began,
    }


def _batches(
    build: Build, indexed: Indexed, samples: Sequence[Sample], reasons: list[str | None]
) -> Iterator[dict[int, str]]:
    """Documents by position, a few megabytes at a time. Notes why any cannot be read."""
    batch: dict[int, str] = {}
    size = 0
    with member_reader(indexed.shard) as read:
        for position, (source,) in select(samples, build.config, TOKENS):
            try:
                text = decode_text(read(source.members[0])) if source.members else source.value
                if not require_text(text).strip():
                    raise Rejected("is empty")
            except Rejected as reason:
                reasons[position] = f"its text {reason}"
                continue
            batch[position] = text
            if (size := size + len(text)) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = {}, 0
    yield batch
