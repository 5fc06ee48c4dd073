"""JSON that a person typed."""

import json
from typing import Any

from agentdebug.errors import BadInput


def parse_json(text: str, what: str) -> Any:
    def refuse(constant: str) -> None:
        raise BadInput(f'{what} is not valid JSON: write {constant} as {{"$float": "{float(constant)}"}}.')

    try:
        return json.loads(text, parse_constant=refuse)
    except json.JSONDecodeError as error:
        hint = ' Text needs double quotes, as in "text".' if text.strip()[:1] not in '{["' else ""
        place = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"{what} is not valid JSON: {error.msg} at {place}.{hint}") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{what} is too deeply nested or has too long a number.") from None


def json_or_text(text: str, what: str) -> Any:
    """For boxes that mostly take prose. What starts like JSON has to be JSON."""
    text = text.strip().replace("\r\n", "\n")
    try:
        return parse_json(text, what) if text else None
    except BadInput:
        if text[0] in '{["':
            raise
        return text
