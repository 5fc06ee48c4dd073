"""Checkpoints as a store holds them, and the reads that every store offers."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from msgspec import Raw, Struct, msgpack

Layout: TypeAlias = Literal["whole", "split"]
"""`whole`: one value holds a checkpoint and its state. `split`: a JSON header, and a blob per channel."""

NULL_TASK = "00000000-0000-0000-0000-000000000000"
NOT_LOADED = "not loaded"


class Ref(NamedTuple):
    thread_id: str
    ns: str
    id: str


class Blob(Struct, frozen=True, gc=False):
    """A serialized value. One that was too big for the request has the type NOT_LOADED and only a size."""

    type: str
    data: bytes | Raw = b""
    withheld: int = 0

    @property
    def size(self) -> int:
        return self.withheld or len(self.data)


class Declared(NamedTuple):
    """A task that the source names itself."""

    id: str
    name: str
    send_index: int | None = None


class Header(Struct, gc=False):
    """What is known of a checkpoint without reading its state."""

    ref: Ref
    parent_id: str | None
    metadata: dict[str, Any]
    time: datetime | None = None  # where the id does not tell it
    tasks: Sequence[Declared] | None = None  # where they need not be worked out from the channels
    writes_lost: bool = False  # some of its tasks' results, errors or questions have expired

    @property
    def step(self) -> int | None:
        step = self.metadata.get("step")
        return step if type(step) is int else None

    @property
    def source(self) -> str | None:
        source = self.metadata.get("source")
        return source if type(source) is str else None


class Body(Struct):
    """A checkpoint's bookkeeping, and those of its channel values that are loaded."""

    ref: Ref
    format: int = 0
    created_at: str | None = None
    versions: dict[str, Any] = {}
    seen: dict[str, dict[str, Any]] = {}
    cells: dict[str, Blob] = {}
    sends: list[Blob] = []  # before format 4; since then they are a channel
    complete: bool = True  # False while the store may hold more cells
    unreadable: Any = None  # an `$opaque` form that says why
    json: bool = False  # as LangGraph.js stores every checkpoint


class Write(Struct, gc=False):
    task_id: str
    task_path: str
    idx: int
    channel: str
    blob: Blob


class Extent(NamedTuple):
    """One namespace of a thread."""

    checkpoints: int
    head_id: str
    skewed: bool  # some checkpoint's id sorts before its parent's


class StoredCheckpoint(Struct):
    ns: str
    id: str
    parent_id: str | None
    metadata: str
    type: str
    data: bytes


class StoredBlob(Struct):
    ns: str
    channel: str
    version: str
    type: str
    data: bytes


class StoredWrite(Struct):
    ns: str
    checkpoint_id: str
    task_id: str
    task_path: str
    idx: int
    channel: str
    type: str
    data: bytes


class StoredRows(Struct):
    """Rows byte for byte, without their thread id: what travels to and from the runner."""

    checkpoints: list[StoredCheckpoint] = []
    blobs: list[StoredBlob] = []
    writes: list[StoredWrite] = []

    def pack(self) -> bytes:
        return msgpack.encode(self)

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> "StoredRows":
        return msgpack.decode(data, type=cls)

    @classmethod
    def merged(cls, batches: Iterable["StoredRows"]) -> "StoredRows":
        """A later row replaces an earlier one with its key."""
        batches = list(batches)
        return cls(
            [*{(row.ns, row.id): row for batch in batches for row in batch.checkpoints}.values()],
            [*{(row.ns, row.channel, row.version): row for batch in batches for row in batch.blobs}.values()],
            [*{(w.ns, w.checkpoint_id, w.task_id, w.idx): w for batch in batches for w in batch.writes}.values()],
        )

    @property
    def types(self) -> set[str]:
        return {row.type for row in self.checkpoints} | {row.type for row in self.blobs} | {w.type for w in self.writes}

    def __add__(self, other: "StoredRows") -> "StoredRows":
        return StoredRows(self.checkpoints + other.checkpoints, self.blobs + other.blobs, self.writes + other.writes)


class Rows(Protocol):
    """One consistent, read-only view of a store. Refs that name nothing are passed over."""

    layout: Layout
    typed: bool  # False where values were stored as JSON, and lost their Python types

    def extent(self, thread_id: str, ns: str) -> Extent | None: ...

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        """The number of checkpoints in each namespace but the root."""

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        """Every checkpoint's parent."""

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        """The next greater ids, ascending."""

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        """Headers by descending id, from `start` or the greatest."""

    def headers(self, refs: Sequence[Ref]) -> list[Header]: ...

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]: ...

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        """Bodies that may lack all but what tells which tasks are due."""

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Load these channels into their bodies' cells."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        """Errors, questions and answers come whole, whatever `max_bytes` says."""

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        """Checkpoints with a write that holds these bytes, or is encrypted; newest first. Case is that of ASCII."""

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        """Whether a task's error is known to have been stored after its output, not before a retry."""

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        """One channel by descending id: each checkpoint's id, its parent's, and the value."""

    def stored(self, refs: Sequence[Ref]) -> StoredRows: ...
