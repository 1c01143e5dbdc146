"""Joins the lines of `X.meta.jsonl` to the samples of `X.tar`."""

import io
import json
import unicodedata
from typing import Any

from data_assets.shards.samples import BrokenShard, Scan
from data_assets.storage import Entry, storage_for

SUFFIX = ".meta.jsonl"


def join(scan: Scan, sidecar: Entry) -> None:
    """Overlays each sample's metadata with its lines, later ones over earlier ones."""
    lines, skipped = _read(sidecar)
    joined = set()
    for sample in scan.samples:
        if (key := _comparable(sample.key)) in lines:
            sample.meta = json.dumps(json.loads(sample.meta) | lines[key])
            joined.add(key)
    if skipped:
        shown = ", ".join(map(str, skipped[:20])) + (", ..." if skipped[20:] else "")
        scan.warnings.append(
            f'has lines in its {SUFFIX} that are not JSON objects with a "key". '
            f"Skipped {len(skipped):,}: line {shown}."
        )
    if strays := [key for key in lines if key not in joined]:
        scan.warnings.append(
            f"has keys in its {SUFFIX} that no sample has: {len(strays):,}, such as {strays[0]!r}."
        )


def _read(sidecar: Entry) -> tuple[dict[str, dict[str, Any]], list[int]]:
    lines: dict[str, dict[str, Any]] = {}
    skipped = []
    with io.TextIOWrapper(storage_for(sidecar.url).open(sidecar.url), "utf-8-sig") as text:
        try:
            for number, line in enumerate(text, 1):
                if fields := _fields(line):
                    lines.setdefault(_comparable(str(fields.pop("key"))), {}).update(fields)
                elif line.strip():
                    skipped.append(number)
        except UnicodeDecodeError:
            raise BrokenShard(f"has a {SUFFIX} that is not UTF-8. Save it as UTF-8.") from None
    return lines, skipped


def _fields(line: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and type(fields.get("key")) in (str, int) else None


def _comparable(key: str) -> str:
    # macOS spells the accents in file names differently from those typed into a file.
    return unicodedata.normalize("NFC", key.removeprefix("./"))
