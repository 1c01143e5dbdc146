"""Reads every sample of a shard that no store has indexed, as webdataset's dicts."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from data_assets.errors import DataAssetsError
from data_assets.shards import sidecar
from data_assets.shards.formats import format_of, member_reader, suffix_of
from data_assets.shards.samples import BrokenShard, Scan, Shard, Wanted
from data_assets.storage import is_remote, storage_for


class WholeShard:
    """Scans the shard first, as a build would.

    So a cut shard gives no sample at all, and members that lie apart still make one sample.
    """

    def __init__(self, shard: Shard, meta: Sequence[str], allow_unterminated: bool) -> None:
        self._shard, self._meta, wanted = shard, meta, Wanted(meta=tuple(meta))
        try:
            with ExitStack() as stack:
                near = stack.enter_context(_nearby(shard))
                scan = format_of(near).scan(near, wanted) if shard.file.size else Scan()
                if meta and shard.sidecar:
                    sidecar.join(scan, shard.sidecar, wanted.limits)
                self._samples, self._warnings = list(scan.samples), scan.warnings
                if not scan.terminated and not allow_unterminated:
                    raise BrokenShard(
                        "has no end-of-archive blocks, so it may have been cut between two "
                        "members. Copy it again; or, if it is whole, pass allow_unterminated=True."
                    )
                if self._samples:
                    self._read = stack.enter_context(member_reader(near))
                self._open = stack.pop_all()
        except BrokenShard as error:
            raise DataAssetsError(f"{shard.name} {error}") from None

    def __iter__(self) -> Iterator[dict[str, Any] | DataAssetsError]:
        """A sample with a fault comes as its error, so that those after it can still be read."""
        name = self._shard.name
        for warning in self._warnings if self._samples else ["is empty."]:
            warnings.warn(f"{name} {warning}", stacklevel=1)
        for sample in self._samples:
            fields = [(member.extension.lower(), self._read(member)) for member in sample.members]
            fields += [(field, sample.get(field)) for field in self._meta]
            names = [field for field, _ in fields]
            if sample.problem:
                yield DataAssetsError(f"{name}: {sample.key}: {sample.problem}. Mend the shard.")
            elif len(set(names)) < len(names):
                yield DataAssetsError(
                    f'{name}: {sample.key} has "{max(names, key=names.count)}" twice among its '
                    "members and the fields in meta=. Rename one."
                )
            else:
                yield {"__key__": sample.key, "__url__": self._shard.file.url, **dict(fields)}

    def close(self) -> None:
        self._open.close()


@contextmanager
def _nearby(shard: Shard) -> Iterator[Shard]:
    """The shard on this machine, so that scanning and reading it cost one download."""
    url = shard.file.url
    if not is_remote(url):
        yield shard
        return
    # Workers are killed at any moment, so the copy has no name: only a link can outlive them.
    with tempfile.TemporaryFile() as copy:
        with storage_for(url).open(url) as source:
            shutil.copyfileobj(source, copy, 1 << 20)
        copy.seek(0)
        with tempfile.TemporaryDirectory(prefix="data-assets-") as folder:
            os.symlink(f"/dev/fd/{copy.fileno()}", link := f"{folder}/copy{suffix_of(url) or ''}")
            yield shard._replace(file=shard.file._replace(url=link))
