import io
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_assets.shards.limits import Limits
from data_assets.shards.samples import BrokenShard
from data_assets.shards.tar import TarWalker
from data_assets.store import checksum
from tests.projects import tar_bytes

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]

words = st.text("ab0 .=é漢\n$;", min_size=1, max_size=40) | st.integers(90, 160).map("n".__mul__)
entries = st.tuples(
    st.lists(words, min_size=1, max_size=3).map("/".join),
    st.sampled_from([0, 1, 511, 512, 513, 1024, 3000]),
    st.sampled_from(["file", "file", "file", "folder", "hard", "symbolic", "pipe"]),
)


def archive(entries, format):
    types = {"folder": tarfile.DIRTYPE, "symbolic": tarfile.SYMTYPE, "pipe": tarfile.FIFOTYPE}
    file, last = io.BytesIO(), None
    with tarfile.open(fileobj=file, mode="w", format=format, pax_headers={"comment": "x"}) as tar:
        for name, size, kind in entries:
            info = tarfile.TarInfo(name)
            if kind == "hard" and last:
                info.type, info.linkname = tarfile.LNKTYPE, last
            elif kind in types:
                info.type, info.linkname = types[kind], "elsewhere" * (kind == "symbolic")
            else:
                info.size = size
            try:
                info.tobuf(format)
            except ValueError:  # ustar has no room for every name.
                continue
            tar.addfile(info, io.BytesIO(random.Random(name).randbytes(info.size)))
            last = name if info.isreg() else None if name == last else last
    return file.getvalue()


def walk(data, **limits):
    walker = TarWalker(io.BytesIO(data), Limits(**limits))
    return list(walker), walker.terminated


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=60)
@given(entries=st.lists(entries, max_size=6))
def test_the_walker_agrees_with_tarfile(format, entries):
    data = archive([("first", 9, "file"), *entries], format)
    files, terminated = walk(data)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        members = [info for info in tar.getmembers() if info.isreg() or info.islnk()]
        expected = [(info.name, tar.extractfile(info).read()) for info in members]
    held = [file for file in files if file.link is None]
    assert terminated
    assert [(f.name, data[f.offset : f.offset + f.size]) for f in held] == expected
    assert [file.digest for file in held] == [checksum(content) for _, content in expected]


@pytest.mark.parametrize("format", FORMATS)
def test_no_cut_passes_for_a_whole_archive(format):
    data = tar_bytes({"é" * 30 + ".txt": "x" * 700, "d" * 120 + "/b.txt": "y" * 512}, format)
    end = data.rindex(b"y") + 1
    outcomes = set()
    for size in range(1, end + 512, 7):
        try:
            outcomes.add(walk(data[:size])[1])
        except BrokenShard as error:
            outcomes.add(str(error).split(" (")[0].split(".")[0][:18])
    assert outcomes - {False} == {"is not a tar archi", "ends inside a head", "ends inside member"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_fuzzed_archive_is_read_or_refused_with_a_remedy(format):
    names = ["a.json", "é" * 40 + ".txt", "d" * 120 + "/b.txt"]
    whole = archive([*((name, 600, "file") for name in names), ("c.txt", 0, "hard")], format)
    rng, refused = random.Random(format), 0
    tokens = [b"\0", b"\xff" * 12, b"\x80", b"-1", b"7" * 11, b"x", b"L", b"S", b"1", b"9 size=9\n"]
    for _ in range(1500):
        data = bytearray(whole[: 512 * 22])
        block = 512 * rng.randrange(18)
        for _ in range(rng.randint(1, 3)):
            at = block + rng.choice([0, 124, 156, 345, rng.randrange(500)])
            token = rng.choice([*tokens, rng.randbytes(4)])
            data[at : at + len(token)] = token
        if rng.random() < 0.7:  # With a right checksum, the damage gets past the first check.
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 156] = b"%06o\0 " % sum(data[block : block + 512])
        try:
            files, _ = walk(bytes(data))
        except BrokenShard as error:
            refused += 1
            assert any(cure in str(error) for cure in ("Copy the shard", "--sparse", "raise"))
        else:
            for file in (file for file in files if file.link is None):
                assert checksum(bytes(data[file.offset : file.offset + file.size])) == file.digest
    assert 100 < refused < 1400


def test_concatenated_archives_are_read_to_the_end():
    files, terminated = walk(tar_bytes({"a.txt": "1"}) + tar_bytes({"b.txt": "2"}))
    assert [file.name for file in files] == ["a.txt", "b.txt"] and terminated


def test_an_unfinished_download_full_of_zeros_is_refused():
    with pytest.raises(BrokenShard, match="unfinished download"):
        walk(tar_bytes({"a.txt": "1"})[:1024] + bytes(5 << 20))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_huge_member_is_refused_from_its_header(format):
    info = tarfile.TarInfo("film.mp4")
    info.size = 9 << 30
    with pytest.raises(BrokenShard, match=r'film.mp4 of 9,663,676,416 bytes.*raise "member_bytes"'):
        walk(info.tobuf(format))
    with pytest.raises(BrokenShard, match=r"ends inside member film\.mp4"):
        walk(info.tobuf(format), member_bytes=10 << 30)
