"""Datasets of token sequences, cut at any length from a split's one stream of documents."""

import os
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from data_assets.errors import DataAssetsError
from data_assets.runtime.arguments import one_of, whole
from data_assets.runtime.batches import Columns, Layout
from data_assets.runtime.cache.items import Item, TokenRange, Use, first_and_last
from data_assets.runtime.cache.node import Cache
from data_assets.runtime.dataset import Bucket, Dataset, Picks, checked_index
from data_assets.runtime.files import Recent
from data_assets.runtime.split import Split, Trace, integers
from data_assets.store.tensors import Field

IGNORED = -100
"""The label that `cross_entropy` leaves out."""


def open_tokens(
    store: str | os.PathLike[str],
    dataset: str,
    split: str = "train",
    *,
    seq_len: int,
    snapshot: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
    labels: Literal["next", "aligned"] = "next",
    documents: bool = False,
) -> "Tokens":
    """One split of a dataset's latest snapshot, or of the given one, in sequences of `seq_len`.

    `labels="aligned"` is for Hugging Face models, which shift labels themselves.
    `documents=True` adds `position_ids` and `segment_ids`, which restart at each document.
    `cache` and `cache_limit` are as for `open_latents`.
    """
    one_of("labels", labels, ("next", "aligned"))
    opened = Split(store, dataset, split, snapshot)
    opened.use_cache(cache, cache_limit)
    return Tokens(opened, whole("seq_len", seq_len), int(labels == "next"), documents)


class Tokens(Dataset):
    """The stream is spans of chunks, laid end to end."""

    def __init__(self, split: Split, seq_len: int, shift: int, documents: bool) -> None:
        super().__init__(split)
        tokenizer = split.manifest["tokenizer"]
        if tokenizer is None:
            raise DataAssetsError(
                f'"{split.manifest["dataset"]}" has no tokens. Open it with open_latents, '
                'or add "tokens" to it in datasets.yaml and materialize.'
            )
        self.seq_len, self.eos, self.vocab_size = seq_len, tokenizer["eos"], tokenizer["vocab_size"]
        self._dtype, self._shift, self._with_documents = tokenizer["dtype"], shift, documents
        spans = split.table("spans")
        shards, starts, stops = (integers(spans[column]) for column in ("shard", "start", "stop"))
        self._paths = dict(zip(shards.tolist(), spans["file"].to_pylist(), strict=True))
        # The range of each shard's chunk that holds this split.
        self._high = np.zeros(shards.max(initial=0) + 1, np.int64)
        self._low = np.full_like(self._high, 1 << 62)
        np.minimum.at(self._low, shards, starts)
        np.maximum.at(self._high, shards, stops)
        self._documents: Recent[int, tuple[np.ndarray, np.ndarray]] = Recent(1024, 128 << 20)
        self._set_spans(shards, starts, stops)

    def __len__(self) -> int:
        return max(0, int(self._edges[-1]) - 1) // self.seq_len

    def trace(self, index: int) -> list[Trace]:
        """The shard, key and kept metadata of each document in a sequence's `input_ids`."""
        # Evaluation gives the tail the id that follows the last whole sequence.
        if not (self._has_tail and index == len(self)):
            index = checked_index(index, len(self))
        traces = []
        for shard, start, stop in self._pieces(int(index) * self.seq_len, self.seq_len):
            starts, rows = self._documents.get(shard, self._load_documents)
            first, last = starts.searchsorted([start, stop - 1], "right")
            traces += self._split.trace(shard, rows[first - 1 : last].tolist())
        return traces

    def _set_spans(self, shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self._shard, self._start = shards, starts
        self._edges = np.concatenate([[0], np.cumsum(stops - starts)])
        self._has_tail = int(self._edges[-1]) - self._shift > len(self) * self.seq_len

    def _keep_first(self, count: int) -> None:
        self._edges = np.minimum(self._edges, count * self.seq_len + 1)
        self._has_tail = False

    def _keep_keys(self, keys: list[str]) -> None:
        stops = self._start + np.diff(self._edges)
        found = [
            match
            for match in self._split.matches(keys, self._shard, ["token_start", "token_stop"])
            if np.any(
                (self._shard == match["shard"])
                & (self._start <= match["token_start"])
                & (match["token_stop"] <= stops)
            )
        ]
        chosen = self._split.one_each(keys, found)
        columns = "shard", "token_start", "token_stop"
        self._set_spans(*(np.array([match[c] for match in chosen], np.int64) for c in columns))

    def _identity(self) -> str:
        return f"{super()._identity()}, seq_len={self.seq_len}"

    def _buckets(self, evaluation: bool = False) -> list[Bucket]:
        names = ["input_ids", "labels"] + ["position_ids", "segment_ids"] * self._with_documents
        layout: Layout = {(name,): Field("int64", (self.seq_len,)) for name in names}
        # A sequence belongs to the span in which it starts.
        total = len(self) + (evaluation and self._has_tail)
        edges = np.unique(np.minimum(-(-self._edges // self.seq_len), total))
        return [Bucket(layout, edges[:-1], np.diff(edges))] if total else []

    def _read(self, ids: np.ndarray, picks: Picks) -> Columns:
        length, chunk, cache = self.seq_len, self._split.files.arrays, self._split.files.cache
        firsts = ids * length
        spans = self._edges.searchsorted(firsts, "right") - 1
        starts = firsts - self._edges[spans] + self._start[spans]
        within = firsts + length < self._edges[spans + 1]
        shards = self._shard[spans].tolist()
        files = [self._item(cache, shard) if cache else self._paths[shard] for shard in shards]
        rows = [  # Bytes are joined more quickly than arrays, and keep no file in a full cache.
            chunk(file)[start : start + length + 1].tobytes() if inside else b""
            for file, start, inside in zip(files, starts.tolist(), within.tolist(), strict=True)
        ]
        ends = {}
        for row in (~within).nonzero()[0].tolist():
            pieces = [chunk(file)[a:b] for _, file, a, b in self._crossing(cache, int(firsts[row]))]
            count = sum(map(len, pieces))
            pieces.append(np.full(length + 1 - count, self.eos or 0, self._dtype))
            rows[row], ends[row] = b"".join(pieces), count - self._shift
        tokens = np.ndarray((len(ids), length + 1), self._dtype, b"".join(rows))
        arrays = {
            "input_ids": tokens[:, :-1].astype(np.int64),
            "labels": tokens[:, self._shift : length + self._shift].astype(np.int64),
        }
        if self._with_documents:
            arrays |= self._positions(firsts)
        for row, end in ends.items():
            arrays["labels"][row, end:] = IGNORED
        return {(name,): torch.from_numpy(array) for name, array in arrays.items()}

    def _uses(self, cache: Cache, ids: np.ndarray) -> Iterator[Use]:
        firsts = ids * self.seq_len
        spans = self._edges.searchsorted(firsts, "right") - 1
        homes = first_and_last(self._shard[spans])
        reads = [(shard, self._item(cache, shard), first, last) for shard, first, last in homes]
        for row in np.flatnonzero(firsts + self.seq_len >= self._edges[spans + 1]).tolist():
            reads += [(s, item, row, row) for s, item, *_ in self._crossing(cache, firsts[row])]
        for shard, item, first, last in reads:
            yield Use(first, last, item)
            if self._with_documents:
                yield Use(first, last, cache.whole(self._split.rows_path(shard)))

    def _item(self, cache: Cache, shard: int, *tokens: int) -> Item:
        """A range of a chunk, by default the split's. If that is most of it, the whole chunk."""
        start, stop = tokens or (int(self._low[shard]), int(self._high[shard]))
        whole = cache.whole(self._paths[shard])
        some = TokenRange(whole.path, self._dtype, start, stop)
        return some if some.size < whole.size / 2 else whole

    def _crossing(self, cache: Cache | None, first: int) -> Iterator[tuple[int, Any, int, int]]:
        """The shard, file and range of each piece of a sequence that leaves its span.

        The next chunk is mostly another node's to train on, so only these tokens are fetched.
        """
        pieces = list(self._pieces(int(first), self.seq_len + 1))
        for shard, start, stop in pieces:
            tokens = () if shard == pieces[0][0] else (start, stop)
            file = self._item(cache, shard, *tokens) if cache else self._paths[shard]
            yield shard, file, start, stop

    def _mask(self, columns: Columns, padding: np.ndarray) -> None:
        columns["labels",][torch.from_numpy(padding)] = IGNORED

    def _pieces(self, first: int, count: int) -> Iterator[tuple[int, int, int]]:
        """The shard and the range of its chunk, for each span that a range of the stream meets."""
        last = min(first + count, int(self._edges[-1]))
        while first < last:
            span = self._edges.searchsorted(first, "right") - 1
            stop = min(last, int(self._edges[span + 1]))
            shift = int(self._start[span] - self._edges[span])
            yield int(self._shard[span]), first + shift, stop + shift
            first = stop

    def _positions(self, firsts: np.ndarray) -> dict[str, np.ndarray]:
        # The tables give the borders. EOS cannot: some tokenizers also begin a document with it.
        positions = np.zeros((len(firsts), self.seq_len), np.int64)
        segments = np.zeros_like(positions)
        for row, first in enumerate(firsts.tolist()):
            borders = [0]
            for shard, start, stop in self._pieces(first, self.seq_len):
                starts, _ = self._documents.get(shard, self._load_documents)
                low, high = starts.searchsorted([start + 1, stop])
                shift = borders[-1] - start
                borders += [*(starts[low:high] + shift).tolist(), stop + shift]
            lengths, end = np.diff(borders), borders[-1]
            positions[row, :end] = np.arange(end) - np.repeat(borders[:-1], lengths)
            segments[row, :end] = np.repeat(np.arange(1, len(borders)), lengths)
        return {"position_ids": positions, "segment_ids": segments}

    def _load_documents(self, shard: int) -> tuple[tuple[np.ndarray, np.ndarray], int]:
        starts, rows = self._split.documents(shard)
        return (starts, rows), starts.nbytes + rows.nbytes
