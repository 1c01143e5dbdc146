"""A Lightning DataModule over the loaders. Importing it needs the "lightning" extra."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDict

from data_assets.errors import DataAssetsError, require
from data_assets.runtime.dataset import Dataset
from data_assets.runtime.loaders import EvalLoader, TrainLoader, eval_loader, train_loader
from data_assets.runtime.mixes import Mix, as_mix

require("lightning", extra="lightning", purpose="The DataModule")

from lightning.pytorch import LightningDataModule, Trainer  # noqa: E402
from lightning.pytorch.plugins import Precision  # noqa: E402

__all__ = ["DataModule", "Stage"]


class Stage:
    """How one stage loads.

    Args:
        split: The split to open, if it is not the one of the stage's name.
        wrapper: From the opened dataset to the one to load, such as `lambda d: d.take(100)`.
        **options: For `train_loader` or `eval_loader`.
    """

    def __init__(
        self,
        *,
        split: str | None = None,
        wrapper: Callable[[Any], Dataset | Mix] | None = None,
        **options: Any,
    ) -> None:
        self.split, self.wrapper, self.options = split, wrapper, options


class DataModule(LightningDataModule):
    """Keeps every stage and rank on one snapshot, and resumes on the checkpoint's own.

    `open_split(split, snapshot=...)` returns a dataset, as `partial(open_latents, store, name)`
    does. `snapshot` is None for the latest, or the `snapshot` of a dataset that it returned before.
    """

    def __init__(
        self,
        open_split: Callable[..., Dataset | Mix],
        *,
        train: Stage | None = None,
        val: Stage | None = None,
        test: Stage | None = None,
    ) -> None:
        super().__init__()
        if not callable(open_split):
            raise DataAssetsError(
                "DataModule opens each split itself, so that a resumed run gets its own snapshot. "
                "Give it a function, such as functools.partial(open_latents, store, dataset)."
            )
        self._open_split, self._stages = open_split, {"train": train, "val": val, "test": test}
        for name, stage in self._stages.items():
            if not isinstance(stage, Stage | None):
                raise DataAssetsError(f"{name} is {stage!r}. Give a Stage(batch_size=...).")
        self._snapshot: Any = None
        self._loader: TrainLoader | None = None
        self._saved: dict[str, Any] | None = None

    def train_dataloader(self) -> TrainLoader:
        dataset, options = self._prepare("train")
        if self.trainer is not None:
            accumulate = self.trainer.accumulate_grad_batches
            # Under manual optimization the module accumulates, and the Trainer cannot know.
            automatic = self.trainer.lightning_module.automatic_optimization
            if options.setdefault("accumulate", accumulate) != accumulate and automatic:
                raise DataAssetsError(
                    f"accumulate is {options['accumulate']}, but the Trainer's "
                    f"accumulate_grad_batches is {accumulate}. Set only the Trainer's."
                )
        saved, loader = self.state_dict()["loader"], train_loader(dataset, **options)
        loader._finishes_pass = self.trainer is None
        if saved is not None:
            loader.load_state_dict(saved)
        self._loader = loader
        return loader

    def val_dataloader(self) -> EvalLoader | list[EvalLoader]:
        if self._stages["val"] is None:
            return []  # `fit` asks whenever the module has a validation step.
        dataset, options = self._prepare("val")
        return eval_loader(dataset, **options)

    def test_dataloader(self) -> EvalLoader:
        dataset, options = self._prepare("test")
        return eval_loader(dataset, **options)

    def state_dict(self) -> dict[str, Any]:
        # Lightning saves a loader's state too, but ignores it at the end of an epoch.
        loader = self._saved if self._loader is None else self._loader.state_dict()
        return {"snapshot": self._snapshot, "loader": loader}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshot, self._saved = state_dict["snapshot"], state_dict["loader"]
        self._loader = None

    def _prepare(self, name: str) -> tuple[Dataset | Mix, dict[str, Any]]:
        stage, trainer = self._stages[name], self.trainer
        if stage is None:
            raise DataAssetsError(f"The DataModule has no {name} stage. Pass {name}=Stage(...).")
        split = stage.split or name
        dataset = self._open_split(split, snapshot=self._snapshot)
        if self._snapshot is None:
            self._snapshot = own = as_mix(dataset).snapshot
            if trainer is not None:
                # A publication may fall between two ranks' openings.
                self._snapshot = trainer.strategy.broadcast(own)
            if self._snapshot != own:
                dataset = self._open_split(split, snapshot=self._snapshot)
        options = dict(stage.options)
        if trainer is not None:
            _follow(trainer, options)
        return stage.wrapper(dataset) if stage.wrapper else dataset, options


def _follow(trainer: Trainer, options: dict[str, Any]) -> None:
    """Adds the Trainer's ranks, device and precision to a loader's options."""
    place = trainer.distributed_sampler_kwargs  # Data-parallel, under any strategy.
    if place and not options.keys() & {"rank", "world_size", "group"}:
        options.update(rank=place["rank"], world_size=place["num_replicas"])
    if options.get("numpy"):
        return
    options.setdefault("device", trainer.strategy.root_device)
    precision, transforms = trainer.precision_plugin, options.get("batch_transforms", ())
    if type(precision).convert_input is not Precision.convert_input:
        options["batch_transforms"] = [*transforms, partial(_seal, precision)]


def _seal(precision: Precision, batch: Any) -> Any:
    """Casts a batch as Lightning would, and hides it until Lightning has had its own try.

    To cast inputs, as for "bf16-true", Lightning rebuilds every mapping from its items. That
    strips a TensorDict of its batch size and its captions.
    """
    return _Sealed(batch.apply(precision.convert_input)) if isinstance(batch, TensorDict) else batch


class _Sealed:
    def __init__(self, batch: TensorDict) -> None:
        self._batch = batch

    def to(self, *args: Any, **kwargs: Any) -> TensorDict:
        """Lightning calls this next, to move the batch to its device."""
        return self._batch.to(*args, **kwargs)
