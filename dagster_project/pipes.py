"""Listens to torchrun's ranks through Dagster Pipes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg


@contextmanager
def connect_ranks(
    context: dg.AssetExecutionContext, folder: Path, ranks: int
) -> Iterator[list[dict[str, str]]]:
    """Each rank has its own file, since appends to a shared one interleave on network storage."""
    readers = [dg.PipesFileMessageReader(str(folder / f"pipes-{n}.jsonl")) for n in range(ranks)]
    injector = dg.PipesFileContextInjector(str(folder / "pipes-context.json"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        reader = dg.PipesCompositeMessageReader(readers)
        with dg.open_pipes_session(context, injector, reader) as session:
            yield [dict(variables) for variables in session.get_per_writer_bootstrap_env_vars()]
