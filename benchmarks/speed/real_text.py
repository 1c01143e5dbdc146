"""Makes a corpus of real text in which no paragraph occurs twice."""

import gzip
import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

SHARDS = 32

# Source code only fills up what prose leaves.
_PROSE, _CODE = (".txt", ".rst", ".md", ".pod", ".dict.dz"), (".c", ".py")
_DOCUMENT_BYTES = 4000  # About the mean of a web crawl.
# To a blank line, or for forty lines: some dictionaries have no blank ones.
_PARAGRAPH = re.compile(r"(?:.+\n?){1,40}\n*")
_SPECIAL = re.compile(r"<\|endoftext\|>|</s>|<pad>|<unk>|<extra_id_")


def write_corpus(folder: Path, sources: Sequence[Path], most_bytes: int) -> None:
    """Documents are shuffled, so that any shard is a fair sample of the whole."""
    documents, size = [], 0
    for document in _documents(sources):
        documents.append(document)
        if (size := size + len(document.encode())) >= most_bytes:
            break
    random.Random(0).shuffle(documents)
    for shard in range(SHARDS):
        with (folder / f"{shard:02}.jsonl").open("w", encoding="utf-8") as file:
            for number in range(shard, len(documents), SHARDS):
                record = {"id": str(number), "text": documents[number]}
                print(json.dumps(record, ensure_ascii=False), file=file)


def _documents(sources: Sequence[Path]) -> Iterator[str]:
    seen: set[int] = set()
    document, size = "", 0
    for text in _texts(sources):
        for paragraph in _PARAGRAPH.findall(text):
            # datatrove reads the spelling of a special token as that token.
            if (key := hash(paragraph.strip())) in seen or _SPECIAL.search(paragraph):
                continue
            seen.add(key)
            document, size = document + paragraph, size + len(paragraph.encode())
            if size >= _DOCUMENT_BYTES:
                yield document
                document, size = "", 0


def _texts(sources: Sequence[Path]) -> Iterator[str]:
    walked = (entry for source in sources for entry in sorted(os.walk(source)))
    paths = [Path(folder, name) for folder, _, names in walked for name in sorted(names)]
    for suffixes in _PROSE, _CODE:
        for path in paths:
            if path.name.endswith(suffixes) and path.is_file():
                data = path.read_bytes()
                yield (gzip.decompress(data) if path.suffix == ".dz" else data).decode(
                    errors="ignore"
                )
