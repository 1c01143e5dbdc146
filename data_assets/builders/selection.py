"""What each asset reads from a shard, and the digest of that: the data's half of an address."""

from collections.abc import Iterator, Sequence

from data_assets.builders.config import DatasetConfig
from data_assets.builders.config.schema import TOKENS
from data_assets.builders.splits import split_hash
from data_assets.errors import Rejected
from data_assets.shards.inputs import Source, find_input
from data_assets.shards.samples import Sample
from data_assets.store import Record, digest

Selected = tuple[int, list[Source]]
"""A sample's position in its shard, and its inputs."""


def select(samples: Sequence[Sample], config: DatasetConfig, asset: str) -> Iterator[Selected]:
    """The samples that have all of the asset's inputs."""
    names, claimed = config.inputs[asset], config.all_inputs
    for position, sample in enumerate(samples):
        sources = [find_input(sample, name, claimed) for name in names]
        if all(sources):
            yield position, list(filter(None, sources))


def chunk_order(sample: Sample, config: DatasetConfig) -> int:
    """Documents are laid down by split hash, which makes each split one range of a chunk."""
    try:
        return split_hash(sample, config)
    except Rejected:
        return -1


def summarize(samples: Sequence[Sample], config: DatasetConfig, asset: str) -> Record:
    read: list[object] = [None] * len(samples)
    count = size = 0
    for position, sources in select(samples, config, asset):
        order = [chunk_order(samples[position], config)] if asset == TOKENS else []
        read[position] = [*(source.digest for source in sources), *order]
        count += 1
        size += sum(member.size for source in sources for member in source.members)
    return {"digest": digest(read), "samples": count, "bytes": size}


def selection_key(config: DatasetConfig) -> object:
    """All in the config that `summarize` depends on."""
    return [config.inputs, config.splits.by, config.splits.from_]
