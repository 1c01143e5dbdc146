"""JSON as users save it, and within the limits: whole values, and files of one to a line."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from data_assets.errors import Rejected
from data_assets.shards.limits import Limits, OverLimit
from data_assets.shards.samples import BrokenShard

_BLANK = " \t\r\n"
_BOM = codecs.BOM_UTF8.decode("latin-1")
_UTF16_BOMS = ("\xff\xfe", "\xfe\xff")


class NotUtf8(Rejected):
    pass


class Line(NamedTuple):
    number: int
    offset: int
    size: int
    data: bytes
    """Empty where the line is longer than the limit."""


def parse(data: bytes, size: int, limits: Limits) -> Any:
    """The value of `size` bytes, which need not have been kept if they are too many."""
    if size > limits.document_bytes:
        raise OverLimit(f"has {size:,} bytes, {limits.past('document_bytes')}")
    try:
        value = loads(data)
        # Counting brackets is quick, and settles nearly every case.
        if data.count(b"{") + data.count(b"[") > limits.json_depth:
            _descend(value, limits.json_depth)
    except UnicodeDecodeError as error:
        raise NotUtf8(f"is not UTF-8 (byte {error.start}: {error.reason})") from None
    except RecursionError:
        raise OverLimit(f"is nested to a depth {limits.past('json_depth')}") from None
    except json.JSONDecodeError as error:
        raise Rejected(f"is not valid JSON: {error.msg} (character {error.pos + 1:,})") from None
    except ValueError as error:  # A number of thousands of digits.
        raise Rejected(f"is not valid JSON: {error}") from None
    return value


def loads(data: bytes) -> Any:
    return json.loads(data.removeprefix(codecs.BOM_UTF8).decode())


def parse_object(line: Line, limits: Limits) -> dict[str, Any]:
    if not isinstance(value := parse(line.data, line.size, limits), dict):
        raise Rejected("is not a JSON object")
    return value


def lines(stream: BinaryIO, limits: Limits) -> Iterator[Line]:
    """The lines that are not blank. They end in LF, CRLF or CR."""
    # Latin-1 has a character for each byte, so one bad line spoils no other and offsets are exact.
    with io.TextIOWrapper(stream, "latin-1", newline="") as text:
        most, number, offset, last = limits.document_bytes, 0, 0, ""
        while line := text.readline(most + 2):
            if not offset and line.startswith(_UTF16_BOMS):
                raise BrokenShard("is UTF-16, not UTF-8. Save it as UTF-8.")
            start, content = offset, line.rstrip("\r\n")
            if (last, line) != ("\r", "\n"):  # The read of a long line can stop inside its CRLF.
                number += 1
            offset += len(line)
            if len(content) > most:
                while not line.endswith(("\r", "\n")) and (line := text.readline(1 << 20)):
                    offset += len(line)
                yield Line(number, start, offset - start, b"")
            elif content.removeprefix(_BOM).strip(_BLANK):
                yield Line(number, start, len(content), content.encode("latin-1"))
            last = line[-1:]


def _descend(value: Any, most: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(most):
        children = (one.values() if isinstance(one, dict) else one for one in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
    if level:
        raise RecursionError
