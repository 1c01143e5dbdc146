"""What a shard holds: samples, each with members and metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data_assets.storage import Entry


class Shard(NamedTuple):
    name: str
    """The path as users know it: relative to the config's folder, where it lies below that."""
    file: Entry
    sidecar: Entry | None


class Member(NamedTuple):
    extension: str
    """All after the first dot of the file's name, as it was written."""
    offset: int
    size: int
    digest: str


@dataclass(slots=True)
class Sample:
    key: str
    members: list[Member] = field(default_factory=list)
    meta: str = "{}"
    """A JSON object, as text."""
    problem: str | None = None
    """Why the sample is rejected whatever is asked of it."""
    _parsed: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def get(self, name: str) -> Any:
        """A metadata field, or None. Dots reach into nested objects."""
        if self._parsed is None:
            self._parsed = json.loads(self.meta)
        if name in self._parsed:
            return self._parsed[name]
        value: Any = self._parsed
        for step in name.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        return value


@dataclass
class Scan:
    samples: list[Sample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Each continues a sentence that starts with the shard's name."""
    terminated: bool = True


class BrokenShard(Exception):
    """The shard cannot be used. The message continues a sentence that starts with its name."""
