"""Defines the template filters. Python code calls them too, to get the same formats."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString

from agentdebug.masking import mask
from agentdebug.web.shortcuts import link

register = template.Library()

_INVISIBLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TONES = {
    "good": "done finished applied succeeded confirmed safe same ready good",
    "bad": "failed refused unknown blocked held superseded errored abandoned problem diverged cannot_resume stopped"
    " cannot_load bad",
    "warn": "interrupted waiting proposed needs_answer stale expired prepared cannot_tell unreadable"
    " cancelling left_out unverified undecided",
    "info": "pending due queued running rehearsing checking approved applying started paused"
    " preparing planning deleting active",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}
_WORDS = {
    "proposed": "waiting for approval",
    "needs_answer": "needs an answer",
    "cannot_tell": "cannot tell",
    "left_out": "left out",
    "new": "a new operation",
    "cannot_resume": "cannot resume",
    "cannot_load": "cannot load",
}


@register.filter
def visible(text: Any) -> str:
    """Returns the text with control characters escaped, since they would vanish or reorder the text around them."""
    return _INVISIBLE.sub(lambda found: f"\\u{ord(found[0]):04x}", str(text))


@register.filter
def tone(state: str) -> str:
    return _TONE_OF.get(state, "")


@register.filter
def words(state: str) -> str:
    return _WORDS.get(state, state)


@register.filter
def badge(state: str) -> SafeString:
    return format_html('<span class="tag {}">{}</span>', tone(state), words(state))


@register.filter
def masked(value: Any) -> Any:
    """Masks a value again, since it may have been stored under earlier masking rules."""
    return mask(value)


@register.filter
def as_json(value: Any) -> str:
    return visible(json.dumps(value, indent=2, ensure_ascii=False))


@register.filter
def brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return visible(text if len(text) <= 300 else text[:299] + "…")


@register.simple_tag
def page_url(name: str, *args: str, **query: Any) -> str:
    return link(name, *args, **query)


@register.simple_tag
def thread_url(source: str, thread_id: str) -> str:
    return link("thread", source, id=thread_id)


@register.filter
def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000 or unit == "MB":
            return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"
        count /= 1000
    raise AssertionError


@register.filter
def number(count: int) -> str:
    return f"{count:,}"


def span(seconds: float) -> str:
    for limit, unit, name in ((0.9995, 0.001, "ms"), (90, 1, "s"), (5400, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds:.1f} s" if name == "s" and seconds < 10 else f"{seconds / unit:.0f} {name}"
    return f"{seconds / 86_400:,.0f} days"


def _datetime(when: datetime | float) -> datetime:
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


@register.filter
def ago(when: datetime | float | None) -> str:
    if not when:
        return ""
    when = _datetime(when)
    seconds = (datetime.now(UTC) - when).total_seconds()
    words = "just now" if abs(seconds) < 10 else f"{span(seconds)} ago" if seconds > 0 else f"in {span(-seconds)}"
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', when.isoformat(), f"{when:%Y-%m-%d %H:%M:%S} UTC", words
    )


@register.filter
def moment(when: datetime | float | None) -> str:
    if not when:
        return ""
    when = _datetime(when)
    return format_html(
        '<time class="moment" datetime="{}">{}</time>', when.isoformat(), f"{when:%Y-%m-%d %H:%M:%S} UTC"
    )


@register.filter
def prose(text: str) -> SafeString:
    """Returns one of agentdebug's sentences as HTML, with each name in backticks shown as code."""
    parts = visible(text).split("`")
    pieces = [format_html("<code>{}</code>" if n % 2 else "{}", part) for n, part in enumerate(parts)]
    return SafeString("".join(pieces))
