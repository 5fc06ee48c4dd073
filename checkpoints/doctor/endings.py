"""Reads why a model stopped, in each provider's spelling."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from checkpoints.history.values import Value, fields_of, form_of

Kind: TypeAlias = Literal["cut-off", "filtered", "refused", "malformed"]

_REASONS = (
    "finish_reason",  # OpenAI's chat completions and its imitators, and Gemini
    "stop_reason",  # Anthropic, and Bedrock's InvokeModel
    "stopReason",  # Bedrock's Converse
    "done_reason",  # Ollama
    "finishReason",  # Gemini in JavaScript
    "native_finish_reason",  # OpenRouter
    "normalized_finish_reason",  # LangChain's own, beside any of the others
)
# These are searched for, not compared. Merging streamed chunks joins their reasons, as in `lengthlength`.
_SPELLINGS: dict[Kind, re.Pattern[str]] = {
    "cut-off": re.compile("length|max_(output_|completion_)?tokens|max_messages|context_(window_)?exceeded|deadline"),
    "filtered": re.compile("filter|guardrail|safety|recitation|blocklist|prohibited|spii|language|toxic|sensitive"),
    "refused": re.compile("refusal"),
    "malformed": re.compile("malformed|unexpected_tool|too_many_tool|missing_thought|schema_enforcement|error|failed"),
}
_KNOWN = {"stop", "end_turn", "tool_calls", "tool_call", "tool_use", "completed", "STOP"}


class Ending(NamedTuple):
    kind: Kind
    said: str  # the provider's own words, as in `finish_reason: length`


def ending_of(reply: Value) -> Ending | None:
    """Returns how a reply ended, or None if it ended normally or the provider did not say."""
    about = fields_of(reply.get("response_metadata")) or {}
    extras = fields_of(reply.get("additional_kwargs")) or {}
    for name, reason in _reasons({**extras, **about} if extras else about):
        for kind, spelling in _SPELLINGS.items():
            if spelling.search(reason.lower()):
                return Ending(kind, f"{name}: {reason}")
    # Gemini names any reason here if it blocked the prompt itself. Without one, it writes 0 or UNSPECIFIED.
    blocked = (fields_of(about.get("prompt_feedback")) or {}).get("block_reason")
    if blocked and "UNSPECIFIED" not in str(blocked):
        return Ending("filtered", f"block_reason: {_text(blocked)}")
    if about.get("is_blocked") is True:
        return Ending("filtered", "is_blocked: true")
    if "INTERVENED" in str(about.get("amazon-bedrock-guardrailAction", "")):
        return Ending("filtered", "amazon-bedrock-guardrailAction: INTERVENED")
    if refusal := extras.get("refusal") or _refusal_in(reply["content"]):
        return Ending("refused", f"refusal: {refusal}")
    return None


def _reasons(about: dict[Value, Value]) -> Iterator[tuple[str, str]]:
    # OpenAI's Responses API has a status, and gives the reason apart.
    if details := fields_of(about.get("incomplete_details")):
        yield "incomplete_details.reason", _text(details.get("reason"))
    for name in _REASONS:
        if (reason := about.get(name)) and (text := _text(reason)) not in _KNOWN:
            yield name, text
    if about.get("status") == "failed":
        yield "status", "failed"


def _text(reason: Value) -> str:
    return str(reason["value"] if form_of(reason) == "$enum" else reason)[:100]


def _refusal_in(content: Value) -> str:
    for block in content if type(content) is list else ():
        fields = fields_of(block) or {}
        fields = fields_of(fields.get("value")) or {} if fields.get("type") == "non_standard" else fields
        if fields.get("type") == "refusal":
            return str(fields.get("refusal") or fields.get("text") or "no reason given")
    return ""
