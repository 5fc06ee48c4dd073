"""Writes values as one line of text. Nothing here masks, so callers mask what they pass in."""

import json

from checkpoints.history.messages import calls_of, text_of
from checkpoints.history.values import Value, fields_of, form_of

_MARGIN = 400  # so that a secret near the cut is still whole when it is masked


def clipped(value: Value, characters: int, items: int = 12, depth: int = 5) -> Value:
    """Returns a small sample of a value of any size, which is cheap to mask before `characters` of it are shown."""
    if type(value) is str:
        return value[: characters + _MARGIN]
    if type(value) is list:
        return [clipped(item, characters, items, depth - 1) for item in value[:items]] if depth else ["…"]
    if type(value) is not dict:
        return value
    if form_of(value) == "$map":
        return {"$map": [[key, clipped(part, characters, items, depth)] for key, part in value["$map"][:items]]}
    if form_of(value):
        return {key: clipped(part, characters, items, max(depth, 2)) for key, part in value.items()}
    pairs = list(value.items())[:items]
    return {key: clipped(part, characters, items, depth - 1) for key, part in pairs} if depth else {"…": "…"}


def shortened(text: str, limit: int) -> str:
    """Returns the text on one line, cut to `limit` characters with an ellipsis."""
    text = " ".join(text[: 4 * limit].split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def line(value: Value) -> str:
    """Returns any plain value as one line, written much as Python would write it."""
    if type(value) is list:
        return f"[{', '.join(map(line, value))}]"
    if type(value) is not dict:
        return json.dumps(value, ensure_ascii=False)
    match form := form_of(value):
        case None:
            return "{" + ", ".join(f"{key}: {line(part)}" for key, part in value.items()) + "}"
        case "$message":
            return f"{value[form]}: {message_line(value)}"
        case "$masked":
            return "masked"
        case "$object":
            return f"{value[form]}({_arguments(value['fields'])})"
        case "$enum":
            return f"{value[form]}({line(value['value'])})"
        case "$map":
            return "{" + ", ".join(f"{line(key)}: {line(part)}" for key, part in value[form]) + "}"
        case "$set":
            return "{" + ", ".join(map(line, value[form])) + "}"
        case "$float":
            return str(value[form]).replace("nan", "NaN").replace("inf", "Infinity")
        case "$opaque":
            return f"<{value[form]}>"
        case "$ndarray":
            return f"ndarray({value[form]}, shape={value['shape']})"
        case "$bytes":
            return "<bytes>"
    assert form
    return f"{form[1:]}({value[form] if type(value[form]) is str else line(value[form])})"


def call_line(call: Value) -> str:
    return f"{call['name']}({_arguments(call['args'])})"


def message_line(message: Value) -> str:
    if calls := list(calls_of(message)):
        return "→ " + ", ".join(map(call_line, calls))
    text = text_of(message)
    return f"“{text}”" if message["$message"] == "human" else text


def question_line(question: Value) -> str:
    """Returns what an interrupt asked, in one line. It knows the payloads of approval middleware and inboxes."""
    fields = fields_of(question) or {}
    requests = fields.get("action_requests") or [fields.get("action_request")]
    calls = [
        {"name": request.get("name") or request.get("action"), "args": request.get("args")}
        for request in (requests if type(requests) is list else ())
        if type(request) is dict
    ]
    if calls:
        return f"Allow {', '.join(map(call_line, calls))}?"
    text = question if type(question) is str else fields.get("question") or fields.get("description")
    return f"“{text}”" if type(text) is str else line(question)


def _arguments(value: Value) -> str:
    fields = fields_of(value)
    return line(value) if fields is None else ", ".join(f"{key}={line(part)}" for key, part in fields.items())
