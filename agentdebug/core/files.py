"""Reads text files that people write, however their editor saved them."""

import codecs
from pathlib import Path

from agentdebug.core.errors import BadInput


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, without a byte order mark and with Unix line endings."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise BadInput(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
