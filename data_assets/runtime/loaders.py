"""The training and evaluation loaders: a schedule in this process, a reader in the workers."""

import inspect
import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_assets.errors import DataAssetsError, choices
from data_assets.runtime import state
from data_assets.runtime.arguments import whole
from data_assets.runtime.batches import Columns, Key, flatten, to_numpy, to_tensordict
from data_assets.runtime.cache.staging import Stager, caches, shuffle_windows
from data_assets.runtime.dataset import Dataset
from data_assets.runtime.diffusion import BatchTransform, BuiltIn
from data_assets.runtime.hashing import key_of
from data_assets.runtime.mixes import Mix, as_mix
from data_assets.runtime.ranks import find_ranks, find_sizes
from data_assets.runtime.reader import Reader, Transform
from data_assets.runtime.schedule import EvalSchedule, Plan, Progress, TrainSchedule
from data_assets.runtime.seeding import borrowed_generators, making_batch
from data_assets.runtime.transfer import find_device, on_device
from data_assets.runtime.views import ViewRange, Views, ViewSampler

_OWN_ORDER = (
    "The loader orders and shards its samples itself. Under Lightning, overfit_batches= and "
    "predict() replace a loader's sampler: use dataset.take(n) and test() in their place."
)
_REFUSED = {
    "sampler": _OWN_ORDER,
    "batch_sampler": _OWN_ORDER,
    "shuffle": "train_loader always shuffles, by seed=, and eval_loader never does.",
    "drop_last": "Every batch is full, and no sample is dropped.",
    "collate_fn": "Batches are read whole. Change them with transform= or batch_transforms=.",
    "in_order": "Batches must arrive in order for a run to resume exactly.",
}


def train_loader(
    dataset: Dataset | Mix,
    batch_size: int | None = None,
    *,
    global_batch_size: int | None = None,
    seed: int = 0,
    steps: int | None = None,
    accumulate: int = 1,
    max_epochs: int | None = None,
    lanes: int = 16,
    **options: Any,
) -> "TrainLoader":
    """A DataLoader over an endless stream of shuffled epochs. Each loop carries on from the last.

    Args:
        batch_size: The rows of each batch that this rank gets. Give this or `global_batch_size`.
        global_batch_size: The samples of one optimizer step, over all ranks and micro-batches.
        steps: The optimizer steps in one loop. By default, samples // global batch.
        accumulate: The micro-batches that each step is yielded as.
        max_epochs: Raises before a step that would show any sample more often than this.
        lanes: How many places in the dataset are read at once. It is part of the order.
        **options: Those of `Loader`, and DataLoader's own such as `num_workers`.
    """
    return TrainLoader(
        dataset,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        seed=seed,
        steps=steps,
        accumulate=accumulate,
        max_epochs=max_epochs,
        lanes=lanes,
        **options,
    )


def eval_loader(
    dataset: Dataset | Mix,
    batch_size: int | None = None,
    *,
    global_batch_size: int | None = None,
    seed: int = 0,
    **options: Any,
) -> "EvalLoader":
    """A DataLoader that gives every sample once over all ranks, in equal steps on each.

    Padding rows have `batch["valid"] == False`. `seed` is for transforms and views, which are the
    same in every loop. `options` are those of `Loader`, and DataLoader's own.
    """
    return EvalLoader(
        dataset, batch_size=batch_size, global_batch_size=global_batch_size, seed=seed, **options
    )


class _Sampler(DistributedSampler):
    """Hands a loop's plans to DataLoader. Its base class tells Lightning not to shard it again."""

    def __init__(self) -> None:
        self.length = 0
        self.plans: Iterator[Plan] | None = None
        self.unused = False
        """True in a training loader that has neither begun a loop nor loaded a state."""
        self.accumulates = False
        """True in one that yields micro-batches, unless the DataModule made it."""

    def set_epoch(self, epoch: int) -> None:
        """Changes no order. It is the only sign that a loader gets of Lightning's Trainer."""
        # Users' own loops call it too, and may count from 1.
        frame = sys._getframe(1).f_back
        if not frame or not frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
            return
        remedy = "Use data_assets.runtime.lightning.DataModule"
        if self.accumulates:
            raise DataAssetsError(
                "Lightning saves checkpoints between micro-batches, from which a loader with "
                f"accumulate= cannot resume on its own. {remedy}."
            )
        if epoch and self.unused:
            raise DataAssetsError(
                f"Lightning begins epoch {epoch} with a new loader, which would repeat the data "
                "from its start: Lightning restores no loader at the end of an epoch. "
                f"{remedy}, or call the loader's load_state_dict yourself."
            )

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        plans, self.plans = self.plans, None
        if plans is None:
            raise DataAssetsError(
                "A data-assets loader was rebuilt as another DataLoader, which would shard it "
                "twice and lose its state. With Accelerate, leave it out of accelerator.prepare(), "
                "give it device=accelerator.device, and save it with "
                "accelerator.register_for_checkpointing(loader)."
            )
        return plans


class Loader(DataLoader):
    """What the two loaders share.

    Args:
        rank, world_size, group: This process's place among the data-parallel ranks.
        views: The views of each scene: a count, `(fewest, most)`, or a dict of those by source.
        view_budget: The views in each batch of a rank, in place of a batch size.
        view_sampler: `(scene, available, n)` to the indices of n views. Random by default.
        per_view: Further assets or fields whose first axis is views, such as cameras.
        pad_views: Lets scenes with too few views repeat them, and adds `batch["view_valid"]`.
        transform: Changes each sample, in the workers.
        batch_transforms: Change each batch in turn, on the device.
        device: Where batches are delivered.
        numpy: Yields nested dicts of NumPy arrays in place of TensorDicts.
    """

    def __init__(
        self,
        dataset: Dataset | Mix,
        *,
        batch_size: int | None,
        global_batch_size: int | None,
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        views: ViewRange | Mapping[str, ViewRange] | None = None,
        view_budget: int | None = None,
        view_sampler: ViewSampler | None = None,
        per_view: Sequence[str | Key] = (),
        pad_views: bool = False,
        transform: Transform | None = None,
        batch_transforms: Sequence[BatchTransform | BuiltIn] = (),
        device: torch.device | str | int | None = None,
        numpy: bool = False,
        **options: Any,
    ) -> None:
        _check_options(options)
        self._mix = mix = as_mix(dataset)
        ranks = find_ranks(rank, world_size, group)
        self._sizes = find_sizes(ranks, accumulate, batch_size, global_batch_size, view_budget)
        if views is None and (view_budget or view_sampler or per_view or pad_views):
            raise DataAssetsError("The options for views need views=, such as views=(2, 8).")
        self._views = (
            None if views is None else Views(mix, views, per_view, view_sampler, pad_views)
        )
        self._device, self._numpy = find_device(device), numpy
        if numpy and self._device.type != "cpu":
            raise DataAssetsError("NumPy arrays stay on the CPU. Leave out numpy= or device=.")
        if not isinstance(batch_transforms, Sequence):
            raise DataAssetsError("batch_transforms takes a list, even of one transform.")
        self._transforms = [
            t._bind(mix, self._views) if isinstance(t, BuiltIn) else t for t in batch_transforms
        ]
        functions = self._transforms + ([] if transform is None else [transform])
        if not all(callable(f) and not isinstance(f, type) for f in functions):
            raise DataAssetsError(
                "transform= takes a function of a sample. batch_transforms= takes functions of a "
                'batch, and instances such as SampleLatents("image"). Neither takes a class.'
            )
        options.setdefault("pin_memory", self._device.type == "cuda")
        # Or each loop would draw from torch's own generator, and a resumed run once too often.
        options.setdefault("generator", torch.Generator())
        self._sampler = _Sampler()
        self._windows = Counter[str]()
        # One plan is one batch. With batch_size=None, Accelerate would fail without our remedy.
        super().__init__(
            Reader(mix, self._views, transform),
            batch_size=1,
            sampler=self._sampler,
            collate_fn=operator.itemgetter(0),
            **options,
        )
        vars(self)["batch_size"] = self._sizes.rows  # Trainers read it, and DataLoader seals it.

    def _batches(
        self, plans: Iterator[Plan], again: Iterator[Plan], ahead: float = math.inf
    ) -> Iterator[tuple[Plan, Any]]:
        """A node cache is filled for the same plans `again`, at most `ahead` steps in advance."""
        self._sizes.ranks.confirm()
        own, plans = itertools.tee(plans)
        batches = on_device(self._read(plans), self._device)
        # Its threads start after the workers are forked.
        world = self._sizes.ranks.world_size
        stager = (
            Stager(self._mix, again, world, self._windows, ahead) if caches(self._mix) else None
        )
        try:
            for columns, plan in zip(batches, own, strict=True):
                if stager:
                    stager.delivered(plan)
                yield plan, self._finish(plan, columns)
        finally:
            if stager:
                stager.close()

    def _read(self, plans: Iterator[Plan]) -> Iterator[Columns]:
        if not self.num_workers and not self.pin_memory:
            # DataLoader would have nothing to do, and take a tenth of the time to do it.
            return map(self.dataset.__getitem__, plans)
        self._sampler.plans = plans
        return super().__iter__()

    def _finish(self, plan: Plan, columns: Columns) -> Any:
        if self._numpy and not self._transforms:
            return to_numpy(columns)
        batch = to_tensordict(columns, len(plan.ids))
        if self._transforms:
            with making_batch(plan.step, plan.seeds), borrowed_generators(self._device) as reseed:
                reseed(key_of("batch", int(plan.seeds[0])))
                for transform in self._transforms:
                    if (batch := transform(batch)) is None:
                        raise DataAssetsError(f"{transform!r} returned None. Return the batch.")
        if self._numpy and not isinstance(batch, Mapping):
            raise DataAssetsError(
                f"The last batch transform returned a {type(batch).__name__}. With numpy=True, "
                "return a TensorDict or a dict."
            )
        return to_numpy(flatten(batch)) if self._numpy else batch


def _check_options(options: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if name in options:
            raise DataAssetsError(f"Leave out {name}=. {reason}")
    known = set(inspect.signature(Loader.__init__).parameters) - {"self", "options", "accumulate"}
    known |= set(inspect.signature(DataLoader.__init__).parameters) - {"self", *_REFUSED}
    for name in options.keys() - known:
        raise DataAssetsError(f'This loader has no option "{name}". {choices(name, sorted(known))}')


class TrainLoader(Loader):
    _trained: Callable[[], int] | None = None
    """Counts the batches that the trainer has finished. It also cuts a resumed pass short."""

    def __init__(
        self,
        dataset: Dataset | Mix,
        *,
        seed: int,
        steps: int | None,
        max_epochs: int | None,
        lanes: int,
        **options: Any,
    ) -> None:
        super().__init__(dataset, **options)
        self._schedule = TrainSchedule(
            self._mix,
            self._views,
            self._sizes,
            whole("seed", seed, 0),
            whole("lanes", lanes),
            None if max_epochs is None else whole("max_epochs", max_epochs),
        )
        self._steps = self._schedule.usual_steps() if steps is None else whole("steps", steps)
        self._sampler.length = self._steps * self._sizes.accumulate
        self._sampler.unused, self._sampler.accumulates = True, self._sizes.accumulate > 1
        self._progress = self._schedule.start()
        self._before: tuple[int, Progress, int] | None = None
        self._windows = shuffle_windows(self._schedule)
        self._steps_into_pass, self._resuming, self._loop = 0, False, 0

    def _follow(self, trained: Callable[[], int]) -> None:
        self._trained, self._sampler.accumulates = trained, False

    @property
    def step(self) -> int:
        """The optimizer steps that have been yielded in full, in this run and those it resumes."""
        return self._progress.step

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, and the same on every rank. A step that is half yielded is not counted."""
        if self._trained and self._before and self._trained() == self._before[0]:
            return state.save(self._schedule, *self._before[1:])  # The trainer is within a batch.
        return state.save(self._schedule, self._progress, self._steps_into_pass)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next loop go on from that state, and finish the pass that was under way."""
        self._progress, self._steps_into_pass = state.load(self._schedule, state_dict)
        self._resuming, self._before, self._sampler.unused = not self._trained, None, False
        self._loop += 1

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so nothing happens until the first batch: Lightning makes spare iterators.
        self._loop = loop = self._loop + 1
        if not self._resuming or self._steps_into_pass >= self._steps:
            self._steps_into_pass = 0
        self._resuming = self._sampler.unused = False
        steps = self._steps - self._steps_into_pass
        stop = self.step + steps
        plans = self._schedule.plans(self._progress, steps)
        again = self._schedule.twin().plans(self._progress.copy(), steps)
        for plan, batch in self._batches(plans, again, ahead=self._schedule.usual_steps()):
            if self._trained:
                self._before = self._trained(), self._progress.copy(), self._steps_into_pass
            if plan.completes:
                self._progress.advance(plan.completes)
                self._steps_into_pass = (self._steps_into_pass + 1) % self._steps
            yield batch
            if loop != self._loop:
                raise DataAssetsError(
                    "This loop is out of date: since its last batch, the loader has loaded a "
                    "state or begun another loop. Begin a new loop over the loader."
                )
        if self.step < stop:
            raise DataAssetsError(self._schedule.overrun(self._progress))


class EvalLoader(Loader):
    def __init__(self, dataset: Dataset | Mix, *, seed: int, **options: Any) -> None:
        if "accumulate" in options:
            raise DataAssetsError("Evaluation takes no optimizer steps. Leave out accumulate=.")
        super().__init__(dataset, **options)
        self._schedule = EvalSchedule(self._mix, self._views, self._sizes, whole("seed", seed, 0))
        self._sampler.length = self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (batch for _, batch in self._batches(self._schedule.plans(), self._schedule.plans()))
