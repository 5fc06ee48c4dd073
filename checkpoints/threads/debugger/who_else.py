"""Makes the "Who else?" links, which list the other threads that have a finding, a call, a result or a value.

Everything that is passed in must be masked already, as it ends up in an address.
"""

import re
from collections.abc import Sequence

from agentdebug.config import SANDBOX_SOURCE
from agentdebug.masking import MASKED_TEXT
from agentdebug.web.shortcuts import link
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import leaves_of
from checkpoints.history.values import Value
from checkpoints.threads.index import groups, words
from checkpoints.threads.models import Group

_PHRASE_WORDS = 8
_ARGUMENTS = 5
_PARTICULAR = re.compile(rf"{re.escape(MASKED_TEXT)}|[^\s\"',]*\d[^\s\"',]*")


def _threads(source: str, **filters: Value) -> str:
    return "" if source == SANDBOX_SOURCE else link("threads", source, **filters)


def of_findings(source: str, index_id: int | None, findings: Sequence[Finding]) -> list[str]:
    """Returns a link for each finding: to its group, or to its check while the index has not seen it."""
    keys = [groups.key_for(finding) for finding in findings]
    known = dict(Group.objects.filter(index=index_id, key__in=keys).values_list("key", "pk")) if index_id else {}
    return [
        _threads(source, group=known[key]) if key in known else _threads(source, check=finding.check)
        for key, finding in zip(keys, findings, strict=True)
    ]


def of_metadata(source: str, name: str, text: str) -> str:
    return _threads(source, metadata=f"{name}={text}") if words.can_be_asked_for(name, text) else ""


def of_tool(source: str, tool: str) -> str:
    return _threads(source, tool=tool)


def of_call(source: str, tool: str, arguments: Value) -> str:
    """Returns the link to the threads that called a tool with these arguments, or "" if none can be looked for."""
    typed = [(name, words.as_typed(value)) for name, value in leaves_of(arguments) if type(value) is not dict]
    plain = [f"{name}={text}" for name, text in typed if words.can_be_asked_for(name, text)]
    return _threads(source, tool=tool, argument=plain[:_ARGUMENTS]) if plain else ""


def of_result(source: str, tool: str, text: str) -> str:
    """Returns the link to the threads with a like result. It quotes the longest part that has no id or number."""
    parts = [
        part.split()[:_PHRASE_WORDS]
        for part in _PARTICULAR.split(text[:300].rpartition(" ")[0] if len(text) > 300 else text)
    ]
    longest = " ".join(sorted(parts, key=len)[-1])
    return _phrase(source, longest if words.terms_of(longest) else text, tool=tool)


def of_value(source: str, value: Value) -> str:
    """Returns the link to the threads that hold a text or a number."""
    return _phrase(source, str(value)) if type(value) in (str, int, float) else ""


def _phrase(source: str, text: str, **filters: str) -> str:
    phrase = " ".join(re.sub('["“”]', " ", text.partition(MASKED_TEXT)[0]).split()[:_PHRASE_WORDS])
    return _threads(source, q=f'"{phrase}"', **filters) if words.terms_of(phrase) and len(phrase) <= 300 else ""
