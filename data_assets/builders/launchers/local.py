"""Runs torchrun on this machine."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from data_assets.builders.config.launcher import LauncherConfig
from data_assets.builders.launchers import lifeline
from data_assets.store import digest


class LocalLauncher:
    def __init__(self, config: LauncherConfig, root: str, log: logging.Logger) -> None:
        self._config, self._root, self._log = config, root, log

    @contextmanager
    def reserve(self, store: str) -> Iterator[Path]:
        """One model at a time for each store, across runs. The kernel frees a dead run's lock."""
        lock = FileLock(Path(tempfile.gettempdir(), f"data-assets-{digest(os.getuid(), store)}"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._log.info("Waiting for another run to finish encoding.")
            lock.acquire()
        try:
            with tempfile.TemporaryDirectory(prefix="data-assets-") as folder:
                yield Path(folder)
        finally:
            lock.release()

    def ranks(self, most: int) -> int:
        if (wanted := self._config.nproc_per_node) == "auto":
            import torch

            wanted = torch.cuda.device_count() or 1
        return min(wanted, most)

    def run(self, module: str, folder: Path, ranks: int) -> str | None:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
            *("--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--log-dir={folder}"),
            *("-m", module, str(folder)),
        ]
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        environment = {
            "OMP_NUM_THREADS": str(max(1, cores // ranks)),
            **os.environ,
            "PYTHONSAFEPATH": "1",  # A user's tokenize.py must not stand in for Python's.
            lifeline.VARIABLE: "1",
        }
        report = folder / "torchrun.txt"
        with (
            report.open("wb") as stderr,
            subprocess.Popen(
                command, cwd=self._root, env=environment, stdin=subprocess.PIPE, stderr=stderr
            ) as torchrun,
        ):
            try:
                status = torchrun.wait()
            finally:
                torchrun.terminate()
        if status == 0:
            return None
        output = report.read_text(errors="replace")
        self._log.debug(output)
        return describe_failure(status, output)


def describe_failure(status: int, output: str) -> str:
    """Reads torchrun's summary, which ends with the rank that failed first."""
    causes = re.findall(r"rank\s*: (\d+) .*\n\s*exitcode\s*: (-?\d+)", output)
    who, code = (f"Rank {causes[-1][0]}", int(causes[-1][1])) if causes else ("torchrun", status)
    if code == -9:
        what = "was killed (SIGKILL), as happens when the machine runs out of memory"
    else:
        what = f"ended on signal {-code}" if code < 0 else f"exited with status {code}"
    last = "" if causes or code < 0 else " ".join(output.strip().splitlines()[-1:]) + " "
    return f"{who} {what}. {last}Finished parts are kept; materialize again to do the rest."
