"""Works out what was wrong with a thread, also where the doctor no longer finds it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from agentdebug.core.errors import NotFound
from agentdebug.sdk import holds
from checkpoints.doctor import effects
from checkpoints.doctor.case import Case
from checkpoints.sources.stores import Store
from ledger import operations
from ledger.models import Settlement


def of_incident(store: Store, case: Case, settled: Iterable[Settlement], seen: list[Any]) -> list[dict[str, Any]]:
    """Returns the findings that settlements removed, and then the others among those that were `seen`."""
    earlier = {finding["evidence"][0]: finding for finding in _settled(store, case, settled)}
    again = [(finding["check"], finding["evidence"]) for finding in earlier.values()]
    return [*earlier.values(), *(finding for finding in seen if (finding["check"], finding["evidence"]) not in again)]


def _settled(store: Store, case: Case, settled: Iterable[Settlement]) -> Iterator[dict[str, Any]]:
    for settlement in settled:
        with suppress(NotFound):
            if held := settlement.outcome in holds.DECISIONS:
                call: Any = operations.find_hold(store.config, settlement.operation_id)
            else:
                call = operations.find(store.config, settlement.operation_id)[0]
            step = case.steps.get(call.checkpoint_id or "", case.head)
            finding = effects.open_call("held" if held else "unknown", call.id, call.tool, call.node, step.header.ref)
            yield {**finding.as_json(), "step": step.header.step}
