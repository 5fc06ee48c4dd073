"""Runs three refunds, and saves their checkpoints in `.checkpoints`. The second fails after it has paid."""

import threading

from crewai.events.event_bus import crewai_event_bus
from crewai.state.checkpoint_config import CheckpointConfig
from refunds import HERE, RefundFlow

CLAIMS = {"A-1": "ana@example.com", "A-2": "ben.example.com", "A-3": "cho@example.com"}
EVENTS = ["method_execution_finished", "method_execution_failed", "flow_finished"]
emit = crewai_event_bus.emit


def emit_and_wait(source, event):
    """Waits for each checkpoint. With a model this fast, CrewAI would write it while the next step changes it."""
    handled = emit(source, event)
    if handled and not threading.current_thread().name.startswith("CrewAI"):
        handled.result()
    return handled


if __name__ == "__main__":
    crewai_event_bus.emit = emit_and_wait
    for order, email in CLAIMS.items():
        flow = RefundFlow(checkpoint=CheckpointConfig(location=str(HERE / ".checkpoints"), on_events=EVENTS))
        try:
            flow.kickoff({"id": order, "order": order, "email": email})
        except ValueError as error:
            print(f"{order} failed: {error}")
