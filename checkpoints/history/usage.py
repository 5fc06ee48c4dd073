"""Reads how many tokens each of a thread's model calls used, from the replies that the thread stored."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from checkpoints.history.steps import Step
from checkpoints.history.transcripts import Transcript, likeness
from checkpoints.history.values import Value, fields_of

_MOST_TOKENS = 10**12
_MODEL_KEYS = ("model_name", "model", "model_id", "modelId")
_REPEATED = re.compile(r"(.+?)\1+")


class Usage(NamedTuple):
    """What one call used. The tokens that were read from the cache or written to it are part of `input_tokens`."""

    model: str
    provider: str
    tier: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    cache_write_1h_tokens: int  # those of the written tokens that are kept for an hour


class ModelCall(NamedTuple):
    step: Step  # the first one whose state holds the reply
    node: str
    usage: Usage


def usage_of(message: Value) -> Usage | None:
    """Returns what a reply used, or None if the provider did not say."""
    about = fields_of(message.get("response_metadata")) or {}
    counts = fields_of(message.get("usage_metadata") or about.get("token_usage") or about.get("tokenUsage"))
    if not counts or message["$message"] != "ai":
        return None
    details = fields_of(counts.get("input_token_details") or counts.get("prompt_tokens_details")) or {}
    read = _count(counts, "input_tokens", "prompt_tokens", "promptTokens")
    written = _count(counts, "output_tokens", "completion_tokens", "completionTokens")
    cached = _count(details, "cache_read", "priority_cache_read", "flex_cache_read", "cached_tokens")
    for_an_hour = _count(details, "ephemeral_1h_input_tokens")
    stored = max(
        _count(details, "cache_creation", "priority_cache_creation", "flex_cache_creation"),
        _count(details, "ephemeral_5m_input_tokens") + for_an_hour,
    )
    # Older integrations leave the cache out of the input's count.
    read += cached + stored if read < cached + stored else 0
    provider = _name(about, "model_provider") or ("ollama" if "done_reason" in about else "")
    model, tier = _name(about, *_MODEL_KEYS), _name(about, "service_tier")
    return Usage(model, provider, tier, read, written, cached, stored, for_an_hour)


def _count(fields: dict[Value, Value], *keys: str) -> int:
    for key in keys:
        if type(count := fields.get(key)) is int and 0 < count < _MOST_TOKENS:
            return count
    return 0


def _name(fields: dict[Value, Value], *keys: str) -> str:
    """Returns the first of these names that is set. Merging streamed chunks repeats it, as in `gpt-4ogpt-4o`."""
    for key in keys:
        if type(name := fields.get(key)) is str and name:
            return (repeated[1] if (repeated := _REPEATED.fullmatch(name[:2000])) else name)[:200]
    return ""


def model_calls(transcripts: Sequence[Transcript]) -> Iterator[ModelCall]:
    """Yields each call once, also those of subagents and of abandoned branches, as all were paid for.

    A reply that a subgraph hands to its parent is stored twice. It counts for the innermost node.
    """
    counted: set[Hashable] = set()
    without_id: dict[Hashable, int] = {}
    for transcript in sorted(transcripts, key=lambda transcript: -transcript.track.depth):
        depth = transcript.track.depth
        for arrival in (*transcript.arrivals, *transcript.others):
            if arrival.given or arrival.role != "ai" or not (usage := usage_of(reply := arrival.original)):
                continue
            if without_id and without_id.get((likeness(reply), usage), depth) > depth:
                continue
            if type(reply["id"]) is not str:
                without_id[likeness(reply), usage] = depth
            elif (reply["id"], usage) in counted:
                continue
            else:
                counted.add((reply["id"], usage))
            yield ModelCall(arrival.step, transcript.track.name_of(arrival.node), usage)
