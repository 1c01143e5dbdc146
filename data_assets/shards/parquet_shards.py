"""Parquet shards: each row is a sample. A member lies in its column's values, laid end to end."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from data_assets.shards import corpus
from data_assets.shards.compression import is_format_error, require_ratio
from data_assets.shards.samples import (
    COPY_AGAIN,
    BrokenShard,
    Member,
    Reader,
    Sample,
    Scan,
    Shard,
    Wanted,
)
from data_assets.storage import storage_for

SUFFIXES = (".parquet",)

_BATCH_ROWS = 64
_BUFFER = 1 << 20


def scan(shard: Shard, wanted: Wanted) -> Scan:
    def samples() -> Iterator[Sample]:
        with _opened(shard) as table:
            unread = dict.fromkeys(table.schema_arrow.names)
            ends = dict.fromkeys(corpus.text_fields(unread, wanted), 0)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            declared = sum(group.total_byte_size for group in groups)
            require_ratio(declared, shard.file.size, wanted.limits)
            rows = _rows(table, list(ends), corpus.meta_fields(tuple(unread), wanted.meta))
            for number, (texts, meta) in enumerate(rows, 1):
                members = []
                for field, text in texts.items():
                    if isinstance(text, bytes):
                        members.append(corpus.member_of(field, text, ends[field]))
                        ends[field] += len(text)
                # A value that is stored once in a dictionary can stand in any number of rows.
                require_ratio(sum(ends.values()), shard.file.size, wanted.limits)
                yield corpus.sample_of(number, unread | texts | meta, members, wanted)

    return Scan(samples())


@contextmanager
def reader(shard: Shard) -> Iterator[Reader]:
    """Copies a column to a temporary file when it is first read, since rows come in any order."""
    copies: dict[str, BinaryIO] = {}

    def read(member: Member) -> bytes:
        if (field := member.extension) not in copies:
            copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with _opened(shard) as table:
                values = (texts.get(field) for texts, _ in _rows(table, [field], []))
                copy.writelines(text for text in values if isinstance(text, bytes))
            copies[field] = copy
        copies[field].seek(member.offset)
        return copies[field].read(member.size)

    with ExitStack() as stack:
        yield read


@contextmanager
def _opened(shard: Shard) -> Iterator[pq.ParquetFile]:
    with storage_for(shard.file.url).open(shard.file.url) as file:
        try:
            # Without a buffer size, Arrow reads a column's whole row group at once.
            yield pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
            if not is_format_error(error):
                raise
            cause = " ".join(str(error).split())
            raise BrokenShard(f"cannot be read as Parquet ({cause}). {COPY_AGAIN}") from None


def _rows(
    table: pq.ParquetFile, texts: Sequence[str], meta: Sequence[str]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Texts come as bytes, so that one that is not UTF-8 spoils no other."""
    for batch in table.iter_batches(_BATCH_ROWS, columns=list({*texts, *meta}), use_threads=False):
        found = [name for name in texts if name in batch.schema.names]
        columns = {name: _as_bytes(batch[name]).to_pylist() for name in found}
        values = {name: _values(batch[name]) for name in meta}
        for row in range(len(batch)):
            yield (
                {name: column[row] for name, column in columns.items()},
                {name: column[row] for name, column in values.items()},
            )


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_struct(kind):
        fields = dict(zip(kind.names, map(_values, column.flatten()), strict=True))
        return [
            {name: values[row] for name, values in fields.items()} if valid else None
            for row, valid in enumerate(column.is_valid().to_pylist())
        ]
    if kind == pa.float32():  # Merely widened, 0.7 would fail the filter ">= 0.7".
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(kind):  # Python has no nanoseconds.
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    return column.to_pylist()


def _as_bytes(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    textual = column.type in (pa.string(), pa.large_string(), pa.string_view())
    return column.cast(pa.large_binary()) if textual else column
