"""Gives a fork its own Store. That is a copy, and nothing that the fork writes reaches the real one."""

import copy
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from langgraph.store.base import BaseStore, Item, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from ..protocol.rows import MemoryRow
from ..sandbox import scopes

Address = tuple[tuple[str, ...], str]
_NEVER = datetime.fromtimestamp(0, timezone.utc)


class SandboxStore(BaseStore):
    """Keeps JSON and finds the newest item first, like the stores on a database. It has no embeddings."""

    supports_ttl = True

    def __init__(self, rows: Iterable[MemoryRow] = ()) -> None:
        self._held = InMemoryStore()
        self._lock = threading.RLock()
        for row in rows:
            times = (datetime.fromisoformat(text) if text else _NEVER for text in (row["created"], row["updated"]))
            self._keep((tuple(row["namespace"]), row["key"]), row["value"], *times)

    def _keep(self, address: Address, text: str | None, *times: datetime) -> None:
        (namespace, key), stored = address, self._held._data
        stored[namespace].pop(key, None)
        if text is not None:
            stored[namespace][key] = Item(
                namespace=namespace, key=key, value=json.loads(text), created_at=times[0], updated_at=times[1]
            )

    def _item(self, address: Address) -> Item | None:
        return self._held._data.get(address[0], {}).get(address[1])

    def batch(self, ops: Iterable[Any]) -> list[Any]:
        with self._lock:
            return [self._answer(op) for op in ops]

    async def abatch(self, ops: Iterable[Any]) -> list[Any]:
        return self.batch(ops)

    def _answer(self, op: Any) -> Any:
        if attempt := scopes.attempt():
            attempt.store_calls.append(op)
        if isinstance(op, PutOp):
            return self._put(op)
        for namespace in [name for name, items in self._held._data.items() if not items]:
            del self._held._data[namespace]  # a mere read leaves an empty one, which would then be listed
        if isinstance(op, SearchOp):
            found: Any = self._held.batch([op._replace(offset=0, limit=2**31)])[0]
            found = sorted(found, key=lambda item: item.updated_at, reverse=True)[op.offset : op.offset + op.limit]
        else:
            found = self._held.batch([op])[0]
        return copy.deepcopy(found)

    def _put(self, op: PutOp) -> None:
        address, now = (tuple(op.namespace), op.key), datetime.now(timezone.utc)
        old = self._item(address)
        text = None if op.value is None else json.dumps(op.value, default=_as_json)
        self._keep(address, text, old.created_at if old else now, now)
        if attempt := scopes.attempt():
            before = (json.dumps(old.value), old.created_at, old.updated_at) if old else (None,)
            attempt.undo.append(lambda: self._keep(address, *before))
            attempt.remembered.append(address)

    def rows(self, addresses: Iterable[Address]) -> list[MemoryRow]:
        """Returns the items at these addresses as they are now. An item that was deleted has no value."""
        with self._lock:
            return [_row(address, self._item(address)) for address in dict.fromkeys(addresses)]


def rows_in(store: Any) -> Iterator[MemoryRow]:
    """Yields what a project has put into an in-memory Store of its own, as it does with reference data at import."""
    for namespace, items in store._data.items() if isinstance(store, InMemoryStore) else ():
        for key, item in items.items():
            with suppress(TypeError):  # it is no JSON
                yield _row((namespace, key), item)


def _row(address: Address, item: Item | None) -> MemoryRow:
    return {
        "namespace": address[0],
        "key": address[1],
        "value": json.dumps(item.value) if item else None,
        "created": item.created_at.isoformat() if item else None,
        "updated": item.updated_at.isoformat() if item else None,
    }


def _as_json(value: Any) -> Any:
    """Converts times, ids, enums and dataclasses as the real stores do. Anything else fails, as it does there."""
    import orjson

    if isinstance(value, Mapping):
        return dict(value)
    return orjson.loads(orjson.dumps(value))


class StoreInUse(BaseStore):
    """Stands for a Store that a module opened itself, and forwards to the Store of the pass that is running."""

    supports_ttl = True
    target = SandboxStore()

    def batch(self, ops: Iterable[Any]) -> list[Any]:
        return StoreInUse.target.batch(ops)

    async def abatch(self, ops: Iterable[Any]) -> list[Any]:
        return self.batch(ops)
