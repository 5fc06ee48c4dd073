"""Runs a copy of a thread until it ends, fails, or needs something from the operator."""

import difflib
import gc
from typing import Any

from crewai.tools.base_tool import BaseTool
from crewai.utilities.string_utils import sanitize_tool_name

from ..common.tracebacks import own_traceback, reason_of
from ..errors import Refusal
from ..protocol import received
from ..protocol.crewai_rows import Mark
from ..protocol.results import ForkResult, ForkStop
from ..sandbox import files, origins
from ..wire import Wire
from . import reports, staging
from .answers import Answerer
from .entries import makes_moment
from .experiments import AT_ONCE, ONE_STEP
from .journal import marked
from .loading import Loaded, load
from .runs import Misfit, Stop
from .threads import Thread


def fork(job: received.Fork, wire: Wire) -> ForkResult:
    start, thread = Thread.of(job["start"]), Thread.of(job["rows"] or job["start"])
    loaded, is_new = load(job, thread), not job["rows"]
    own = thread.events[len(start.events) :]
    step = start.run["step"] + sum(makes_moment(event, thread.progress.flow) for event in own)
    try:
        kind: Mark = {"kind": "update" if is_new and job["as_node"] else "fork"}
        kind["metadata"] = job.get("metadata", {})
        mark = staging.edit(loaded, thread, kind, job["edits"] if is_new else (), job["as_node"] if is_new else "")
    except Misfit as misfit:
        if not job["replay"]:
            raise
        wire.send({"type": "rows", "rows": job["start"]})
        found = reports.finding("diverged", step + 1, "today's code does not fit", str(misfit))
        return _result(loaded, {"outcome": "paused", "asks": []}, [found])
    experiment = Answerer(loaded, thread, job, wire, step)
    experiment.prepare()
    if is_new:
        _check_names(job, loaded, experiment)
        wire.send({"type": "rows", "rows": job["start"]})
    experiment.journal.add(marked(mark))
    stop: ForkStop = {"outcome": "paused", "asks": []} if job["until"] == AT_ONCE else _run(experiment, job)
    if unknown := experiment.changes.unknown:
        names = reports.listed(unknown)
        text = f"{names} changed after the thread ran, and there is no base that has the older form."
        text += " So a changed tool or method would not show."
        experiment.findings.append(
            reports.finding("unknown", None, f"{names} changed, with no base to compare with", text)
        )
    return _result(loaded, stop, experiment.findings)


def _result(loaded: Loaded, stop: ForkStop, findings: list[Any]) -> ForkResult:
    used = sorted(origins.imported_files() | files.opened)
    return {"graph": loaded.reference, "nodes": loaded.nodes, **stop, "findings": findings, "files": used, "code": {}}


def _run(experiment: Answerer, job: received.Fork) -> ForkStop:
    try:
        experiment.kick_off()
    except Stop:
        pass
    except Refusal:
        raise
    except Exception as error:
        if not experiment.stopped:
            experiment.journal.flush()
            why = (
                f"ValidationError: {reason_of(error)}"
                if hasattr(error, "errors")
                else f"{type(error).__name__}: {error}"
            )
            return {"outcome": "failed", "asks": [], "error": why, "traceback": own_traceback(error)}
    if experiment.stopped and not (experiment.stopped == "interrupted" and experiment.progress.flow):
        experiment.journal.add(marked({"kind": "stop", "due": experiment.due, "unsent": sorted(experiment.unsent)}))
    return {"outcome": experiment.stopped or "finished", "asks": experiment.asks, "error": experiment.problem}


def _check_names(job: received.Fork, loaded: Loaded, experiment: Answerer) -> None:
    if job["until"] not in ("", AT_ONCE, ONE_STEP, *loaded.nodes):
        kind = "flow has no method" if loaded.is_flow else "crew has no task"
        raise Refusal(f"The {kind} {job['until']!r} to pause before. It has: {', '.join(loaded.nodes)}.")
    if not (faked := set(job.get("own_fakes", ()))):
        return
    known = {entry.name for entry in experiment.recording.entries if entry.kind == "tool"}
    known |= {item.name for item in gc.get_objects() if BaseTool in type(item).__mro__ and "name" in vars(item)}
    known |= {name for kind in _subclasses(BaseTool) if isinstance(name := kind.model_fields["name"].default, str)}
    known |= set(map(sanitize_tool_name, known))
    for name in sorted(faked - known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise Refusal(f"The agent has no tool {name!r}, so there is nothing to fake.{hint}")


def _subclasses(kind: Any) -> list[Any]:
    return [found for inner in kind.__subclasses__() for found in (inner, *_subclasses(inner))]
