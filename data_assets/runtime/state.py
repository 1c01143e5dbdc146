"""A training loader's saved state: a few numbers, and enough about the data to refuse other data.

The keys never depend on the position, and lists hold no dicts, because
`torch.distributed.checkpoint` loads only the keys that a fresh loader's state already has.
"""

from collections.abc import Mapping
from typing import Any

from data_assets.errors import DataAssetsError, listing
from data_assets.runtime.schedule import Progress, TrainSchedule

VERSION = 1
"""Goes up with any change to the order, or to the meaning of a state."""


def save(schedule: TrainSchedule, progress: Progress, steps_into_pass: int) -> dict[str, Any]:
    batch = schedule.sizes.global_batch(1)
    sources = []
    for source, (name, identity) in enumerate(_identities(schedule).items()):
        turns, positions = progress.turns[source], progress.positions[source]
        # There may be hundreds of buckets. While all batches are of one size, turns tell it all.
        implied = len(positions) > 1 and positions == _implied(schedule, source, turns, batch)
        sources.append([name, identity, turns, None if implied else list(positions)])
    return {
        "version": VERSION,
        "snapshot": schedule.mix.snapshot,
        "seed": schedule.seed,
        "lanes": schedule.lanes,
        "step": progress.step,
        "steps_into_pass": steps_into_pass,
        "batch": batch,
        "sources": sources,
    }


def load(schedule: TrainSchedule, state: Mapping[str, Any]) -> tuple[Progress, int]:
    current = save(schedule, schedule.start(), 0)
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise DataAssetsError(
            f"The loader's state has version {state['version']}, and this release has version "
            f"{VERSION}, with another order. Resume with the release that saved it."
        )
    try:
        _compare(state, current)
        saved = {name: (turns, positions) for name, _, turns, positions in state["sources"]}
        progress = Progress(_count(state["step"]), [], [])
        for source, name in enumerate(schedule.mix.sources):
            turns, positions = saved[name]
            if positions is None:
                positions = _implied(schedule, source, turns, state["batch"])
            pairs = zip(positions, schedule.streams[source], strict=True)
            progress.turns.append(_count(turns))
            progress.positions.append([_count(position) for position, _ in pairs])
        return progress, _count(state["steps_into_pass"])
    except DataAssetsError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DataAssetsError(
            f"This is not a state of this loader ({error!r}). Pass what state_dict() returned, "
            "unchanged."
        ) from None


def _count(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _implied(schedule: TrainSchedule, source: int, turns: int, batch: int) -> list[int]:
    return [count * batch for count in schedule.bucket_turns[source].counts(turns)]


def _identities(schedule: TrainSchedule) -> dict[str, str]:
    views = ", in views" if schedule.views else ""
    return {name: dataset._identity() + views for name, dataset in schedule.mix.sources.items()}


def _compare(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    was, now = _facts(saved), _facts(current)
    differing = [fact for fact in now if fact in was and was[fact] != now[fact]]
    if not differing:
        return
    remedy = "Make the loader as it was, or start the data afresh by not loading this state."
    if stale := [fact for fact in differing if fact.startswith("snapshot")]:
        where = 'state["snapshot"]' + ("" if stale[0] == "snapshot" else "[NAME]")
        remedy = (
            f"If the dataset was published again since, reopen the state's own snapshot: pass "
            f'snapshot={where} (here "{was[stale[0]]}") to open_latents or open_tokens.'
        )
    lines = [f"{fact}: saved {was[fact]}; current {now[fact]}" for fact in differing]
    raise DataAssetsError(
        f"The loader's state is from other data or another order:{listing(lines, 12)}\n{remedy}"
    )


def _facts(state: Mapping[str, Any]) -> dict[str, Any]:
    names = sorted(name for name, *_ in state["sources"])
    facts = {
        "sources": ", ".join(names) or "no mix",
        "seed": state["seed"],
        "lanes": state["lanes"],
    }
    for name, identity, *_ in state["sources"]:
        if name:
            facts[f'snapshot of "{name}"'] = state["snapshot"].get(name)
            facts[f'split of "{name}"'] = identity
        else:
            facts |= {"snapshot": state["snapshot"], "split": identity}
    return facts
