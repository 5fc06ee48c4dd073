"""What the API returns about health."""

from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import Field

from agentdebug.web.schemas import Reply

Seconds: TypeAlias = int | float  # with `float` alone, 0 would be sent as 0.0


class HealthAgesReply(Reply):
    count: int
    oldest_seconds: Seconds
    within: dict[str, int] = Field(description="How many are no older than 1h, 6h, 1d, 7d and 30d.")


class HealthNodeReply(Reply):
    node: str
    failed: int
    recovered: int
    failed_again: int
    deleted: int
    repairs: dict[str, int] = Field(description="Repairs by the state in which they ended.")
    resumes: dict[str, int] = Field(description="Resumes by the state in which they ended.")


class HealthConflictsReply(Reply):
    concurrent_runs: int
    parallel_writes: int
    stale: int
    superseded: int


class HealthErrorsReply(Reply):
    source: str | None
    ledger: str | None
    source_reads: int
    ledger_reads: int
    undecodable_threads: int


class HealthIndexReply(Reply):
    lag_seconds: Seconds | None
    unsearched: int
    unexamined: int


class HealthThreadSizeReply(Reply):
    thread_id: str
    bytes: int


class HealthChannelSizeReply(Reply):
    channel: str
    bytes: int


class HealthStorageReply(Reply):
    unavailable: str | None = Field(description="Why this source's size cannot be measured.")
    error: str | None
    bytes: int | None
    growth_bytes_a_day: int | None
    scanned_at: float | None = Field(description="In seconds since 1970.")
    largest_threads: list[HealthThreadSizeReply]
    largest_channels: list[HealthChannelSizeReply]


class HealthSampleReply(Reply):
    at: int = Field(description="In seconds since 1970.")
    threads: dict[str, int]
    bytes: int | None


class HealthSourceReply(Reply):
    name: str
    threads: dict[str, int] = Field(description="Threads by their status.")
    stalled: HealthAgesReply
    waiting: HealthAgesReply
    unknown_operations: HealthAgesReply
    held_calls: HealthAgesReply
    nodes: list[HealthNodeReply]
    conflicts: HealthConflictsReply
    errors: HealthErrorsReply
    index: HealthIndexReply
    storage: HealthStorageReply
    history: list[HealthSampleReply]


class HealthWorkerReply(Reply):
    state: Literal["serving", "draining", "lost"]
    queues: list[str]
    name: str
    running: int
    broker_up: bool
    started_at: datetime
    seen_at: datetime


class HealthQueueReply(Reply):
    name: str
    workers: int
    queued: int
    running: int
    failed: int
    longest_wait_seconds: Seconds


class HealthRunReply(Reply):
    kind: str
    subject: str
    state: str
    tries: int
    error: str


class HealthAlertsReply(Reply):
    configured: bool
    waiting: int
    delivered: int
    dropped: int
    error: str | None


class HealthReply(Reply):
    """A user who is a viewer only by grants gets `sources` alone."""

    sources: list[HealthSourceReply]
    workers: list[HealthWorkerReply] = []
    queues: list[HealthQueueReply] = []
    troubled_runs: list[HealthRunReply] = []
    alerts: HealthAlertsReply | None = None
