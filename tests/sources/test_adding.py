"""The adapter in the manual passes the contract."""

import json
import re
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import pytest

from checkpoints.sources import kinds
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.json_states import Moment, Transcripts
from checkpoints.sources.base.protocols import Capabilities
from tests.sources.contract import Contract, Sample


class TestNotebook(Contract):
    @pytest.fixture
    def sample(self, tmp_path, monkeypatch):
        given = (Adapter, Capabilities, Moment, Transcripts, datetime, json, nullcontext)
        names = {part.__name__: part for part in given}
        manual = (Path(__file__).parents[2] / "docs/sources.md").read_text()
        exec(re.search(r"```python\n(class Notebook.*?)```", manual, re.DOTALL)[1], names)
        monkeypatch.setattr(kinds, "ADAPTERS", (*kinds.ADAPTERS, names["Notebook"]))
        file = tmp_path / "agent.notebook"
        file.write_text(json.dumps({"t": [{"at": f"2026-01-0{n}T00:00:00+00:00", "n": n} for n in (1, 2, 3)]}))
        return Sample(file, {"t": "done"})
