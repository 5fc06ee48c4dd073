"""Shows the beginning of an object as masked text. The content type that S3 reports is ignored."""

import codecs
import csv
import io
import json
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from agentdebug.masking import MASKED_TEXT, is_secret_key, mask, mask_text
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from checkpoints.history.values import Value, form_of

BYTES_READ = 2**18
CHARACTERS_SHOWN = 20_000
_MARGIN = 1_000  # a secret that the end of the range cuts in two would not be recognised
_TOKEN = re.compile(r'"(?:[^"\\]+|\\.?)*+"?|[][{},]', re.DOTALL)
_SIGNATURES = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"GIF8": "a GIF image",
    b"%PDF": "a PDF",
    b"PK\x03\x04": "a ZIP archive",
    b"PAR1": "a Parquet file",
}


class Preview(NamedTuple):
    kind: str
    text: str | None = None  # None for binary data, which cannot be masked
    cut: bool = False


def preview(data: bytes, *, whole: bool) -> Preview:
    if data.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            unpacker = zlib.decompressobj(wbits=31)
            found = _unpacked(unpacker.decompress(data, BYTES_READ), whole=unpacker.eof and not unpacker.unused_data)
            return found._replace(kind=f"{found.kind}, gzipped")
    return _unpacked(data, whole=whole)


def _unpacked(data: bytes, *, whole: bool) -> Preview:
    binary = Preview(next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), "binary data"))
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, whole)
    except UnicodeError:
        return binary
    if data.startswith(tuple(_SIGNATURES)) or re.search("[\0-\x06]", text):
        return binary
    documents, intact = _documents(text)
    if documents:
        indent = 2 if len(documents) == 1 else None
        kind, shown = "JSON", "\n".join(json.dumps(mask(one), indent=indent, ensure_ascii=False) for one in documents)
    else:
        kind, shown = "text", mask_text(_without_secret_columns(text))
    end = CHARACTERS_SHOWN if whole else max(0, min(CHARACTERS_SHOWN, len(shown) - _MARGIN))
    return Preview(kind, shown[:end], not whole or len(shown) > end or (bool(documents) and not intact))


def _documents(text: str) -> tuple[list[Value], bool]:
    """Returns the JSON in the text, as one document or one for each line, and whether that is all of the text.

    Masking goes by keys, so a document that is cut short is closed again.
    """
    if not text.lstrip().startswith(("{", "[")):
        return [], False
    if (single := _parsed(text)) is not None:
        return [single], True
    lines = [line for line in text.split("\n") if line.strip()]
    if _parsed(lines[0]) is None:
        return list(filter(None, [_closed(text)])), False
    found = [_parsed(line) for line in lines]
    mended = [one if one is not None else _closed(line) or line for one, line in zip(found, lines, strict=True)]
    return mended, None not in found


def _parsed(text: str) -> Value:
    value = Decoder().value(Blob("json", text.encode()))
    return None if form_of(value) == "$opaque" else value


def _closed(text: str) -> Value:
    closers, last_item = "", (0, "")
    for token in _TOKEN.finditer(text):
        if token[0] in "[{":
            closers = "]}"["[{".index(token[0])] + closers
            last_item = token.end(), closers
        elif token[0] in "]}":
            closers = closers[1:]
        elif token[0] == ",":
            last_item = token.start(), closers
        if len(closers) > 200:
            return None
    inside_text = re.sub(r"\\+\w{0,5}\Z", "", text[-50:])
    return _parsed(f'{text[:-50]}{inside_text}"{closers}') or _parsed(text[: last_item[0]] + last_item[1])


def _without_secret_columns(text: str) -> str:
    """Masks each column of a table whose heading names a secret."""
    heading = text[:10_000].partition("\n")[0]
    delimiter = max(",\t;|", key=heading.count)
    try:
        names = next(csv.reader([heading.rstrip("\r")], delimiter=delimiter), [])
    except csv.Error:
        return text
    secret = {number for number, name in enumerate(names) if is_secret_key(name.strip())}
    if not secret:
        return text
    masked = io.StringIO()
    writer = csv.writer(masked, delimiter=delimiter, lineterminator="\n")
    with suppress(csv.Error):  # what follows a row that cannot be read is left out
        for line, row in enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)):
            writer.writerow([MASKED_TEXT if line and cell and n in secret else cell for n, cell in enumerate(row)])
    return masked.getvalue()
