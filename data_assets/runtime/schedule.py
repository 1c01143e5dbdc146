"""Which samples each step gives to this rank: arithmetic on positions, with no file read."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from data_assets.errors import DataAssetsError
from data_assets.runtime.batches import Layout, show
from data_assets.runtime.dataset import Bucket
from data_assets.runtime.hashing import key_of, scramble
from data_assets.runtime.mixes import Mix
from data_assets.runtime.order import Shuffle, Stored, by_lane, lane_of
from data_assets.runtime.ranks import Sizes
from data_assets.runtime.turns import Turns
from data_assets.runtime.views import Views

_BLOCK_ROWS = 1 << 15

Member = tuple[int, int]
"""A source, and one of its buckets."""


class Draw(NamedTuple):
    """How many samples a step takes, over all ranks, from one bucket of one source."""

    source: int
    bucket: int
    samples: int


class Plan(NamedTuple):
    """One batch of one rank. The arrays have an entry for each row."""

    step: int
    sources: np.ndarray
    ids: np.ndarray
    seeds: np.ndarray
    views: int
    valid: np.ndarray | None = None
    completes: tuple[Draw, ...] = ()
    """On the last micro-batch of a training step, all that the step drew."""


class Stretch(NamedTuple):
    """The steps up to `stop` that had one global batch and one set of weights."""

    stop: int
    batch: int
    weights: list[Fraction]


@dataclass
class Progress:
    step: int
    turns: list[int]
    """By source: the steps that drew from it."""
    positions: list[list[int]]
    """By source and bucket: the samples drawn."""
    history: tuple[Stretch, ...] = ()
    """Of the runs that this one resumes, if their state had it."""

    def copy(self) -> "Progress":
        return replace(self, turns=self.turns[:], positions=[own[:] for own in self.positions])

    def advance(self, draws: tuple[Draw, ...]) -> None:
        self.step += 1
        for source, bucket, samples in draws:
            self.turns[source] += 1
            self.positions[source][bucket] += samples


def _buckets(mix: Mix, views: Views | None, evaluation: bool) -> list[list[Bucket]]:
    found = [mix._buckets(source, evaluation) for source in range(len(mix.sources))]
    return [views.merge(buckets) for buckets in found] if views else found


class TrainSchedule:
    def __init__(
        self,
        mix: Mix,
        views: Views | None,
        sizes: Sizes,
        seed: int,
        lanes: int,
        max_epochs: int | None,
    ) -> None:
        self.mix, self.views, self.sizes, self.seed, self.lanes = mix, views, sizes, seed, lanes
        self._max_epochs = max_epochs
        for dataset in mix._datasets:
            if not len(dataset):
                raise DataAssetsError(
                    f"There is nothing to train on in {dataset._split} ({dataset._identity()}). "
                    "Use another split or selection, or for tokens a shorter seq_len."
                )
        self.streams = [
            [
                Shuffle(bucket, key_of(seed, name, n), lanes, key_of(seed, name, 0))
                for n, bucket in enumerate(buckets)
            ]
            for name, buckets in zip(mix.sources, _buckets(mix, views, False), strict=True)
        ]
        self.bucket_turns = [Turns([stream.size for stream in own]) for own in self.streams]
        if mix._per_sample:
            self._require_shared_shapes()
            self._turns, self._shapes = self._shape_turns(mix._weights)
        else:
            self._turns = Turns(mix._weights)
        self._warn_of_small_buckets()

    def start(self) -> Progress:
        return Progress(0, [0] * len(self.streams), [[0] * len(own) for own in self.streams])

    def replay(self, history: Sequence[Stretch]) -> list[list[int]]:
        """The positions after these stretches, in a time that does not depend on their lengths."""
        positions, start = self.start().positions, 0
        turns = [0] * len(positions)
        for stop, batch, weights in history:
            if self.mix._per_sample:
                by_shape, shapes = self._shape_turns(weights)
                for (members, own), steps in zip(shapes, by_shape.among(start, stop), strict=True):
                    drawn = sum(positions[source][bucket] for source, bucket in members)
                    counts = own.among(drawn, drawn + steps * batch)
                    for (source, bucket), samples in zip(members, counts, strict=True):
                        positions[source][bucket] += samples
            else:
                for source, steps in enumerate(Turns(weights).among(start, stop)):
                    counts = self.bucket_turns[source].among(turns[source], turns[source] + steps)
                    for bucket, count in enumerate(counts):
                        positions[source][bucket] += count * batch
                    turns[source] += steps
            start = stop
        return positions

    def twin(self) -> "TrainSchedule":
        """A schedule for another thread, which may be in another epoch."""
        twin = copy.copy(self)
        twin.streams = [[copy.copy(stream) for stream in own] for own in self.streams]
        return twin

    def usual_steps(self) -> int:
        """The steps that draw as many samples as there are."""
        batch = sum(w * self._mean_batch(source) for source, w in enumerate(self.mix._weights))
        return max(1, len(self.mix) * sum(self.mix._weights) // batch)

    def plans(self, progress: Progress, steps: int) -> Iterator[Plan]:
        """The coming batches. They end early, before a step that `overrun` objects to."""
        progress = progress.copy()
        # Blocks start small so that the first batch does not wait for the order of thousands.
        stop, most = progress.step + steps, 8
        while block := self._block(progress, min(most, stop - progress.step)):
            yield from block
            most = min(most * 8, 2048)

    def overrun(self, progress: Progress, draws: tuple[Draw, ...] = ()) -> str | None:
        """Why the next step would break `max_epochs`, if it would."""
        if self._max_epochs is None:
            return None
        for source, bucket, samples in draws or self._next(progress)[1]:
            size = self.streams[source][bucket].size
            if progress.positions[source][bucket] + samples > size * self._max_epochs:
                where = "a bucket of " if len(self.streams[source]) > 1 else ""
                return (
                    f"Step {progress.step:,} would begin epoch {self._max_epochs + 1} of the "
                    f"{size:,} samples in {where}{self.mix._datasets[source]._split}, and "
                    f"max_epochs is {self._max_epochs}. Train for fewer steps, add data, or "
                    "raise max_epochs."
                )
        return None

    def _next(self, progress: Progress) -> tuple[int, tuple[Draw, ...]]:
        """The next step's view count and draws."""
        turn = self._turns.whose(progress.step)
        source = 0 if self.mix._per_sample else turn
        views = self.views.count(source, self.seed, progress.step) if self.views else 0
        size = self.sizes.global_batch(views)
        if not self.mix._per_sample:
            bucket = self.bucket_turns[source].whose(progress.turns[source])
            return views, (Draw(source, bucket, size),)
        members, turns = self._shapes[turn]
        drawn = sum(progress.positions[source][bucket] for source, bucket in members)
        counts = zip(members, turns.among(drawn, drawn + size), strict=True)
        return views, tuple(Draw(*member, count) for member, count in counts if count)

    def _block(self, progress: Progress, most: int) -> list[Plan]:
        """Plans some steps at once, and advances `progress` past them."""
        steps: list[tuple[int, int, tuple[Draw, ...], int]] = []
        streams, positions, rows = [], [], 0
        while len(steps) < most and rows < _BLOCK_ROWS:
            views, draws = self._next(progress)
            if self.overrun(progress, draws):
                break
            stream, position = self._share(progress, draws)
            steps.append((progress.step, views, draws, len(position)))
            streams.append(stream)
            positions.append(position)
            rows += len(position)
            progress.advance(draws)
        if not steps:
            return []
        sources, ids, seeds = self._resolve(np.concatenate(streams), np.concatenate(positions))
        plans, start = [], 0
        for step, views, draws, count in steps:
            for left in reversed(range(self.sizes.accumulate)):
                own = slice(start, start := start + count // self.sizes.accumulate)
                done = () if left else draws
                plans.append(Plan(step, sources[own], ids[own], seeds[own], views, None, done))
        return plans

    def _share(self, progress: Progress, draws: tuple[Draw, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The stream and position of each of this rank's rows, from a batch sorted by lane."""
        if len(draws) == 1:
            ((source, bucket, count),) = draws
            first = progress.positions[source][bucket]
            own = first + by_lane(first % self.lanes, count, self.lanes)[self.sizes.share(count)]
            return np.array([source << 32 | bucket]).repeat(len(own)), own
        counts = [draw.samples for draw in draws]
        firsts = [progress.positions[source][bucket] for source, bucket, _ in draws]
        streams = [source << 32 | bucket for source, bucket, _ in draws]
        share = self.sizes.share(sum(counts))
        runs = [np.arange(first, first + n) for first, n in zip(firsts, counts, strict=True)]
        positions = np.concatenate(runs)
        own = np.argsort(lane_of(positions, self.lanes), kind="stable")[share]
        return np.repeat(streams, counts)[own], positions[own]

    def _resolve(self, streams: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each row's source, id and seed."""
        ids, seeds = np.empty_like(positions), np.empty(len(positions), np.uint64)
        for stream in np.unique(streams).tolist():
            source, bucket = divmod(stream, 1 << 32)
            shuffle, rows = self.streams[source][bucket], streams == stream
            ids[rows] = shuffle.ids(positions[rows])
            seeds[rows] = scramble(key_of("seeds", shuffle.key), positions[rows])
        return streams >> 32, ids, seeds

    def _by_shape(self, weights: list[Fraction]) -> list[dict[Member, Fraction]]:
        """The buckets of each shape, with their shares of all draws."""
        shapes: dict[frozenset[Any], dict[Member, Fraction]] = {}
        for source, own in enumerate(self.streams):
            weight = weights[source] / len(self.mix._datasets[source])
            for bucket, stream in enumerate(own):
                members = shapes.setdefault(frozenset(stream.bucket.layout.items()), {})
                members[source, bucket] = weight * stream.size
        return list(shapes.values())

    def _shape_turns(
        self, weights: list[Fraction]
    ) -> tuple[Turns, list[tuple[list[Member], Turns]]]:
        """In a per-sample mix a step takes a shape, and its rows take turns among the sources."""
        shapes = self._by_shape(weights)
        within = [(list(members), Turns(list(members.values()))) for members in shapes]
        return Turns([sum(members.values()) for members in shapes]), within

    def _require_shared_shapes(self) -> None:
        shapes = self._by_shape(self.mix._weights)
        mixing = {source for members in shapes if len(members) > 1 for source, _ in members}
        if len(self.streams) > 1 and (alone := set(range(len(self.streams))) - mixing):
            one, other = min(alone), int(min(alone) == 0)
            names = list(self.mix.sources)
            layouts = (self.streams[source][0].bucket.layout for source in (one, other))
            raise DataAssetsError(
                f'Samples of "{names[one]}" cannot share a batch with those of "{names[other]}": '
                f'{_difference(*layouts)}. Use per="batch", or give them equal shapes and dtypes.'
            )

    def _mean_batch(self, source: int) -> Fraction:
        if self.views is None:
            return Fraction(self.sizes.global_batch(0))
        counts, weights = self.views.odds(source)
        batches = [self.sizes.global_batch(count) for count in counts]
        return Fraction(int(weights @ batches), int(weights.sum()))

    def _warn_of_small_buckets(self) -> None:
        shares: dict[Member, Fraction] = {}
        for members in self._by_shape(self.mix._weights) if self.mix._per_sample else ():
            total = sum(members.values())
            shares |= {member: weight / total for member, weight in members.items()}
        for source, own in enumerate(self.streams):
            batch = self.sizes.global_batch(self.views.odds(source)[0][0] if self.views else 0)
            if small := [
                stream.size
                for bucket, stream in enumerate(own)
                if stream.size < batch * shares.get((source, bucket), 1)
            ]:
                split = self.mix._datasets[source]._split
                where = f"{len(small)} of {len(own)} buckets in {split} have"
                warnings.warn(
                    f"{where if len(own) > 1 else f'All of {split} has'} fewer samples than a "
                    f"global batch of {batch} takes from it (as few as {min(small)}), so such a "
                    "batch repeats samples. Use a smaller batch or fewer buckets.",
                    stacklevel=5,
                )


def _difference(one: Layout, other: Layout) -> str:
    key = next(key for key in one if one[key] != other[key])
    (dtype, shape), (other_dtype, other_shape) = one[key], other[key]
    return f"{show(key)} is {dtype} {list(shape)} against {other_dtype} {list(other_shape)}"


class EvalSchedule:
    """Every bucket of every source in stored order, each padded to a whole global batch."""

    def __init__(self, mix: Mix, views: Views | None, sizes: Sizes, seed: int) -> None:
        self._views, self._sizes, self._seed = views, sizes, seed
        self._keys = [key_of("evaluation", seed, name) for name in mix.sources]
        self._orders = [
            (source, Stored(bucket))
            for source, buckets in enumerate(_buckets(mix, views, True))
            for bucket in buckets
        ]

    def steps(self) -> int:
        if self._views:
            return sum(1 for _ in self._cuts())
        return sum(-(-order.size // self._sizes.global_batch(0)) for _, order in self._orders)

    def plans(self) -> Iterator[Plan]:
        for step, (source, order, start, views) in enumerate(self._cuts()):
            share = self._sizes.share(self._sizes.global_batch(views))
            positions = np.arange(start + share.start, start + share.stop)
            # Padding repeats a real sample, since zeros can make a model return NaN.
            ids = order.ids(np.minimum(positions, order.size - 1))
            seeds = scramble(self._keys[source], ids)
            yield Plan(step, np.full(len(ids), source), ids, seeds, views, positions < order.size)

    def _cuts(self) -> Iterator[tuple[int, Stored, int, int]]:
        step = 0
        for source, order in self._orders:
            start = 0
            while start < order.size:
                views = self._views.count(source, self._seed, step) if self._views else 0
                yield source, order, start, views
                start, step = start + self._sizes.global_batch(views), step + 1
