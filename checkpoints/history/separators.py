"""Tells the commas that part the items of a list or a row from those inside a number, as in "1,200"."""

import re

_BETWEEN_DIGITS = re.compile(r"\d,\d")
_QUOTED = r'"(?:[^"\\\n]|\\.){0,2000}"'
_HEADING = re.compile(r'"?[^\W\d][\w .#()%/-]{0,60}"?(?:,"?[^\W\d][\w .#()%/-]{0,60}"?)+\r?')
# A run of figures that a bracket or another item touches, with no space between.
_ITEMS = re.compile(
    rf"{_QUOTED}"
    r"|(?P<listed>(?<=\[)[\d.,-]+(?=[\]\[{\"'a-z])|(?<=[\]}\"'a-z],)[\d.,-]+"
    r"|(?<=[a-z]-)\d+,[\d.,]+|(?<=\d{4}-\d\d-\d\d),[\d.,]+)"
)
_COMMA = re.compile(rf"{_QUOTED}|(?P<listed>,)")


def parted(text: str) -> str:
    """Returns a text of the same length, in which each comma that parts two items is a semicolon."""
    if not _BETWEEN_DIGITS.search(text):
        return text
    lines, columns = text.split("\n"), 0
    for number, line in enumerate(lines):
        if columns and sum(bool(found["listed"]) for found in _COMMA.finditer(line)) == columns:
            lines[number] = _COMMA.sub(_with_semicolons, line)
        else:
            columns = line.count(",") if len(line) < 2000 and _HEADING.fullmatch(line) else 0
            lines[number] = _ITEMS.sub(_with_semicolons, line)
    return "\n".join(lines)


def _with_semicolons(found: re.Match[str]) -> str:
    return found[0].replace(",", ";") if found["listed"] else found[0]
