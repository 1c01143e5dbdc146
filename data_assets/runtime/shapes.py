"""Batches a stream of items whose tensors come in several shapes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensordict import TensorDict

from data_assets.runtime.arguments import whole
from data_assets.runtime.batches import Key, flatten, stack, to_tensordict


def batch_by_shape(items: Iterable[Mapping[str, Any]], batch_size: int) -> Iterator[TensorDict]:
    """Stacks items that agree in every field's shape and dtype, as soon as there are enough.

    When the items end, what is left of each shape comes as a smaller batch.
    """
    whole("batch_size", batch_size)
    waiting: dict[frozenset[Any], list[dict[Key, Any]]] = {}
    for item in items:
        fields = flatten(item)
        layout = frozenset(
            (key, getattr(value, "shape", None), str(getattr(value, "dtype", "")))
            for key, value in fields.items()
        )
        waiting.setdefault(layout, []).append(fields)
        if len(waiting[layout]) == batch_size:
            yield to_tensordict(stack(waiting.pop(layout)), batch_size)
    for rest in waiting.values():
        yield to_tensordict(stack(rest), len(rest))
