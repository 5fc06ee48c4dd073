"""Reads long-term memory. Every read is checked, audited and masked, and names travel as references."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.masking import mask, repeats
from agentdebug.masking.secret_values import secrets_in
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.memories import names, tables
from checkpoints.memories.tables import Item, Table

EVERYTHING = "*"
LISTED_BYTES = 2**16
SEARCHED_AT_ONCE = 1_000
MAX_COPIED_ITEMS, MAX_COPIED_BYTES = 20_000, 32 * 2**20


@contextmanager
def _opened(user: User, source: str, action: str, **what: Any) -> Iterator[Table]:
    require(user, "memory", "read long-term memory", Place(source))
    with tables.opened(config.source(source)) as table:
        yield table
    audit.record(user, f"memory.{action}", source=source, **what)


def described(item: Item, *, reveal: bool = False) -> dict[str, Any]:
    value = item.value()
    with repeats.hiding(partial(secrets_in, value, item.path)):
        shown = value if reveal else mask(value, item.path)
    return {
        "namespace": item.namespace if reveal else names.shown(item.namespace),
        "key": item.key if reveal else names.shown(item.key),
        "ref": {"namespace": names.reference(item.namespace), "key": names.reference(item.key)},
        "value": shown,
        **{name: getattr(item, name) for name in ("size", "created_at", "updated_at", "expires_at")},
    }


def namespaces(source: str, under: str, offset: int, limit: int, *, by: User) -> list[dict[str, Any]]:
    under = names.referred(under)
    with _opened(by, source, "listed", namespace=names.shown(under)) as table:
        found = table.children(under, offset, limit)
    return [{"namespace": names.shown(name), "ref": names.reference(name), "items": count} for name, count in found]


def items(source: str, under: str, query: str, offset: int, limit: int, *, by: User) -> dict[str, Any]:
    """Returns a page of items. The search runs after masking, so that it cannot be used to guess a secret."""
    under, found, following = names.referred(under), [], offset
    with _opened(by, source, "read", namespace=names.shown(under), search=bool(query) or None) as table:
        total = table.count(under)
        stored = table.items(under, offset, SEARCHED_AT_ONCE if query else limit, LISTED_BYTES)
    for item in map(described, stored):
        following += 1
        if not query or query.casefold() in _text(item):
            found.append(item)
        if len(found) == limit:
            break
    return {"items": found, "total": total, "next": following if stored and following < total else None}


def _text(item: dict[str, Any]) -> str:
    return f"{item['namespace']}\n{item['key']}\n{json.dumps(item['value'], ensure_ascii=False)}".casefold()


def item(source: str, namespace: str, key: str, *, reveal: bool = False, by: User) -> dict[str, Any]:
    if reveal:
        require(by, "reveal", "reveal secrets", Place(source))
    namespace, key = names.referred(namespace), names.referred(key)
    what = {"namespace": names.shown(namespace), "key": names.shown(key)}
    with _opened(by, source, "revealed" if reveal else "read", **what) as table:
        if (found := table.item(namespace, key, MAX_VALUE_BYTES)) is None:
            raise NotFound(f"The namespace {what['namespace']!r} has no item {what['key']!r}.")
    return described(found, reveal=reveal)


def copied(source: str, chosen: Sequence[str], *, by: User) -> tuple[list[str], list[Item]]:
    """Returns the chosen namespaces and their unmasked items for a fork, all read at one moment."""
    wanted = sorted({"" if name == EVERYTHING else names.referred(name) for name in chosen})
    wanted = [name for name in wanted if not any(_lies_under(name, other) for other in wanted)]
    listed = [names.shown(name) or EVERYTHING for name in wanted]
    with _opened(by, source, "copied", namespaces=listed) as table:
        counts = [table.count(name) for name in wanted]
        if 0 in counts:
            raise BadInput(f"Long-term memory has nothing in the namespace {listed[counts.index(0)]!r}.")
        if sum(counts) > MAX_COPIED_ITEMS or sum(map(table.size, wanted)) > MAX_COPIED_BYTES:
            most = f"{MAX_COPIED_ITEMS:,} items or {MAX_COPIED_BYTES // 2**20} MB"
            raise BadInput(f"A fork takes at most {most} of long-term memory. Choose narrower namespaces.")
        return listed, [item for name in wanted for item in table.items(name, 0, MAX_COPIED_ITEMS, MAX_COPIED_BYTES)]


def _lies_under(name: str, other: str) -> bool:
    return name != other and (not other or name.startswith(f"{other}."))
