"""Lets forks be read as one more source, named `sandbox`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from agentdebug import config
from agentdebug.access.places import Place
from checkpoints.forks.comparison import Comparison
from checkpoints.forks.inputs.jobs import Copied, reader_of
from checkpoints.forks.models import Batch, Fork, Origin
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import EDITED, StoredRows
from checkpoints.sources.base.protocols import Capabilities
from checkpoints.threads.registry import source_of, store_named

_PATHS_NAMED = 20
_NOT_PRODUCTION = "A fork is not production."


def written_rows(fork: Fork) -> StoredRows | None:
    """Returns the fork's rows, or None until it has started. The first batch is its start, with the edits made."""
    batches = Batch.objects.filter(fork=fork).order_by("pk").values_list("rows", flat=True)
    return StoredRows.merged(map(StoredRows.unpack, batches)) if batches else None


def _with_edits_named(fork: Fork, rows: StoredRows) -> StoredRows:
    """Notes the edited paths in the start's metadata. The edits were made in place, so no write tells of them."""
    for row in rows.checkpoints if fork.edits else ():
        if (row.ns, row.id) == (fork.ns, fork.checkpoint_id):
            metadata = json.loads(row.metadata)
            paths = [*metadata.get(EDITED, ()), *(edit["path"] for edit in fork.edits)]
            row.metadata = json.dumps({**metadata, EDITED: paths[-_PATHS_NAMED:]})
    return rows


def start_rows(fork: Fork) -> StoredRows:
    return StoredRows.unpack(Origin.objects.values_list("start", flat=True).get(fork=fork))


def copied_job(fork: Fork) -> Copied:
    job: Copied = json.loads(bytes(Origin.objects.values_list("job", flat=True).get(fork=fork)))
    return job


def place_of(fork_id: str) -> Place:
    return Fork.find(fork_id).place


class Sandbox:
    name = config.SANDBOX_SOURCE
    config = None

    def __init__(self, fork_id: str) -> None:
        self.fork = Fork.find(fork_id)
        no_fork: str | None = f"Its source, {self.fork.source}, is not configured."
        if self.fork.source in config.sources():
            no_fork = store_named(self.fork.source).capabilities.fork
        self.capabilities = Capabilities(
            fork=no_fork, repair=_NOT_PRODUCTION, edit=_NOT_PRODUCTION, resume=_NOT_PRODUCTION
        )

    @contextmanager
    def read(self) -> Iterator[Reader]:
        rows = written_rows(self.fork)
        yield self.reader_of(_with_edits_named(self.fork, rows) if rows else start_rows(self.fork))

    def reader_of(self, rows: StoredRows) -> Reader:
        fork = self.fork
        notes = {fork.checkpoint_id: {EDITED: [edit["path"] for edit in fork.edits[-_PATHS_NAMED:]]}}
        source = config.sources().get(fork.source)
        return reader_of(fork.pk, fork.layout, rows, source, fork.graph, notes if fork.edits else None)


@contextmanager
def compared(fork: Fork) -> Iterator[Comparison]:
    name, thread_id = fork.copied_from
    with Sandbox(fork.pk).read() as ours, source_of(name, thread_id).read() as theirs:
        yield Comparison(ours, fork.pk, theirs, thread_id, copied_job(fork))
