import datetime
import errno
import gzip
import io
import json
import random
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from data_assets.errors import DataAssetsError
from data_assets.shards import json_text
from data_assets.shards.limits import Limits
from data_assets.shards.samples import BrokenShard
from data_assets.storage.local import LocalStorage
from tests.shards.indexing import Indexed

RECORDS = [
    {"text": "Café\r\nau\u2028lait\x85", "source": {"lang": "fr"}, "html": "<p>"},
    {"text": "two", "source": {"lang": "en"}, "html": "<b>"},
]
TEXTS = {str(n): {"text": record["text"].encode()} for n, record in enumerate(RECORDS, 1)}
SUFFIXES = [".jsonl", ".jsonl.gz", ".json.gz", ".jsonl.zst", ".parquet"]


def corpus_bytes(suffix, records):
    if suffix == ".parquet":
        table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
        pq.write_table(table, file := io.BytesIO(), row_group_size=100)
        return file.getvalue()
    lines = [f"{json.dumps(record, ensure_ascii=False)}\n".encode() for record in records]
    # In two frames, as when compressed files are concatenated.
    halves = b"".join(lines[:1]), b"".join(lines[1:])
    if suffix.endswith(".gz"):
        return b"".join(map(gzip.compress, halves))
    if suffix.endswith(".zst"):
        return b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves)
    return b"".join(lines)


def indexed(workspace, suffix, records, **options):
    data = records if isinstance(records, bytes) else corpus_bytes(suffix, records)
    return Indexed(workspace.write(f"data/c{suffix}", data), **options)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_records_are_samples_with_only_the_fields_that_are_used(workspace, suffix):
    found = indexed(workspace, suffix, RECORDS, meta=("Source.lang",))
    assert found.contents() == TEXTS
    assert found.field("source.lang") == {"1": "fr", "2": "en"}
    assert found.field("html") == {"1": None, "2": None}
    again = Indexed(workspace.root / f"data/c{suffix}", texts=("html",))
    assert again.contents() == {"1": {"html": b"<p>"}, "2": {"html": b"<b>"}}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_many_records_are_read_back_in_any_order(workspace, suffix):
    records = [{"id": f"doc-{n}", "Text": f"{n} " * (n % 9)} for n in range(5000)]
    found = indexed(workspace, suffix, records)
    random.Random(0).shuffle(found.listed)
    assert found.contents() == {one["id"]: {"Text": one["Text"].encode()} for one in records}


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n"])
@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_lines_may_end_and_start_as_editors_save_them(workspace, start, ending):
    text = start + ending.join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    assert indexed(workspace, ".jsonl", (text + ending * 3).encode()).contents() == TEXTS


def test_a_bad_line_is_rejected_by_its_number_and_spoils_no_other(workspace):
    lines = [b"{oops", b"", b"[1]", b'{"text": "\xe9"}', b'{"text": 5}', b'{"body": "x"}']
    lines += [b'{"text": ' + b"[" * 100_000, b'{"id": "\\ud800", "text": "kept"}']
    found = indexed(workspace, ".jsonl", b"\n".join(lines))
    assert found.contents()["\\ud800"] == {"text": b"kept"}
    assert {key: problem[:33] for key, problem in found.problems.items()} == {
        "1": "line 1 is not valid JSON: Expecti",
        "3": "line 3 is not a JSON object",
        "4": "line 4 is not UTF-8 (byte 10: inv",
        "5": "its field 'text' is 5, not text",
        "6": "it has no field 'text'; it has ['",
        "7": "line 7 is nested to a depth over ",
    }


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_limit_on_a_line_is_exact(workspace, ending):
    lines = [json.dumps({"text": "x" * size}) for size in (8, 9, 10, 11, 5000, 1)]
    found = indexed(workspace, ".jsonl", ending.join(lines).encode(), document_bytes=20)
    kept = [len(members["text"]) for members in found.contents().values() if members]
    assert kept == [8, 1] and list(found.samples) == list("123456")
    assert all('raise "document_bytes"' in problem for problem in found.problems.values())
    assert not Indexed(workspace.root / "data/c.jsonl").problems


@given(st.text("a \r\n", max_size=40), st.integers(1, 9), st.integers(1, 6))
def test_lines_do_not_depend_on_where_blocks_end(text, block, most):
    expected, offset = [], 0
    for number, line in enumerate(text.encode().splitlines(keepends=True), 1):
        if len(content := line.rstrip(b"\r\n")) > most:
            expected.append((number, offset, len(line), b""))
        elif content.strip():
            expected.append((number, offset, len(content), content))
        offset += len(line)
    with mock.patch.object(json_text, "_BLOCK", block):
        found = json_text.lines(io.BytesIO(text.encode()), Limits(document_bytes=most))
        assert list(found) == expected


PIECES = [
    *'{}[]",:.-+e01 \t\f\\é',
    '"a"',
    "\\u0041",
    "\\ud83d",
    "\\ude42",
    "null",
    "NaN",
    "Infinity",
]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(VALUES.map(json.dumps) | st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
@example('{"a": 1, "b": -0, "a": [-0.0, 1e999, 1E-999, 0.1000000000000000055511151231257827]}')
@example(f"[{'9' * 40}, {'[' * 300}{']' * 300}]")
@example("9" * 4301)
def test_json_is_read_as_python_reads_it(text):
    def outcome(loads, given):
        try:
            return repr(loads(given))
        except ValueError as error:
            return str(error)

    assert outcome(json_text.loads, text.encode()) == outcome(json.loads, text)


def test_utf16_is_named(workspace):
    with pytest.raises(BrokenShard, match="is UTF-16, not UTF-8"):
        indexed(workspace, ".jsonl", '{"text": "a"}'.encode("utf-16"))


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"<html>" * 9])
def test_a_cut_or_foreign_file_is_a_broken_shard(workspace, suffix, damage):
    with pytest.raises(BrokenShard, match="Copy the shard again"):
        indexed(workspace, suffix, damage(corpus_bytes(suffix, RECORDS)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failing_disk_is_not_blamed_on_the_shard(workspace, suffix, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "the disk")

        read1 = readinto = read

    real = LocalStorage.open
    monkeypatch.setattr(
        LocalStorage,
        "open",
        lambda self, url: Failing(bytes(99)) if url.endswith(f"/c{suffix}") else real(self, url),
    )
    with pytest.raises(OSError, match="the disk"):
        indexed(workspace, suffix, RECORDS)


@pytest.mark.parametrize("suffix", [".jsonl.zst", ".parquet"])
def test_a_bomb_is_refused(workspace, suffix):
    if suffix == ".parquet":
        rows = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 100_000])
        data = corpus_bytes(suffix, pa.table({"text": rows[:100]}))
        pq.write_table(pa.table({"text": rows}), file := io.BytesIO())
        assert len(indexed(workspace, suffix, data).samples) == 100
        data = file.getvalue()
    else:
        data = pa.compress(b"x" * (16 << 20), "zstd", asbytes=True) * 1000
    with pytest.raises(BrokenShard, match='raise "compression_ratio"'):
        indexed(workspace, suffix, data, compression_ratio=100)


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.binary(), pa.string_view(), pa.dictionary(pa.int32(), pa.utf8())]
)
def test_parquet_text_may_have_any_textual_type(workspace, kind):
    days = [datetime.date(2024, 1, 2)] * 3
    table = pa.table({"text": pa.array(["é", None, "b"]).cast(kind), "day": days})
    found = indexed(workspace, ".parquet", table, meta=("day",))
    assert found.contents() == {"1": {"text": "é".encode()}, "2": {}, "3": {"text": b"b"}}
    assert found.problems == {"2": "its field 'text' is None, not text"}
    assert found.samples["1"].get("day") == "2024-01-02"


def test_a_missing_column_lists_those_that_are_there(workspace):
    found = indexed(workspace, ".parquet", RECORDS, texts=("content",))
    assert found.problems["2"] == "it has no field 'content'; it has ['text', 'source', 'html']"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_corpus_that_changes_after_indexing_is_not_read(workspace, suffix):
    found = indexed(workspace, suffix, RECORDS)
    workspace.write(f"data/c{suffix}", corpus_bytes(suffix, [{"other": "x"}] * 9))
    with pytest.raises(DataAssetsError, match="changed after it was indexed"):
        found.contents()


def test_parquet_metadata_reads_as_it_was_written(workspace):
    times = pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns"))
    scores = pa.array([0.7, None], pa.float32())
    both = pa.StructArray.from_arrays([times, scores], ["t", "s"], mask=pa.array([False, True]))
    table = pa.table({"text": ["a", "b"], "score": scores, "both": both})
    found = indexed(workspace, ".parquet", table, meta=("score", "both"))
    assert found.field("score") == {"1": 0.7, "2": None}
    assert found.field("both") == {"1": {"t": "2023-11-14 22:13:20.123456", "s": 0.7}, "2": None}
