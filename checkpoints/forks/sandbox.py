"""Forks as one more source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from agentdebug import config
from checkpoints.forks.models import Batch, Fork, Origin
from checkpoints.history.decoding import Decoder
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Layout, StoredRows
from checkpoints.sources.memory import MemoryRows
from checkpoints.sources.source import Capabilities
from checkpoints.threads.registry import store_named


def written_rows(fork: Fork) -> StoredRows | None:
    """None until it has started. The first batch is its starting point, with the edits made."""
    batches = Batch.objects.filter(fork=fork).order_by("pk").values_list("rows", flat=True)
    return StoredRows.merged(map(StoredRows.unpack, batches)) if batches else None


def start_rows(fork: Fork) -> StoredRows:
    return StoredRows.unpack(Origin.objects.values_list("start", flat=True).get(fork=fork))


class Sandbox:
    name = config.SANDBOX_SOURCE
    config = None

    def __init__(self, fork_id: str) -> None:
        self.fork = Fork.find(fork_id)
        no_fork: str | None = f"Its source, {self.fork.source}, is not configured."
        if self.fork.source in config.sources():
            no_fork = store_named(self.fork.source).capabilities.fork
        self.capabilities = Capabilities(fork=no_fork, repair="A fork is not production.")

    @contextmanager
    def read(self) -> Iterator[Reader]:
        decoder, rows = Decoder(config.aes_key()), written_rows(self.fork) or start_rows(self.fork)
        yield Reader(MemoryRows(self.fork.pk, cast(Layout, self.fork.layout), rows, decoder), decoder)
