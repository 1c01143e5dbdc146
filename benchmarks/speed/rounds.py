"""Runs a stage's contenders in turn, each round in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.stage import Contender, Stage

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".venv/peers/bin/python"

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}


def run_stage(stage: Stage, rounds: int) -> dict[str, Any]:
    """Contenders take turns, so that a slow minute of the machine falls on all of them."""
    best = [_round(one, _best_setting(one), check=True) for one in stage.contenders]
    for contender, result in zip(stage.contenders, best, strict=True):
        require_same(stage, contender.name, best[0]["delivered"], result["delivered"])
    runs = [[result] for result in best]
    for _ in range(rounds - 1 if stage.timed else 0):
        for contender, own in zip(stage.contenders, runs, strict=True):
            own.append(_round(contender, own[0]["setting"], check=False))
    return {
        "title": stage.title,
        "work": stage.work,
        "unit": stage.unit,
        "goals": [goal._asdict() for goal in stage.goals],
        "contenders": {
            contender.name: {
                "setting": own[0]["setting"],
                "memory": own[0]["memory"],
                "cold": [run["cold"] for run in own if "cold" in run],
                "warm": [run["warm"] for run in own],
            }
            for contender, own in zip(stage.contenders, runs, strict=True)
        },
    }


def require_same(stage: Stage, name: str, ours: Any, theirs: Any) -> None:
    if isinstance(ours, str) or np.shape(ours) != np.shape(theirs):
        same = ours == theirs
    else:
        same = np.abs(np.subtract(ours, theirs)).max() <= stage.tolerance * np.abs(ours).max()
    if not same:
        sys.exit(f"{stage.title}: {name} delivers other data: {theirs!s:.200}, not {ours!s:.200}.")


def python_in(peer: bool, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    if peer and not PEERS.exists():
        sys.exit('The peers are not installed. Run "make .venv/.peers".')
    command = [str(part) for part in (PEERS if peer else sys.executable, *arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | _QUIET, **options)


def call_in_peers(function: Callable[..., object], *arguments: object) -> None:
    """For a peer's own writer. It gets its arguments as text."""
    name = function.__name__
    code = f"import sys; from {function.__module__} import {name}; {name}(*sys.argv[1:])"
    with tempfile.TemporaryFile() as log:
        if python_in(True, "-c", code, *arguments, stdout=log, stderr=log).wait():
            log.seek(0)
            sys.exit(f"{name} failed:\n{log.read().decode(errors='replace')[-5000:]}")


def _best_setting(contender: Contender) -> dict[str, Any]:
    if len(contender.settings) == 1:
        return contender.settings[0]
    return max(contender.settings, key=lambda one: _round(contender, one, check=False)["warm"])


def _round(contender: Contender, setting: dict[str, Any], check: bool) -> dict[str, Any]:
    """Only a round that checks also samples memory, which takes some of the machine."""
    job = {
        "module": contender.start.__module__,
        "start": contender.start.__name__,
        "arguments": contender.arguments | setting,
        "files": contender.files,
        "check": check,
    }
    with tempfile.TemporaryDirectory() as folder:
        order, log, peak = Path(folder, "order.json"), Path(folder, "log.txt"), 0
        order.write_text(json.dumps(job, default=str))
        with log.open("wb") as out:
            module = "benchmarks.speed.trial"
            process = python_in(contender.peer, "-m", module, order, stdout=out, stderr=out)
        while process.poll() is None:
            peak = max(peak, sum(_memory(process.pid))) if check else 0
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25 if check else None)
        if process.returncode:
            sys.exit(f"{contender.name} failed:\n{log.read_text(errors='replace')[-5000:]}")
        result = json.loads(order.read_text()) | {"setting": setting, "memory": peak}
    figures = ", ".join(f"{key} {result[key]:,.6g}" for key in ("cold", "warm") if key in result)
    print(f"  {contender.name} {setting or ''}: {figures}", file=sys.stderr, flush=True)
    return result


def _memory(pid: int | str) -> Iterator[int]:
    """The bytes of a process and of those below it: shared pages once, and no page cache."""
    with suppress(OSError):  # It has just ended.
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon", "Pss_Shmem")):
                yield int(line.split()[1]) * 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _memory(child)
