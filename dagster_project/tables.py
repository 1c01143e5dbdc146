"""Tables as metadata. They are capped, so that bookkeeping does not grow with the data."""

import itertools
from collections.abc import Iterable
from typing import Any

import dagster as dg

MOST_ROWS = 10


def table(rows: Iterable[dict[str, Any]], most: int = MOST_ROWS) -> dg.MetadataValue:
    return dg.MetadataValue.table([dg.TableRecord(row) for row in itertools.islice(rows, most)])
