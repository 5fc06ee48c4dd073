"""Writes a repair's name and approvers into its reset or signal, and reads them back from the history."""

import json
from typing import Any

from checkpoints.sources.base.event_logs import MALFORMED
from checkpoints.sources.base.logs import time_in

_PREFIX, _OPENING = "agentdebug_", "agentdebug repair "


def text_of(metadata: dict[str, Any]) -> str:
    """Returns the text for a reset's reason or a signal's identity, where Temporal's own tools show it too."""
    own = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    return _OPENING + json.dumps(own, separators=(",", ":"), ensure_ascii=False)


def metadata_in(text: Any) -> dict[str, Any] | None:
    """Returns what `text_of` was given, or None for any other text. `agentdebug_id` names the repair's moment."""
    try:
        own = json.loads(text.removeprefix(_OPENING)) if text.startswith(_OPENING) else {}
        time_in(own["id"])
    except MALFORMED:
        return None
    return {_PREFIX + key: value for key, value in own.items()}
