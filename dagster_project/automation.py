"""Decides whether a dataset needs a run. The sensor and the schedule both ask here."""

import itertools
import time
from pathlib import Path

import dagster as dg

from dagster_project.jobs import BACKFILL_TAG, FINGERPRINT_TAG, job_name
from dagster_project.partitions import all_partitions
from data_assets.builders.config import DatasetConfig
from data_assets.builders.freshness import fingerprint, freeze_settled, is_fresh
from data_assets.builders.maintenance.leases import live_leases
from data_assets.builders.project import Project
from data_assets.errors import DataAssetsError, counted, explain
from data_assets.store import Store, digest

RETRY_AFTER = (5 * 60, 60 * 60)
"""The seconds to wait after the first failure and after the second. The third is the last."""

_LEASE_GRACE = 120  # A run takes its lease in its first step, soon after it has started.
_CLAIM_SECONDS = 30
_UNFINISHED = [
    dg.DagsterRunStatus[name]
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


def decide(
    instance: dg.DagsterInstance, path: Path, dataset: str, loaded: DatasetConfig, asker: str
) -> dg.RunRequest | dg.SkipReason:
    """`loaded` is the config from which the dataset's assets were defined."""
    try:
        project = Project(path)
        config = project.dataset(dataset)
        if (config.inputs.keys(), config.partitions) != (loaded.inputs.keys(), loaded.partitions):
            return dg.SkipReason(f"{path.name} has other assets now. Reload the definitions.")
        if busy := _under_way(instance, project.store, dataset):
            return dg.SkipReason(busy)
        build, arriving = freeze_settled(project, dataset)
        if is_fresh(build):
            waiting = f", but for {counted(len(arriving), 'shard')} still arriving"
            return dg.SkipReason(f"{dataset} is up to date{waiting if arriving else ''}.")
        state = fingerprint(build)
        runs = instance.get_run_records(dg.RunsFilter(job_name=job_name(dataset)), limit=5)
        if held := _held_back(runs, state) or _claimed(project.store, runs, state, asker):
            return dg.SkipReason(held)
    except (DataAssetsError, OSError) as error:
        return dg.SkipReason(explain(error))
    return dg.RunRequest(tags=all_partitions(config) | {FINGERPRINT_TAG: state})


def _under_way(instance: dg.DagsterInstance, store: Store, dataset: str) -> str | None:
    leases = live_leases(store)
    for lease in leases:
        if lease["dataset"] == dataset:
            return f"{dataset} is being built, on {lease['host']}."
    for record in instance.get_run_records(dg.RunsFilter(statuses=_UNFINISHED)):
        run = record.dagster_run
        keys = run.asset_selection or ()
        if run.job_name != job_name(dataset) and all(key.path[0] != dataset for key in keys):
            continue
        # Dagster never learns of a run that was killed, but its lease ends.
        killed = record.start_time is not None and time.time() - record.start_time > _LEASE_GRACE
        if not killed or any(lease["run"] == run.run_id for lease in leases):
            return f"Run {run.run_id[:8]} is under way."
    for record in instance.get_run_records(limit=20):
        run = record.dagster_run
        backfill = BACKFILL_TAG in run.tags and instance.get_backfill(run.tags[BACKFILL_TAG])
        ours = any(key.path[0] == dataset for key in run.asset_selection or ())
        if ours and backfill and backfill.status.name == "REQUESTED":
            return f"Backfill {backfill.backfill_id} is under way."
    return None


def _held_back(runs: list[dg.RunRecord], state: str) -> str | None:
    """Why these very shards and recipes are not tried again, given the newest runs."""
    failed = list(
        itertools.takewhile(
            lambda record: (
                record.dagster_run.tags.get(FINGERPRINT_TAG) == state
                and not record.dagster_run.is_success
            ),
            runs,
        )
    )
    if not failed:
        return None
    last = failed[0]
    name, remedy = (
        last.dagster_run.run_id[:8],
        "Nothing is tried until a shard or a recipe changes.",
    )
    if last.dagster_run.status == dg.DagsterRunStatus.CANCELED:
        return f"Run {name} was cancelled. {remedy}"
    if len(failed) > len(RETRY_AFTER):
        return f"{len(failed)} runs have failed, the last being {name}. {remedy}"
    wait = (last.end_time or last.start_time or 0) + RETRY_AFTER[len(failed) - 1] - time.time()
    if wait > 0:
        return f"Run {name} failed. It is tried again in {counted(int(wait // 60) + 1, 'minute')}."
    return None


def _claimed(store: Store, runs: list[dg.RunRecord], state: str, asker: str) -> str | None:
    """The sensor and the schedule can tick together, before the run of either exists."""
    address = digest("request", state, runs[0].dagster_run.run_id if runs else None)
    claim = store.commit(address, {"files": {}, "asker": asker, "time": time.time()})
    if claim["asker"] != asker and time.time() - claim["time"] < _CLAIM_SECONDS:
        return f"The {claim['asker']} has just asked for this run."
    return None
