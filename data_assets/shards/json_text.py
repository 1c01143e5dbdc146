"""JSON as users save it, and within the limits: whole values, and files of one to a line."""

import codecs
import json
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json

from data_assets.errors import Rejected
from data_assets.shards.limits import Limits, OverLimit
from data_assets.shards.samples import BrokenShard

_BLOCK = 1 << 16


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
    try:
        return from_json(data, cache_strings="keys")
    except ValueError:  # json is slower, but accepts more, and its errors say more.
        return json.loads(data.removeprefix(codecs.BOM_UTF8).decode())


def parse_object(line: Line, limits: Limits) -> dict[str, Any]:
    if not isinstance(value := parse(line.data, line.size, limits), dict):
        raise Rejected("is not a JSON object")
    return value


def lines(stream: BinaryIO, limits: Limits) -> Iterator[Line]:
    """The lines that are not blank. They end in LF, CRLF or CR."""
    most, number, offset = limits.document_bytes, 0, 0
    rest, dropped = stream.read(_BLOCK), 0
    if rest.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BrokenShard("is UTF-16, not UTF-8. Save it as UTF-8.")
    while rest:
        block = stream.read(max(_BLOCK, len(rest)))
        found = (rest + block).splitlines(keepends=True)
        rest = found.pop() if block else b""  # It may go on, if only with the LF of a CRLF.
        for line in found:
            number, size, content = number + 1, dropped + len(line), line.rstrip(b"\r\n")
            if dropped or len(content) > most:
                yield Line(number, offset, size, b"")
            elif content.removeprefix(codecs.BOM_UTF8).strip(b" \t"):
                yield Line(number, offset, len(content), content)
            offset, dropped = offset + size, 0
        if len(rest) > most + 2:
            rest, dropped = rest[-2:], dropped + len(rest) - 2


def _descend(value: Any, most: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(most):
        children = (one.values() if isinstance(one, dict) else one for one in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
        if not level:
            return
    raise RecursionError
