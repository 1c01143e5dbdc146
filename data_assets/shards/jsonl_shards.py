"""JSON Lines shards: each line is a sample. A member lies at its line, under its field's name."""

from collections.abc import Iterator
from contextlib import contextmanager

from data_assets.errors import Rejected
from data_assets.shards import corpus, json_text
from data_assets.shards.compression import seekable, streamed
from data_assets.shards.samples import Member, Reader, Sample, Scan, Shard, Wanted

# C4 and Dolma call their JSON Lines files ".json.gz".
SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".json.gz")


def scan(shard: Shard, wanted: Wanted) -> Scan:
    def samples() -> Iterator[Sample]:
        with streamed(shard.file.url, wanted.limits) as stream:
            for line in json_text.lines(stream, wanted.limits):
                try:
                    record = json_text.parse_object(line, wanted.limits)
                except Rejected as reason:
                    sample = Sample(str(line.number))
                    result.reject(sample, f"line {line.number}", reason)
                    yield sample
                    continue
                members = [
                    corpus.member_of(field, record[field], line.offset, line.size)
                    for field in corpus.text_fields(record, wanted)
                    if isinstance(record[field], str)
                ]
                yield corpus.sample_of(line.number, record, members, wanted)

    result = Scan(samples())
    return result


@contextmanager
def reader(shard: Shard) -> Iterator[Reader]:
    def read(member: Member) -> bytes | None:
        file.seek(member.offset)
        try:
            text = json_text.loads(file.read(member.size))[member.extension]
        except (ValueError, LookupError, TypeError):
            return None
        return corpus.to_bytes(text) if isinstance(text, str) else None

    with seekable(shard.file.url) as file:
        yield read
