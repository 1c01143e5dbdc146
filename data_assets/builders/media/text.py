"""Text, from a file or from metadata."""

import io
from typing import Any

from data_assets.errors import Rejected


def decode_text(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise Rejected(f"is not UTF-8 (byte {error.start}: {error.reason})") from None


def require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise Rejected(f"is {value!r:.40}, which is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Rejected("is not UTF-8 (it holds half of a surrogate pair)") from None
    return value
