"""The types for checkpoints as a source holds them, and `Rows`, the reads that every kind of source offers.

A checkpoint is read in parts, from cheap to dear: its `Header`, its tasks' `Write`s, and its `Body`. A body has a
cell for each loaded channel, which is that channel's value as a `Blob`.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from msgspec import Raw, Struct, msgpack

Layout: TypeAlias = Literal["whole", "split", "redis", "crewai", "temporal"]
"""`whole`: one value holds a checkpoint and its state. `split`: a JSON header, and a blob per channel.

`redis`: as `whole`, and only the Redis saver's code loads it as the agent would.
In the other layouts, the rows hold that framework's own log.
"""

NULL_TASK = "00000000-0000-0000-0000-000000000000"
NOT_LOADED = "not loaded"
EDITED = "agentdebug_edited"


class Ref(NamedTuple):
    """Names one checkpoint. The namespace `ns` is empty for the root graph, and otherwise names a subgraph's run."""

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


class DeclaredTask(NamedTuple):
    """A task that the source names itself, so that it need not be worked out from the channels."""

    id: str
    name: str
    send_index: int | None = None


class Header(Struct, gc=False):
    """What is known of a checkpoint without reading its state."""

    ref: Ref
    parent_id: str | None
    metadata: dict[str, Any]
    time: datetime | None = None  # where the id does not tell it
    tasks: Sequence[DeclaredTask] | None = None  # where they need not be worked out from the channels
    writes_lost: bool = False  # some of its tasks' results, errors or questions have expired

    @property
    def step(self) -> int | None:
        step = self.metadata.get("step")
        return step if type(step) is int else None

    @property
    def source(self) -> str | None:
        source = self.metadata.get("source")
        return source if type(source) is str else None

    @property
    def edited(self) -> list[tuple[str | int, ...]]:
        """Returns the paths that a fork edited in this very checkpoint."""
        paths = self.metadata.get(EDITED)
        lists = (path for path in paths if type(path) is list) if type(paths) is list else ()
        return [tuple(path) for path in lists if path and all(type(key) in (str, int) for key in path)]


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
    """One value that a task wrote to a channel. Errors, questions and answers are stored as writes too."""

    task_id: str
    task_path: str
    idx: int
    channel: str
    blob: Blob


class Extent(NamedTuple):
    """The size and the head of one namespace of a thread."""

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
    """A thread's rows byte for byte, without the thread's id. They travel to and from the runner in this form."""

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
        """Joins batches of rows into one. A later row replaces an earlier one that has its key."""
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
    """One consistent, read-only view of a source. A ref that names no checkpoint is passed over."""

    layout: Layout
    typed: bool  # False where values were stored as JSON, and lost their Python types

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        """Returns the size and the head of a namespace, or None if it has no checkpoint."""

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        """Returns the number of checkpoints in each namespace but the root."""

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        """Returns the id of each checkpoint's parent, by the checkpoint's id."""

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        """Returns the next greater ids in the namespace, in ascending order."""

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        """Returns headers by descending id, beginning at `start`, or with None at the greatest."""

    def headers(self, refs: Sequence[Ref]) -> list[Header]: ...

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        """Yields the bodies of these checkpoints. They may lack cells until `fill` is called."""

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        """Yields bodies that may lack everything but what tells which tasks are due."""

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Loads these channels into the cells of their bodies."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        """Returns the writes of each checkpoint.

        A value larger than `max_bytes` may be left unloaded. Errors, questions and answers always come whole.
        """

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        """Returns the checkpoints that have a write which holds these bytes or is encrypted, newest first.

        `any_case` ignores the case of ASCII letters only.
        """

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        """Returns whether a task's error is known to have been stored after its output, and not before a retry."""

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        """Returns one channel of each checkpoint from `start` down, as its id, its parent's id and the value."""

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        """Returns all the rows of these checkpoints, as they are stored."""
