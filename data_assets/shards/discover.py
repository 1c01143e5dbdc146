"""Turns the patterns under `shards:` into a list of shards."""

import glob
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from braceexpand import UnbalancedBracesError, braceexpand

from data_assets.errors import DataAssetsError, listing
from data_assets.shards import sidecar
from data_assets.shards.formats import FORMATS, suffix_of
from data_assets.shards.samples import Shard
from data_assets.storage import Entry, is_remote, stat_all, storage_for

MOST_EXPANSIONS = 1_000_000


def discover(patterns: Sequence[str], root: str) -> list[Shard]:
    """Every shard that a pattern names, once, in order of name. Paths start at `root`."""
    files: dict[str, Entry] = {}
    texts = {pattern: _expand(pattern, root) for pattern in patterns}
    named = stat_all(_locate(text, root) for own in texts.values() for text in own)
    for pattern in patterns:
        found = {text: _match(text, root, named) for text in texts[pattern]}
        if not any(found.values()):
            raise DataAssetsError(
                f'"{pattern}" matches no shard ({", ".join(FORMATS)}); relative paths start at '
                f'{root}. Put the shards there, or correct "shards".'
            )
        if missing := [text for text, entries in found.items() if not entries]:
            raise DataAssetsError(
                f'"{pattern}" names shards that are missing. Restore them, or narrow the pattern:'
                + listing(missing)
            )
        files |= {entry.url: entry for entries in found.values() for entry in entries}
    sidecars = stat_all(map(_sidecar, files))
    shards = (
        Shard(url.removeprefix(root.rstrip("/") + "/"), entry, sidecars.get(_sidecar(url)))
        for url, entry in files.items()
    )
    return sorted(shards, key=lambda shard: shard.name)


def _expand(pattern: str, root: str) -> list[str]:
    if not is_remote(pattern) and os.path.exists(_locate(pattern, root)):
        return [pattern]
    try:
        texts = list(itertools.islice(braceexpand(pattern, escape=False), MOST_EXPANSIONS + 1))
    except UnbalancedBracesError:
        raise DataAssetsError(f'"{pattern}" has a brace with no partner.') from None
    if len(texts) > MOST_EXPANSIONS:
        raise DataAssetsError(
            f'"{pattern}" expands to over {MOST_EXPANSIONS:,} names. Name their folder instead.'
        )
    return texts


def _match(text: str, root: str, named: dict[str, Entry]) -> list[Entry]:
    """A file, else the shards in a folder, else those that match as a glob."""
    url = _locate(text, root)
    storage = storage_for(url)
    if url in named:
        return [named[url]]
    if is_remote(url) and url.endswith(".tar") and not glob.has_magic(text):
        return []  # A mistyped range must not cost a request for each of its names.
    return _shards_among(storage.walk(url)) or _shards_among(
        storage.glob(_locate(text, glob.escape(root))) if glob.has_magic(text) else []
    )


def _locate(text: str, root: str) -> str:
    if is_remote(text):
        return text
    return os.path.normpath(os.path.join(root, os.path.expanduser(text)))


def _shards_among(entries: Iterable[Entry]) -> list[Entry]:
    # Hidden files are rsync's partial copies and macOS's resource forks.
    return [
        entry
        for entry in entries
        if suffix_of(entry.url) and not PurePosixPath(entry.url).name.startswith(".")
    ]


def _sidecar(url: str) -> str:
    return url[: len(url) - len(suffix_of(url) or "")] + sidecar.SUFFIX
