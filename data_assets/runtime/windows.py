"""Where the results of a precomputed window wait: in memory, or in a folder of one rank's own."""

import copy
import io
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from data_assets.store import checksum

Keep = Callable[[str, int, Any], None]
"""Takes an encoder's name, a sample's place in the window, and the result."""

_RECORD = "window.json"


class MemoryWindow:
    def __init__(self, count: int) -> None:
        self._items: list[dict[str, Any]] = [{} for _ in range(count)]

    @contextmanager
    def writing(self) -> Iterator[Keep]:
        yield lambda name, index, result: self._items[index].update({name: result})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Copies, since a trainer that scales a latent in place must get it unscaled next time.
        return map(copy.deepcopy, self._items)


class DiskWindow:
    """A file for each result. The folder gets its name last, so it is whole or absent."""

    def __init__(
        self, folder: Path, names: Sequence[str], count: int, made_from: dict[str, str]
    ) -> None:
        self._folder, self._partial = folder, folder.with_suffix(".partial")
        self._names, self._count, self._made_from = names, count, made_from

    def reusable(self) -> bool:
        """Says why not, where an earlier run has left something."""
        if not self._folder.exists() and not self._partial.exists():
            return False
        if problem := self._problem():
            logging.getLogger(__name__).warning(f"{self._folder} is encoded again: {problem}.")
        return not problem

    @contextmanager
    def writing(self) -> Iterator[Keep]:
        checksums = {}

        def keep(name: str, index: int, result: Any) -> None:
            torch.save(result, data := io.BytesIO())
            (self._partial / self._file(name, index)).write_bytes(data.getvalue())
            checksums[self._file(name, index)] = checksum(data.getvalue())

        if self._partial.exists():
            shutil.rmtree(self._partial)
        self._partial.mkdir(parents=True)
        yield keep
        record = {"made_from": self._made_from, "files": checksums}
        (self._partial / _RECORD).write_text(json.dumps(record))
        if self._folder.exists():
            shutil.rmtree(self._folder)
        self._partial.rename(self._folder)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for index in range(self._count):
            yield {
                name: torch.load(self._folder / self._file(name, index), weights_only=True)
                for name in self._names
            }

    def _file(self, name: str, index: int) -> str:
        """Encoders' names are the user's text, so they stay out of paths."""
        return f"{index}-{checksum(name.encode())[:8]}.pt"

    def _problem(self) -> str | None:
        try:
            record = json.loads((self._folder / _RECORD).read_bytes())
            saved, checksums = record["made_from"], record["files"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return "it is incomplete, as after a run that was stopped"
        now = self._made_from
        if changed := [fact for fact in now | saved if saved.get(fact) != now.get(fact)]:
            return f"{' and '.join(changed)} changed"
        for name, expected in checksums.items():
            try:
                with (self._folder / name).open("rb") as file:
                    if checksum(file) != expected:
                        return f"{name} does not match its checksum"
            except FileNotFoundError:
                return f"{name} is missing"
        return None
