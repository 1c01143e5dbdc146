"""Joins the lines of `X.meta.jsonl` to the samples of `X.tar`."""

import json
import unicodedata
from collections.abc import Iterable, Iterator

from data_assets.errors import Rejected
from data_assets.shards import json_text
from data_assets.shards.limits import Limits, OverLimit
from data_assets.shards.samples import BrokenShard, Sample, Scan
from data_assets.storage import Entry, storage_for

SUFFIX = ".meta.jsonl"

_SHOWN = 20


def join(scan: Scan, sidecar: Entry, limits: Limits) -> None:
    """Overlays each sample's metadata with its lines, later ones over earlier ones."""
    try:
        lines = _read(scan, sidecar, limits)
    except BrokenShard as problem:
        raise BrokenShard(f"has a {SUFFIX} that {problem}") from None

    def joined(samples: Iterable[Sample]) -> Iterator[Sample]:
        strays = dict.fromkeys(lines)
        for sample in samples:
            if (key := comparable(sample.key)) in lines:
                sample.meta = json.dumps(json.loads(sample.meta) | json.loads(lines[key]))
                strays.pop(key, None)
            yield sample
        if strays:
            scan.warnings.append(
                f"has keys in its {SUFFIX} that no sample has: {len(strays):,}, "
                f"such as {next(iter(strays))!r}."
            )

    scan.samples = joined(scan.samples)


def comparable(name: str) -> str:
    # macOS spells the accents in file names differently from those typed into a file.
    return unicodedata.normalize("NFC", name.removeprefix("./"))


def _read(scan: Scan, sidecar: Entry, limits: Limits) -> dict[str, str]:
    """Each key's fields as JSON text, which takes a fraction of the memory of a dict."""
    lines: dict[str, str] = {}
    skipped: list[int] = []
    why = ""
    with storage_for(sidecar.url).open(sidecar.url) as file:
        for line in json_text.lines(file, limits):
            try:
                fields = json_text.parse_object(line, limits)
                if type(key := fields.pop("key", None)) not in (str, int):
                    raise Rejected('has no "key" that is text or a whole number')
            except json_text.NotUtf8:
                raise BrokenShard(f"is not UTF-8 (line {line.number}). Save it as UTF-8.") from None
            except Rejected as reason:
                scan.limited |= isinstance(reason, OverLimit)
                skipped.append(line.number)
                why = why or f"Line {line.number} {reason}."
                continue
            key = comparable(str(key))
            lines[key] = json.dumps(json.loads(lines[key]) | fields if key in lines else fields)
    if skipped:
        shown = ", ".join(map(str, skipped[:_SHOWN])) + (", ..." if skipped[_SHOWN:] else "")
        scan.warnings.append(
            f"has lines in its {SUFFIX} that cannot be used. "
            f"Skipped {len(skipped):,}: line {shown}. {why}"
        )
    return lines
