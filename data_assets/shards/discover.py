"""Turns the patterns under `shards:` into a list of shards."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

from data_assets.errors import DataAssetsError, listing
from data_assets.shards import braces, sidecar, tar_shards
from data_assets.shards.formats import FORMATS, suffix_of
from data_assets.shards.limits import DEFAULT_LIMITS, Limits
from data_assets.shards.samples import Shard
from data_assets.storage import Entry, is_remote, stat_all, storage_for

# Hidden files are rsync's partial copies, macOS's resource forks and the caches of tools.
_HIDDEN = re.compile(r"(^|/)\.")
_IN_A_STORE = re.compile(r"/files/[0-9a-f]{2}/[0-9a-f]{32}\.parquet$")
_PACKED_OTHERWISE = re.compile(r"\.(tar|jsonl?)\.(bz2|xz|lz4|zstd?)$|\.(tbz2|txz)$", re.IGNORECASE)
_FOLDER_METADATA = "metadata.jsonl", "metadata.parquet"


def discover(patterns: Sequence[str], root: str, limits: Limits = DEFAULT_LIMITS) -> list[Shard]:
    """Every shard that a pattern names, once, in order of name. Paths start at `root`."""
    files: dict[str, Entry] = {}
    texts = {pattern: _expand(pattern, root, limits) for pattern in patterns}
    named = stat_all(_locate(text, root) for own in texts.values() for text in own)
    for pattern in patterns:
        found = {text: _match(text, root, named) for text in texts[pattern]}
        if not any(found.values()):
            raise DataAssetsError(
                f'"{pattern}" matches no shard ({", ".join(FORMATS)}); relative paths start at '
                f'{root}. Put the shards there, or correct "shards". A folder of loose files '
                'becomes shards with "data-assets pack".'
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


def _expand(pattern: str, root: str, limits: Limits) -> list[str]:
    literal = not is_remote(pattern) and os.path.exists(_locate(pattern, root))
    return [pattern] if literal else braces.expand(pattern, limits)


def _match(text: str, root: str, named: dict[str, Entry]) -> list[Entry]:
    """A file, else the shards in a folder, else those that match as a glob."""
    url = _locate(text, root)
    storage = storage_for(url)
    if url in named:
        _require_readable([] if suffix_of(url) else [url])
        return [named[url]]
    if is_remote(url) and suffix_of(url) and not glob.has_magic(text):
        return []  # A mistyped range must not cost a request for each of its names.
    below = len(url.rstrip("/"))
    shards = _shards_among(one for one in storage.walk(url) if not _HIDDEN.search(one.url[below:]))
    if shards or not glob.has_magic(text):
        return shards
    matches = storage.glob(_locate(text, glob.escape(root)))
    return _shards_among(one for one in matches if not _HIDDEN.match(os.path.basename(one.url)))


def _shards_among(entries: Iterable[Entry]) -> list[Entry]:
    suffixes = {entry: suffix_of(entry.url) for entry in entries}
    others = (entry.url for entry, suffix in suffixes.items() if not suffix)
    _require_readable(sorted(filter(_PACKED_OTHERWISE.search, others)))
    tars = {_stem(entry.url) for entry, suffix in suffixes.items() if suffix in tar_shards.SUFFIXES}
    return [
        entry
        for entry, suffix in suffixes.items()
        if suffix
        and not entry.url.lower().endswith(sidecar.SUFFIX)
        and not _IN_A_STORE.search(entry.url)
        # img2dataset and video2dataset repeat the metadata of X.tar in X.parquet.
        and not (suffix == ".parquet" and _stem(entry.url) in tars)
        and not (tars and os.path.basename(entry.url).lower() in _FOLDER_METADATA)
    ]


def _require_readable(unknown: list[str]) -> None:
    if unknown:
        raise DataAssetsError(
            f"The name of a shard ends in one of {', '.join(FORMATS)}. Convert or rename these, "
            f'or leave them out of "shards":{listing(unknown)}'
        )


def _locate(text: str, root: str) -> str:
    if is_remote(text):
        return text
    return os.path.normpath(os.path.join(root, os.path.expanduser(text)))


def _stem(url: str) -> str:
    return url[: len(url) - len(suffix_of(url) or "")]


def _sidecar(url: str) -> str:
    return _stem(url) + sidecar.SUFFIX
