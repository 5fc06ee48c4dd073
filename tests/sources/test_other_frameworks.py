"""CrewAI's and Temporal's files under the contract of every source. The live server is in its own file."""

import shutil

import pytest

from tests.sources.contract import Contract, Sample
from tests.support.stores import FIXTURES
from tests.support.temporal import INCIDENTS, REFUNDS, statuses_in

QUICK = {
    "crewai/flow-checkpoints": {"order-17": "pending"},
    "temporal/refunds/timeout.json": {"order-timeout": "failed"},
}
OTHERS = {
    "crewai/crew-checkpoints": {"9daf77d2-b9b0-458a-8cb5-45733d261a5a": "done"},
    "crewai/checkpoints.db": {"order-6": "failed"},
    "crewai/incidents/approvals.db": {"order-4": "interrupted", "mail-sent": "pending", "mail-crashed": "pending"},
    "crewai/incidents/killed": {"order-5": "pending"},
    "temporal/refunds": statuses_in(REFUNDS),
    "temporal/incidents": statuses_in(INCIDENTS),
}


class TestFiles(Contract):
    @pytest.fixture(params=[*QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)])
    def sample(self, request, tmp_path):
        original = FIXTURES / request.param
        copy = (shutil.copytree if original.is_dir() else shutil.copy)(original, tmp_path / original.name)
        return Sample(copy, (QUICK | OTHERS)[request.param])
