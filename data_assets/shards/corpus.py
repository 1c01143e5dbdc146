"""Makes samples of a corpus's records, whether those are JSON lines or Parquet rows."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from data_assets.shards.samples import Member, Sample, Wanted, named
from data_assets.store import checksum

_ID = "id"
_to_json = json.JSONEncoder(default=str).encode


def text_fields(fields: Collection[str], wanted: Wanted) -> list[str]:
    """The fields that inputs name. As with extensions, letter case does not count."""
    return [field for name in wanted.texts if (field := named(name, fields)) in fields]


@lru_cache(64)
def meta_fields(fields: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that the config uses. The others may be most of the file, and are left there."""
    names = (one for name in (_ID, *wanted) for one in (name, name.partition(".")[0]))
    return (*dict.fromkeys(field for name in names if (field := named(name, fields)) in fields),)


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
    key = given if type(given := record.get(named(_ID, record))) in (str, int) else number
    meta = {field: record[field] for field in meta_fields(tuple(record), wanted.meta)}
    sample = Sample(
        str(key).encode("utf-8", "backslashreplace").decode(),
        members,
        _to_json(meta) if meta else "{}",
    )
    if wanted.texts and not members:
        if found := text_fields(record, wanted):
            sample.problem = f"its field {found[0]!r} is {record[found[0]]!r:.40}, not text"
        else:
            sample.problem = f"it has no field {wanted.texts[0]!r}; it has {list(record)!r:.200}"
    return sample
