"""Works out the values of DeltaChannels with the graph's own reducers."""

import time

from ..graphs.edits import NULL_TASK, Editor
from ..graphs.loader import Agent
from ..graphs.ownership import must_be_the_threads_own
from ..graphs.saver import RowSaver
from ..protocol import received
from ..protocol.results import RebuildResult
from ..protocol.rows import Packed, packed

# For the checkpoints after the first, which nobody has asked for yet.
_SPARE_SECONDS, _SPARE_BYTES = 1.0, 8 * 2**20


def rebuild(job: received.Rebuild) -> RebuildResult:
    agent = Agent(job)
    must_be_the_threads_own(agent, job)
    values: dict[str, dict[str, Packed]] = {}
    started, size = time.monotonic(), 0
    for checkpoint_id in job["wanted"]:
        # LangGraph would fold in what a Command has left on the checkpoint, which is shown as a pending write.
        writes = [w for w in job["rows"]["writes"] if (w["checkpoint_id"], w["task_id"]) != (checkpoint_id, NULL_TASK)]
        saver = RowSaver(job, {**job["rows"], "writes": writes}, agent.serde)
        config = agent.config(job["thread_id"])
        editor = Editor(agent.on(saver), saver, config, job["ns"], checkpoint_id, through_tools=True)
        deltas = {name: value for name, value in editor.values().items() if editor.is_delta(name)}
        dumped = {name: agent.serde.dumps_typed(value) for name, value in deltas.items()}
        values[checkpoint_id] = {name: packed(stored) for name, stored in dumped.items()}
        size += sum(len(data) for _, data in dumped.values())
        if size > _SPARE_BYTES or time.monotonic() > started + _SPARE_SECONDS:
            break
    homes = {name: getattr(editor.graph.channels[name].reducer, "__module__", "") for name in deltas}
    return {"values": values, "of_deepagents": [name for name, home in homes.items() if home.startswith("deepagents.")]}
