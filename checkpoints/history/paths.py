"""Parses and follows paths into a state, such as `refund.cents`, `messages[2].content` or `files["a.txt"]`."""

import json
import re

from agentdebug.core.errors import BadInput
from checkpoints.history.values import Key, Path, Value, fields_of

_NAME = re.compile(r"[^\W\d][\w-]*")
_PART = re.compile(r'(?:^|(?<=.)\.)([^\s.\[\]="]+)|\[(-?\d{1,18})\]|\[("(?:[^"\\]|\\.)*")\]')


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Value = _Missing()


def format_path(path: Path) -> str:
    text = ""
    for key in path:
        if isinstance(key, str) and _NAME.fullmatch(key):
            text += f".{key}" if text else key
        else:
            text += f"[{json.dumps(key, ensure_ascii=False)}]"
    return text


def read_path(text: str) -> tuple[Path, str]:
    """Returns the path at the start of `text`, and the rest of the text."""
    keys: list[Key] = []
    position = 0
    while part := _PART.match(text, position):
        name, index, quoted = part.groups()
        try:
            keys.append(name or (int(index) if index else json.loads(quoted)))
        except ValueError:
            break
        position = part.end()
    return tuple(keys), text[position:]


def parse_path(text: str) -> Path:
    path, rest = read_path(text.strip())
    if rest or not path or not isinstance(path[0], str):
        raise BadInput(f'{text!r} is not a path. Write it like refund.cents, messages[2].content or files["a.txt"].')
    return path


def lookup(value: Value, path: Path) -> Value:
    """Returns the part of the value at `path`, or MISSING."""
    for key in path:
        if type(value) is list:
            if not isinstance(key, int) or not -len(value) <= key < len(value):
                return MISSING
            value = value[key]
        else:
            value = (fields_of(value) or {}).get(key, MISSING)
    return value
