"""Describes the stored values and rows inside jobs, messages and results."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

JsonObject = dict[str, Any]
"""A JSON object whose keys an agent, a user or a model's provider chooses."""


class Packed(TypedDict):
    """Holds a value as LangGraph's serializer wrote it, with the bytes in base64."""

    type: str
    data: str


class CheckpointRow(Packed):
    """Holds one checkpoint, with its metadata as JSON text."""

    ns: str
    id: str
    parent_id: str | None
    metadata: str


class BlobRow(Packed):
    """Holds one version of one channel, where a source stores channels apart from their checkpoints."""

    ns: str
    channel: str
    version: str


class WriteRow(Packed):
    """Holds one value that a task wrote after a checkpoint."""

    ns: str
    checkpoint_id: str
    task_id: str
    task_path: str
    idx: int
    channel: str


class Rows(TypedDict):
    """Holds rows of one thread, without the thread's id."""

    checkpoints: list[CheckpointRow]
    blobs: list[BlobRow]
    writes: list[WriteRow]


class RecordedWrite(Packed):
    """Holds one value that a task of the source thread wrote."""

    task_id: str
    channel: str


class TaskRow(TypedDict):
    """Says how one task of the source thread ended."""

    position: Sequence[Sequence[Any]]  # the step, the node and the Send index, at each level of nesting
    writes: list[RecordedWrite]
    finished: bool
    answers: list[RecordedWrite]
    question: RecordedWrite | None
    error: RecordedWrite | None


class Turn(Packed):
    """Holds a later input of the source thread's user."""

    after_step: int | None


class Update(RecordedWrite):
    """Holds a value that the source thread's caller wrote with a `Command`."""

    after_step: int | None


class MemoryRow(TypedDict):
    """Holds one item of long-term memory."""

    namespace: Sequence[str]
    key: str
    value: str | None  # JSON text, or None for an item that was deleted
    created: str | None
    updated: str | None


class Edit(TypedDict):
    """Describes one change to a state."""

    kind: Literal["added", "removed", "changed"]
    path: list[Any]  # a state key, and then the keys and indexes inside its value
    label: str  # the path as a person reads it
    new: Any
    inserted: bool


def packed(typed: tuple[str, bytes]) -> Packed:
    """Converts what a serializer's `dumps_typed` returns into its form on the socket."""
    return {"type": typed[0], "data": base64.b64encode(typed[1]).decode()}


def repack(row: Packed, typed: tuple[str, bytes]) -> None:
    """Replaces the value in a row with what a serializer's `dumps_typed` returned."""
    row.update(packed(typed))


def unpacked(row: Packed) -> tuple[str, bytes]:
    """Converts a value from the socket into what a serializer's `loads_typed` takes."""
    return row["type"], base64.b64decode(row["data"])
