"""Fills in the environment variables that agentdebug.toml names as `${NAME}`."""

import os
import re
from typing import Any

from agentdebug.core.errors import BadInput


def expand(value: Any, owner: str) -> Any:
    """Returns the value with each `${NAME}` filled in, and raises if a variable is not set.

    Call it where the value is used, so that a process needs only the secrets of its own work.
    """
    if isinstance(value, dict):
        return {key: expand(part, owner) for key, part in value.items()}
    if isinstance(value, list):
        return [expand(part, owner) for part in value]
    if not isinstance(value, str):
        return value
    try:
        return re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], value)
    except KeyError as missing:
        raise BadInput(f"{owner} needs the environment variable {missing.args[0]}.") from None
