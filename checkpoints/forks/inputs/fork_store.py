"""Keeps a fork's long-term memory: the copy that it starts with, and what it has written since."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from agentdebug.access.models import User
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Conflict
from agentdebug.masking import mask, mask_text, scrub
from agentdebug.runner.protocol.messages import MemoryMessage
from agentdebug.runner.protocol.rows import MemoryRow
from checkpoints.forks.inputs import stored_rows
from checkpoints.forks.models import Fork, MemoryWrite, Origin
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from checkpoints.history.values import form_of
from checkpoints.memories import items as memory_items
from checkpoints.memories import names
from checkpoints.memories.tables import Item


class MemoryCopy(NamedTuple):
    namespaces: list[str]  # masked
    rows: list[MemoryRow]


def copy_for(
    source: str, chosen: Sequence[str], parent: Fork | None, step: int, replaced: dict[str, str], *, by: User
) -> MemoryCopy:
    """Copies the chosen namespaces. A fork of a fork gets them on top of its parent's memory as it was at `step`."""
    inherited = [*given(parent), *written(parent, step)] if parent else []
    namespaces, items = memory_items.copied(source, chosen, by=by) if chosen else ([], [])
    replaced = {**replaced, **stored_rows.stand_ins(item.value() for item in items)}
    rows = stored_rows.with_stand_ins([_row(item) for item in items], replaced)
    return MemoryCopy(sorted({*namespaces, *(parent.memory if parent else ())}), [*inherited, *rows])


def _row(item: Item) -> MemoryRow:
    if item.data is None or form_of(item.value()) == "$opaque":
        raise Conflict(f"The item {names.shown(item.key)!r} in {names.shown(item.namespace)!r} cannot be read.")
    return {
        "namespace": item.namespace.split("."),
        "key": item.key,
        "value": item.data.decode(),
        "created": item.created_at.isoformat() if item.created_at else None,
        "updated": item.updated_at.isoformat() if item.updated_at else None,
    }


def given(fork: Fork) -> list[MemoryRow]:
    stored = Origin.objects.values_list("memory", flat=True).get(fork=fork)
    return list(msgspec.json.decode(bytes(stored))) if stored else []


def _writes(fork: Fork) -> list[tuple[MemoryWrite, MemoryRow]]:
    """Returns each row that the fork wrote to its Store. An encrypted thread's rows are left out without its key."""
    decoder, stored = Decoder(aes_key()), MemoryWrite.objects.filter(fork=fork).order_by("pk")
    opened = ((write, decoder.decrypted(stored_rows.unpacked(write.content))) for write in stored if write.content)
    return [(write, row) for write, blob in opened if blob.type == "json" for row in json.loads(bytes(blob.data))]


def written(fork: Fork, up_to_step: int | None = None) -> list[MemoryRow]:
    return [row for write, row in _writes(fork) if up_to_step is None or write.step <= up_to_step]


def keep(fork: Fork, message: MemoryMessage) -> None:
    content = stored_rows.packed(Blob("json", json.dumps(message["rows"]).encode()))
    MemoryWrite.objects.create(fork=fork, step=message["step"], node=mask_text(message["node"]), content=content)


def changes(fork: Fork) -> list[dict[str, Any]]:
    """Returns what the fork put and deleted, in order and masked."""
    return [
        {
            "step": write.step,
            "node": write.node,
            "namespace": names.shown(".".join(row["namespace"])),
            "key": names.shown(row["key"]),
            "deleted": row["value"] is None,
            "value": row["value"] and mask(Decoder().value(Blob("json", row["value"].encode())), _path(row)),
        }
        for write, row in _writes(fork)
    ]


def scrubbed(fork: Fork) -> list[MemoryRow]:
    """Returns the copy that the fork started with, without secrets, for an export."""
    return [
        {
            **row,
            "namespace": [mask_text(label) for label in row["namespace"]],
            "key": mask_text(row["key"]),
            "value": row["value"] and json.dumps(scrub(json.loads(row["value"]), _path(row))),
        }
        for row in given(fork)
    ]


def _path(row: MemoryRow) -> list[str]:
    return [*row["namespace"], row["key"]]
