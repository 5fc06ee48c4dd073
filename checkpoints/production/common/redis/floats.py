"""Spells floats so that Redis stores them exactly.

Its JSON module may read a number's last digit wrongly, so a value that is merely stored again can change.
"""

import json
import math
import secrets
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from agentdebug.core.errors import Conflict
from checkpoints.production.common.redis.transactions import transact
from checkpoints.sources.redis.keys import Keyspace

_NEIGHBOURS = 4


def spelt_exactly(keyspace: Keyspace, value: Any) -> Any:
    """Returns the JSON value with each float as text that this server reads back as that float."""
    numbers = list({repr(number): number for number in _floats(value)}.values())
    read = _read_back(keyspace, [repr(number) for number in numbers])
    wrong = [number for number, back in zip(numbers, read, strict=True) if back != number]
    tried = [text for number in wrong for text in _spellings(number)]
    found = dict(zip(_read_back(keyspace, tried), tried, strict=True))
    if not found.keys() >= set(wrong):
        raise Conflict(
            "Redis would change the last digit of a number in this repair, so nothing was written."
            " Give the number with fewer digits."
        )
    return _spelt(value, {number: found[number] for number in wrong})


def _floats(value: Any) -> Iterator[float]:
    if type(value) is float:
        yield value
    for part in value.values() if type(value) is dict else value if type(value) is list else ():
        yield from _floats(part)


def _spelt(value: Any, spellings: dict[float, str]) -> Any:
    if type(value) is dict:
        return {key: _spelt(part, spellings) for key, part in value.items()}
    if type(value) is list:
        return [_spelt(part, spellings) for part in value]
    return msgspec.Raw(spellings.get(value, repr(value))) if type(value) is float else value


def _spellings(number: float) -> Iterator[str]:
    """Yields texts for the number and the floats next to it. One that came from Redis was stored from such a text."""
    near = [number]
    for _ in range(_NEIGHBOURS):
        near = [math.nextafter(near[0], -math.inf), *near, math.nextafter(near[-1], math.inf)]
    for other in filter(math.isfinite, near):
        yield repr(other)
        if abs(other) < 1e308:  # the module refuses a text that it rounds up to infinity
            yield from (f"{Decimal(other):.{digits}e}" for digits in (16, 17, 18))


def _read_back(keyspace: Keyspace, texts: Sequence[str]) -> list[float]:
    """Has Redis parse the numbers. The key exists only inside the transaction, so no other client sees it."""
    if not texts:
        return []
    key = f"{keyspace.names.checkpoint_prefix}_trial:{secrets.token_hex(8)}"
    commands = [("JSON.SET", key, "$", f"[{','.join(texts)}]"), ("JSON.GET", key), ("DEL", key)]
    return list(json.loads(transact(keyspace.client.pipeline(transaction=True), commands)[1]))
