"""Shows messages as a conversation, with each tool call beside its result and its operation."""

import json
from collections.abc import Sequence
from typing import Any

import nh3
from django.utils.safestring import SafeString
from markdown_it import MarkdownIt

from agentdebug.masking import mask, mask_text, under_secret
from agentdebug.sdk.tables import Operation
from agentdebug.web.filters import size, visible
from checkpoints.history.messages import as_message, calls_of, messages_in, text_of
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.history.states import State
from checkpoints.history.usage import usage_of
from checkpoints.history.values import Path, Value, fields_of
from checkpoints.threads.debugger import who_else
from checkpoints.threads.debugger.view import View
from checkpoints.threads.documents import label_of

MESSAGES_SHOWN = 40
_CALLS_SHOWN = 50
_CHARACTERS = 6_000
_SPEAKERS = {"ai": "AI", "human": "Human", "system": "System", "tool": "Tool", "remove": "Removal"}
_TEXT_KEYS = ("text", "thinking", "reasoning")
# No raw HTML and no images: either could make the reader's browser call a stranger.
_markdown = MarkdownIt("js-default").disable("image")


def conversations(state: State, view: View, operations: Sequence[Operation], skipped: int) -> list[dict[str, Any]]:
    found = []
    for channel, value in state.channels.items():
        first = as_message(value[0], loosely=channel == "messages") if type(value) is list and value else None
        if not first or under_secret((channel,)) or not (messages := messages_in(channel, value)):
            continue
        end = _boundary(messages, max(0, len(messages) - skipped), 1)
        start = _boundary(messages, max(0, end - MESSAGES_SHOWN), -1)
        found.append(
            {
                "channel": channel,
                "caveat": state.caveats.get(channel),
                "bubbles": _paired(messages, range(start, end), channel, view, operations),
                "earlier": start and {"count": start, "url": view.url(offset=len(messages) - start)},
                "later": skipped and view.url(offset=max(0, skipped - MESSAGES_SHOWN)),
            }
        )
    return found


def _boundary(messages: list[Value], position: int, direction: int) -> int:
    """Moves the edge of a page until it parts no result from its call."""
    for edge in range(position, position + direction * _CALLS_SHOWN * 2, direction):
        if not 0 < edge < len(messages) or messages[edge]["$message"] != "tool":
            return edge
    return position


def _paired(
    messages: list[Value], shown: range, channel: str, view: View, operations: Sequence[Operation]
) -> list[dict[str, Any]]:
    """Returns the bubbles, with each result under its call. A result that is out of place stays where it is."""
    bubbles: list[dict[str, Any]] = []
    waiting: dict[str, dict[str, Any]] = {}
    called = {str(call["id"]) for message in messages for call in calls_of(message)}
    answered = {str(message.get("tool_call_id")) for message in messages if message["$message"] == "tool"}
    for position in shown:
        message = messages[position]
        made = bubble(message, (channel, position), view)
        if message["$message"] != "tool":
            waiting = {}
            for call, card in zip(calls_of(message), made["calls"], strict=False):
                card["operation"] = _operation_of(call, operations)
                card["missing"] = "result further down" if str(call["id"]) in answered else "no result"
                waiting[str(call["id"])] = card
        elif card := waiting.pop(str(message.get("tool_call_id")), None):
            card["result"] = made
            made["who_else"] = who_else.of_result(view.source, card["tool"], mask_text(clipped(text_of(message), 300)))
            continue
        elif str(message.get("tool_call_id")) not in called:
            made["orphan"] = True
        bubbles.append(made)
    return bubbles


def _operation_of(call: Value, operations: Sequence[Operation]) -> Operation | None:
    given = fields_of(call["args"]) or {}
    for operation in operations:
        if (
            operation.tool == call["name"]
            and given.items() <= (fields_of(json.loads(operation.arguments)) or {}).items()
        ):
            return operation
    return None


def bubble(message: Value, path: Path, view: View | None) -> dict[str, Any]:
    role, content = message["$message"], message.get("content", "")
    blocks = [_block(item, role) for item in (content[:50] if type(content) is list else [content]) if item != ""]
    return {
        "role": role if role in _SPEAKERS else "other",
        "speaker": _SPEAKERS.get(role, role),
        "name": shortened(mask_text(str(message.get("name") or "")), 60),
        "error": message.get("status") == "error",
        "tokens": usage.input_tokens + usage.output_tokens if (usage := usage_of(message)) else 0,
        "blocks": blocks,
        "cut": any(block.get("cut") for block in blocks) or (type(content) is list and len(content) > 50),
        "calls": [
            _call(call, (*path, "tool_calls", n), view) for n, call in enumerate(calls_of(message)[:_CALLS_SHOWN])
        ],
        "invalid_calls": [_shown(call) for call in clipped(message.get("invalid_tool_calls") or [], 500)],
        "artifact": _shown(message["artifact"]) if "artifact" in message else "",
        "url": view and view.url(tab="state", path=label_of(path), offset=""),
        "edit": view and view.edit(label_of(path)),
    }


def _shown(value: Value, path: Path = ()) -> str:
    return visible(shortened(line(mask(clipped(value, 600), path)), 600))


def _call(call: Value, path: Path, view: View | None) -> dict[str, Any]:
    fields = fields_of(call["args"])
    arguments = [
        {
            "text": f"{visible(mask_text(str(key)))}={_shown(value, (key,))}",
            "origin": view and view.url(tab="origin", path=label_of((*path, "args", key)), offset=""),
        }
        for key, value in list((fields or {}).items())[:20]
    ]
    tool = mask_text(str(call["name"]))
    return {
        "tool": tool,
        "name": visible(tool),
        "edit": view and view.edit(label_of(path)),
        "who_else": view and who_else.of_tool(view.source, tool),
        "with_these": view and who_else.of_call(view.source, tool, mask(clipped(call["args"], 200, depth=20))),
        "arguments": arguments if fields is not None else [{"text": _shown(call["args"])}],
    }


def _block(item: Value, role: str) -> dict[str, Any]:
    fields = fields_of(item) or {}
    kind = str(fields.get("type", "text"))[:40]
    text = (
        item if type(item) is str else next((fields[key] for key in _TEXT_KEYS if type(fields.get(key)) is str), None)
    )
    if text is not None and kind not in ("file", "text-plain"):
        shown = visible(mask(clipped(text, _CHARACTERS))[:_CHARACTERS])
        block = {"label": kind if kind != "text" else "", "cut": len(text) > _CHARACTERS}
        if role == "ai":
            return {
                **block,
                "html": SafeString(nh3.clean(_markdown.render(shown), link_rel="noopener noreferrer nofollow")),
            }
        return {**block, "text": shown}
    if attachment := _attachment(kind, fields):
        return {"attachment": visible(mask_text(attachment))}
    return {"label": kind, "text": _shown(item)} if kind not in ("tool_use", "tool_call", "function_call") else {}


def _attachment(kind: str, fields: dict[Any, Value]) -> str:
    """Describes an attachment by its type and size. Neither its content nor its address is ever loaded."""
    if not any(word in kind for word in ("image", "file", "document", "audio", "video", "text-plain")):
        return ""
    inner = next((part for key in ("source", kind) if (part := fields_of(fields.get(key)))), fields)
    media = inner.get("mime_type") or inner.get("media_type") or inner.get("format")
    keys = ("base64", "data", "file_data", "url", "text", kind)
    payload = next((inner[key] for key in keys if type(inner.get(key)) is str), "")
    if payload.startswith("data:"):
        header, _, payload = payload.partition(",")
        media = header[5:].partition(";")[0]
    amount = "linked" if "://" in payload[:12] or not payload else size(len(payload) * 3 // 4)
    return " · ".join(
        str(part)[:80] for part in (kind.removesuffix("_url"), media, inner.get("filename"), amount) if part
    )
