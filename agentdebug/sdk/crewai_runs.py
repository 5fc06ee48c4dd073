"""Works out from which CrewAI run a call is made. The SDK reads CrewAI's state only here."""

import os
import sys
from typing import Any

from .tables import Site

THREAD = "AGENTDEBUG_THREAD"


def is_resumed() -> bool:
    """Returns whether agentdebug runs this process, and may be going over what an earlier run has begun."""
    return THREAD in os.environ


def current_site() -> "Site | None":
    """Returns the thread and the method or task that is calling, or None outside a run of CrewAI."""
    bus = getattr(sys.modules.get("crewai.events.event_bus"), "crewai_event_bus", None)
    state = getattr(bus, "runtime_state", None)
    if state is None:
        return None
    events = [node.event for node in state.event_record.all_nodes()]
    runs = [event for event in events if event.type in ("flow_started", "crew_kickoff_started")]
    outermost = next((event for event in reversed(runs) if not event.parent_event_id), None)
    roots = [entity for entity in state.root if not getattr(entity, "is_crewai_internal", False)]
    if not (roots and sys.modules["crewai.events.event_context"].get_current_parent_id()):
        return None  # CrewAI keeps the state of a run that is over
    flow = getattr(outermost, "flow_name", None)
    starts = [e for e in events if e.type == "method_execution_started" and getattr(e, "flow_name", None) == flow]
    # CrewAI's own fork gives a flow a new id, and the thread keeps the first.
    thread_id = os.environ.get(THREAD) or next((_id_in(event.state) for event in starts), None)
    thread_id = thread_id or next((str(root.id) for root in roots if root.entity_type != "flow"), None)
    return Site(thread_id, None, _unit(starts or [event for event in events if event.type == "task_started"]))


def _id_in(state: Any) -> "str | None":
    found = state.get("id") if isinstance(state, dict) else getattr(state, "id", None)
    return found and str(found)


def _unit(starts: list[Any]) -> "str | None":
    """Returns the name of the method or the task whose scope the calling code is in."""
    scopes = {id_ for id_, _ in sys.modules["crewai.events.event_context"]._event_id_stack.get()}
    start = next((event for event in starts if event.event_id in scopes), None)
    return start and str(getattr(start, "method_name", None) or start.task_name)[:200]
