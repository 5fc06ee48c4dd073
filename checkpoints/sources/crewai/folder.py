"""Reads the files that CrewAI's `CheckpointConfig(location)` writes, named `{branch}/{id}_p-{parent}.json`."""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.event_logs import Chronicles, EventLogAdapter
from checkpoints.sources.base.folders import File, json_files, skipped_in
from checkpoints.sources.base.skipped import Skipped
from checkpoints.sources.crewai.checkpoints import CAPABILITIES, CheckpointThreads, CrewaiCheckpoint

_NAME = re.compile(r"(\d{8}T\d{6}_[0-9a-f]+)(?:_p-(.+))?\.(?i:json)")


def id_of(file: File) -> str | None:
    """Returns the id that CrewAI gave a checkpoint, or None if the file has been renamed."""
    named = _NAME.fullmatch(file.name)
    return named[1] if named else None


def _is_checkpoint(file: File) -> bool:
    return bool(_NAME.fullmatch(file.name)) or b'"crewai_version"' in file.opening()[:100]


class FolderThreads(CheckpointThreads):
    def listed(self) -> dict[Hashable, tuple[CrewaiCheckpoint, Hashable]]:
        found: dict[Hashable, tuple[CrewaiCheckpoint, Hashable]] = {}
        for file in filter(_is_checkpoint, json_files(self.path)):
            location, named = os.path.dirname(os.path.dirname(file.path)), _NAME.fullmatch(file.name)
            found[location, named[1] if named else file.path] = file, (location, named and named[2])
        return found


class CrewaiFolder(EventLogAdapter):
    title = "CrewAI checkpoints"
    capabilities = CAPABILITIES

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        return not tables and any(map(_is_checkpoint, json_files(path)))

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Chronicles]:
        yield FolderThreads(decoder, self.path)

    def skipped(self, deadline: float) -> list[Skipped]:
        return skipped_in(self.path, {file.path for file in filter(_is_checkpoint, json_files(self.path))})
