"""Tokenizing: whole commands, from JSON Lines files to stored ids, beside datatrove."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed.real_text import SHARDS, write_corpus
from benchmarks.speed.stage import OURS, Contender, Goal, Setup, Stage, Trial

PEER = "datatrove"
_CORES = len(os.sched_getaffinity(0))


class Work(NamedTuple):
    """Paths are text, to pass through JSON."""

    shards: str
    """Figures are for all of these."""
    shared: str
    """The first few of them, which every contender does."""
    least: str
    """Next to nothing: a command on these takes its start-up."""
    tokenizer: str
    eos: str
    out: str


def stages(setup: Setup) -> Iterator[Stage]:
    from huggingface_hub import hf_hub_download

    sources = setup.text or [Path(sysconfig.get_path("stdlib"))]
    name = hashlib.sha256(repr([path.absolute() for path in sources]).encode()).hexdigest()[:8]
    size = 500_000 if setup.tiny else 512_000_000
    corpus = setup.once(name, lambda folder: write_corpus(folder, sources, size))

    def first(shards: int, documents: int | None = None) -> str:
        def write(folder: Path) -> None:
            for path in sorted(corpus.iterdir())[:shards]:
                lines = path.read_bytes().splitlines(keepends=True)
                (folder / path.name).write_bytes(b"".join(lines[:documents]))

        return str(setup.once(f"{name}-{shards}-{documents}", write))

    def work(model: str, eos: str, shards: str, shared: str) -> dict[str, Any]:
        tokenizer, out = hf_hub_download(model, "tokenizer.json"), str(setup.folder / "out")
        return {"work": Work(shards, shared, least, tokenizer, eos, out)}

    few, more = (first(min(count * _CORES, SHARDS)) for count in (1, 2))
    least = first(min(_CORES, SHARDS), documents=1)
    end = partial(work, "openai-community/gpt2", "<|endoftext|>")
    gpt2, nothing = end(str(corpus), few), end(least, least)
    steady = Contender(f"{OURS}, start-up apart", ours, gpt2 | {"figure": "steady"})
    yield Stage(
        "tokenizing, GPT-2",
        f"{_megabytes(corpus):.3g} MB of real text as JSON Lines, the whole command; "
        f"datatrove's time is scaled up from {_megabytes(few):.3g} MB, all but its start-up",
        "MB/s",
        [
            Contender(OURS, ours, gpt2 | {"figure": "rate"}, None if setup.tiny else corpus),
            *([] if setup.tiny else [steady]),
            Contender(PEER, datatrove, gpt2 | {"figure": "rate"}, peer=True),
        ],
        [Goal(10, (PEER,))],
    )
    t5 = work("google-t5/t5-small", "</s>", str(corpus), more) | {"figure": "rate"}
    yield Stage(
        "tokenizing, T5",
        f"the same; both times are scaled up from {_megabytes(more):.3g} MB, all but start-up",
        "MB/s",
        [Contender(OURS, ours, t5 | {"scaled": True}), Contender(PEER, datatrove, t5, peer=True)],
        [Goal(1, (PEER,))],
    )
    if setup.tiny:  # The rest would run the same commands again.
        return
    nothing |= {"figure": "seconds"}
    both = [Contender(OURS, ours, nothing), Contender(PEER, datatrove, nothing, peer=True)]
    yield Stage("tokenizing, start-up", "the whole command on a document for each core", "s", both)
    busy = [Contender(OURS, ours, gpt2 | {"figure": "busy"})]
    yield Stage("tokenizing, cores busy", "GPT-2, start-up apart", "%", busy, timed=False)


def ours(work: list[str], figure: str, scaled: bool = False) -> Trial:
    job = Work(*work)

    def run(shards: str) -> np.ndarray:
        tokens = {"tokenizer": job.tokenizer, "eos": job.eos}
        config = _emptied(job.out) / "datasets.yaml"
        config.write_text(json.dumps({"datasets": {"text": {"shards": shards, "tokens": tokens}}}))
        return _spent("dagster_project.cli", "materialize", "--config", str(config))

    def documents() -> Iterator[np.ndarray]:
        from data_assets.store import Store
        from data_assets.store.snapshots import read_manifest

        store = Store(Path(job.out, "store"))
        tables = read_manifest(store, "text")["tables"]
        shards = store.read_table(tables["shards"]).to_pylist()
        for span in store.read_table(tables["spans"]).to_pylist():
            if Path(job.shared, Path((shard := shards[span["shard"]])["name"]).name).exists():
                chunk = np.load(store.url(span["file"]))
                for row in store.read_table(shard["rows"]).to_pylist():
                    yield chunk[row["token_start"] : row["token_stop"]]

    done = job.shared if scaled else job.shards
    return Trial(partial(_figure, figure, job, run, done), lambda: _digest(documents()))


def datatrove(work: list[str], figure: str) -> Trial:
    job = Work(*work)

    def run(shards: str) -> np.ndarray:
        arguments = shards, job.tokenizer, job.eos, str(_emptied(job.out))
        return _spent("benchmarks.speed.datatrove_command", *arguments)

    def documents() -> Iterator[np.ndarray]:
        for path in Path(job.out).glob("*.ds"):
            ends = np.fromfile(f"{path}.index", np.uint64).tolist()
            yield from np.split(np.fromfile(path, np.uint16), ends[:-1])

    return Trial(partial(_figure, figure, job, run, job.shared), lambda: _digest(documents()))


def _figure(name: str, job: Work, run: Callable[[str], np.ndarray], shards: str) -> float:
    """For all of the job's shards, from a run on these."""
    size = _megabytes(job.shards)
    apart = name in ("steady", "busy") or shards != job.shards
    start = run(job.least) if apart else np.zeros(2)
    # On a tiny corpus, noise can outweigh all that follows the start-up.
    seconds, cpu = np.maximum(run(shards) - start, 1e-3) * size / _megabytes(shards)
    return {
        "rate": size / (start[0] + seconds),
        "steady": size / seconds,
        "seconds": seconds,
        "busy": 100 * cpu / seconds / _CORES,
    }[name]


def _spent(module: str, *arguments: str) -> np.ndarray:
    """The seconds that a command takes: by the clock, and of CPU time."""

    def now() -> np.ndarray:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), used.ru_utime + used.ru_stime])

    environment = {key: value for key, value in os.environ.items() if key != "DAGSTER_HOME"}
    began = now()
    subprocess.run([sys.executable, "-m", module, *arguments], env=environment, check=True)
    return now() - began


def _emptied(folder: str) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    return Path(folder)


def _megabytes(folder: str | Path) -> float:
    return sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6


def _digest(documents: Iterable[np.ndarray]) -> str:
    """Of each document's ids, in whatever order the documents come."""
    digests = sorted(hashlib.sha256(ids.tobytes()).digest() for ids in documents)
    return f"{len(digests)} documents, {hashlib.sha256(b''.join(digests)).hexdigest()}"
