"""Makes samples of a corpus's records, whether those are JSON lines or Parquet rows."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from data_assets.shards.samples import Member, Sample, Wanted
from data_assets.store import checksum

_ID = "id"


def text_fields(fields: Collection[str], wanted: Wanted) -> list[str]:
    """The fields that inputs name. As with extensions, letter case does not count."""
    found = (
        name if name in fields else next((f for f in fields if f.lower() == name), None)
        for name in wanted.texts
    )
    return list(filter(None, found))


def meta_fields(fields: Iterable[str], wanted: Wanted) -> list[str]:
    """The fields that the config uses. The others may be most of the file, and are left there."""
    return [
        field
        for field in fields
        if field == _ID or any(f"{name}.".startswith(f"{field}.") for name in wanted.meta)
    ]


def to_bytes(text: str | bytes) -> bytes:
    # Half of a surrogate pair becomes bytes that are not UTF-8, and is rejected as such.
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


def member_of(field: str, text: str | bytes, offset: int, size: int | None = None) -> Member:
    data = to_bytes(text)
    return Member(field, offset, len(data) if size is None else size, checksum(data))


def sample_of(
    number: int, record: Mapping[str, Any], members: list[Member], wanted: Wanted
) -> Sample:
    """Its key is the record's `id`, or else its number."""
    key = record[_ID] if type(record.get(_ID)) in (str, int) else number
    meta = {field: record[field] for field in meta_fields(record, wanted)}
    sample = Sample(
        str(key).encode("utf-8", "backslashreplace").decode(),
        members,
        json.dumps(meta, default=str) if meta else "{}",
    )
    if wanted.texts and not members:
        if named := text_fields(record, wanted):
            sample.problem = f"its field {named[0]!r} is {record[named[0]]!r:.40}, not text"
        else:
            sample.problem = f"it has no field {wanted.texts[0]!r}; it has {list(record)!r:.200}"
    return sample
