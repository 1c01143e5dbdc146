import unicodedata

import pytest

from data_assets.shards.samples import BrokenShard
from tests.projects import COLOUR, LENGTH, photos
from tests.shards.indexing import Indexed

LINES = ['{"key": 7, "a": "é", "b": 1}', '{"key": "café", "a": "x"}', '{"key": "7", "b": 2}']


def joined(workspace, sidecar, **limits):
    members = {"7.json": {"a": "old", "c": 3}, unicodedata.normalize("NFD", "café.jpg"): b"1"}
    workspace.write("data/a.meta.jsonl", sidecar)
    return Indexed(workspace.shard("a.tar", members), **limits)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \n" + "\t\n\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
    ],
)
def test_later_lines_override_field_by_field_however_the_file_was_saved(workspace, text):
    found = joined(workspace, text)
    fields = [[sample.get(name) for name in "abc"] for sample in found.listed]
    assert fields == [["é", 2, 3], ["x", None, None]]
    assert not found.warnings


def test_lines_that_cannot_be_used_are_reported_by_number(workspace):
    found = joined(workspace, "\n".join([LINES[0], "{oops", "", "[1]", '{"a": 1}', '{"key": "8"}']))
    assert found.samples["7"].get("b") == 1
    assert "Skipped 3: line 2, 4, 5. Line 2 is not valid JSON" in found.warnings
    assert "no sample has: 1, such as '8'" in found.warnings


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(workspace, encoding):
    with pytest.raises(BrokenShard, match=r"\.meta\.jsonl that is .*not UTF-8.*Save it as UTF-8"):
        joined(workspace, "\n".join(LINES).encode(encoding))


def test_a_line_past_a_limit_is_joined_once_the_limit_is_raised(workspace):
    found = joined(workspace, '{"key": 7, "a": [[[1]]]}', json_depth=3)
    assert found.samples["7"].get("a") == "old" and 'raise "json_depth"' in found.warnings
    assert Indexed(workspace.root / "data/a.tar", json_depth=4).samples["7"].get("a") == [[[1]]]


def test_only_the_shards_suffix_is_replaced(workspace):
    shard = workspace.shard("data.2024/part.v2.tar", {"7.jpg": b"1"})
    workspace.write("data/data.2024/part.v2.meta.jsonl", LINES[0])
    workspace.write("data/data.2024/part.meta.jsonl", LINES[2])
    assert Indexed(shard).field("b") == {"7": 1}


def test_an_edited_caption_encodes_no_image(workspace):
    workspace.shard("a.tar", photos([1, 2]))
    workspace.configure(latents={"colour": COLOUR, "length": LENGTH})
    workspace.build()
    workspace.write("data/a.meta.jsonl", '{"key": "0002", "caption": "seven.."}')
    assert workspace.build() == {"length": ["a.tar"]}
    assert workspace.by_key()["0002"]["length", "characters"] == 7
