"""Turns what a person asks for into a repair, and queues its rehearsal."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import deny, require
from agentdebug.approvals import review
from agentdebug.core.errors import BadInput, Conflict
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import Project, load_project
from agentdebug.masking import mask, mask_text
from agentdebug.runs.queue import enqueue
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.fixes import Fix, fixes
from checkpoints.forks.models import Fork
from checkpoints.forks.visibility import fork_for
from checkpoints.history.diffs import Change
from checkpoints.history.paths import parse_path
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.ids import id_after
from checkpoints.history.storage.rows import Ref
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import Value, mapping
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Batch, Repair, RepairState
from checkpoints.production.repairs import policy, workflows
from checkpoints.production.repairs.preview import label_of_task
from checkpoints.sources.base.logs import log_of, repair_id
from checkpoints.sources.stores import Store
from checkpoints.threads import edits
from ledger import operations


@dataclass
class Request:
    """This is what a person asks for. The edits of a `fix`, `fork` or `migration` come before those that were typed."""

    values: Mapping[str, Value] = field(default_factory=dict)
    insert: Mapping[str, Value] = field(default_factory=dict)
    remove: Sequence[str] = ()
    as_node: str = ""
    goto: Sequence[str] = ()
    at: str = ""  # an earlier checkpoint, or one inside the subgraph that is under way
    inward: bool = False  # in place of `at`: go into the subgraph that is under way, if there is one
    fix: str = ""  # a fix's id, or the name of a check that has just one
    fork: str = ""
    migration: str = ""
    signal: Mapping[str, Value] | None = None  # for a Temporal workflow: its name and its value
    changes: Sequence[Change] = ()  # worked out here, and so never masked
    origin: str = ""


def fixes_for(store: Store, case: Case) -> list[Fix]:
    recorded = operations.of_thread(store.config, case.thread_id) or ()
    confirmed = [op for op in recorded if op.state == "confirmed"]
    results = {op.id: (op.tool, json.loads(op.result or "null", object_pairs_hook=mapping)) for op in confirmed}
    return fixes(case, diagnose(case), results)


def propose(
    source: str,
    thread_id: str,
    values: Mapping[str, Value],
    reason: str,
    *,
    as_node: str = "",
    head: str = "",
    by: User,
    batch: Batch | None = None,
    undoes: Repair | None = None,
    **more: Any,
) -> Repair:
    """Checks the request, stores the repair and queues its rehearsal. `more` takes the other fields of a `Request`."""
    require(by, "operator", "propose a repair", Place(source, thread_id))
    store = source_writes.writable(source)
    review.require_reason(reason)
    project = load_project(store.config)
    request = Request(values, as_node=as_node, **more)
    with store.read() as reader:
        root = interventions.head_of(reader, thread_id, head)
        case = interventions.case_of(store, reader, thread_id)
        _fill_in(request, store, case, project, by)
        base = reader.step(reader.locate(thread_id, request.at)) if request.at else root
        base = _under_way(reader, base, request.as_node) if request.inward else base
        resets = _as_reset_or_signal(request, reader, root)
        base = workflows.reset_point(reader, base) if resets else base
        request.as_node, send_index = _task_named(request.as_node, base)
        replaced = _replaced(reader, root, base, request.as_node, send_index)
        state = reader.states.at(base.header.ref)
        if reader.rows.layout == workflows.LAYOUT:
            workflows.preflight(store, reader, thread_id, base.id if resets else "")
        made = edits.edits_for(
            state, request.values, first=request.changes, insert=request.insert, remove=request.remove
        )
        if reader.rows.layout == workflows.LAYOUT and made:
            workflows.must_be_one_signal(made, root, base, len(state.channels.get("signals", ())))
        checkpoint_id = _id_after(reader, replaced)
        about = {**interventions.as_seen(case), "layout": reader.rows.layout}
    decided = sorted({str(parse_path(path)[0]) for path in request.values})
    overrules = any(write.channel in decided for task in base.tasks for write in task.output)
    if not (made or overrules or request.as_node or request.migration or resets or base.id != replaced.id):
        raise BadInput(
            "That changes nothing: the thread already has those values." if values else "Give a value to set."
        )
    if objection := policy.objection(source, edits.as_changes(made)):
        deny(by, "propose a repair of a forbidden path", objection, Place(source, thread_id))
    with transaction.atomic():
        repair = Repair.objects.create(
            source=source,
            thread_id=thread_id,
            state=RepairState.REHEARSING,
            created_by=by,
            reason=mask_text(reason.strip()),
            store=source_writes.store_key(store),
            ns=base.header.ref.ns,
            inner_head_id=replaced.id if base.header.ref.ns else "",
            rewind_to=base.id if resets or base.id != replaced.id else "",
            checkpoint_id=checkpoint_id,
            edits=made,
            decided=decided,
            as_node=request.as_node,
            send_index=send_index,
            goto=list(request.goto),
            migration=request.migration,
            origin=mask_text(request.origin),
            batch=batch,
            undoes=undoes,
            **about,
        )
        what = {name: getattr(repair, name) for name in ("reason", "origin", "as_node", "rewind_to", "migration")}
        repair.audit(by, "requested", paths=[edit["label"] for edit in made][:50], **what)
        enqueue(
            "stage",
            repair.pk,
            key_of("stage", str(repair.pk)),
            "This repair is being rehearsed already.",
            repair.source,
        )
    return repair


def _fill_in(request: Request, store: Store, case: Case, project: Project, by: User) -> None:
    """Adds to the request what its fix, fork or migration stands for."""
    if sum(map(bool, (request.fix, request.fork, request.migration))) > 1:
        raise BadInput("Give one of fix, fork and migration, not several.")
    if request.fix:
        fix = _chosen(fixes_for(store, case), request.fix)
        if fix.needs and not request.values:
            raise BadInput(fix.needs)
        request.changes, request.at, request.origin = fix.changes, fix.at, f"the finding {fix.check}"
        request.as_node = request.as_node or fix.as_node
    elif request.fork:
        fork = fork_of(request.fork, store.name, case.thread_id, by)
        if fork.parent_id:
            raise BadInput("That fork was made from another fork, so its edits are not about any step of the thread.")
        request.changes = edits.as_changes(fork.edits)
        request.at, request.as_node, request.origin = fork.checkpoint_id, request.as_node or fork.as_node, fork.pk
    elif request.migration:
        if request.values or request.insert or request.remove:
            raise BadInput("A migration makes all of a repair's edits. Give it no values to set.")
        check_migration(project, request.migration)
        request.origin = "a migration"
    if request.goto and not request.as_node:
        raise BadInput("goto needs as_node. Name the node that would have gone there.")


def _as_reset_or_signal(request: Request, reader: Reader, head: Step) -> bool:
    """Turns a request's `signal` into an edit, and tells whether the request is for a reset of a workflow."""
    if reader.rows.layout != workflows.LAYOUT:
        if request.signal is not None:
            raise BadInput("Only a Temporal workflow takes a signal. To answer a question, propose a resume.")
        return False
    if request.signal is not None:
        signals = reader.stored_states.at(head.header.ref, ["signals"]).channels.get("signals", [])
        request.values = {**request.values, "signals": [*mask(signals, ["signals"]), dict(request.signal)]}
    is_edit = request.values or request.changes or request.insert or request.remove
    if request.as_node or request.migration or not (is_edit or request.at):
        raise BadInput(f"{workflows.ONLY} Give the step as `at`, or give a `signal`.")
    return not is_edit


def fork_of(fork_id: str, source: str, thread_id: str, by: User) -> Fork:
    fork = fork_for(by, fork_id)
    if (fork.source, fork.thread_id) != (source, thread_id):
        raise BadInput(f"{fork.pk} is a fork of another thread. Choose a fork of this one.")
    return fork


def _chosen(offered: list[Fix], wanted: str) -> Fix:
    found = [fix for fix in offered if wanted in (fix.id, fix.check)]
    if len(found) > 1:
        raise Conflict(f"The finding {wanted} has {len(found)} fixes here, and a person has to choose.")
    if not found:
        raise Conflict(f"The thread has no fix {wanted!r} now. Look at its findings again.")
    return found[0]


def check_migration(project: Project, reference: str) -> None:
    """Raises `BadInput` unless the reference names a function in a file of the project."""
    target, _, name = reference.rpartition(":")
    file = (project.folder / target).resolve() if "\0" not in target and len(target) < 250 else project.folder
    if not (
        name.isidentifier()
        and target.endswith(".py")
        and file.is_relative_to(project.folder.resolve())
        and file.is_file()
    ):
        raise BadInput("Name the migration as a function in a file of the project, such as ./migrations.py:to_v2.")


def _under_way(reader: Reader, step: Step, as_node: str) -> Step:
    """Returns the head of the innermost subgraph that is under way, but stops at a step where `as_node` is due."""
    thread_id = step.header.ref.thread_id
    subgraphs = Subgraphs(reader, thread_id)
    while not any(as_node in (task.name, label_of_task(task)) for task in step.tasks):
        heads = [head for head in subgraphs.live(step) if head.status != "done"]
        deeper = {inner.header.ref for head in heads for inner in subgraphs.live(head)}
        heads = [head for head in heads if head.header.ref not in deeper]
        if len(heads) > 1:
            raise Conflict(f"The thread is part-way through {len(heads)} subgraphs at once. Repair each by itself.")
        if not heads:
            break
        step = heads[0]
    return step


def _task_named(as_node: str, base: Step) -> tuple[str, int | None]:
    """Splits a name such as `tools[1]` into the node, and the index of one of the tasks that were sent to it."""
    if not (found := re.fullmatch(r"(.+)\[(\d{1,9})\]", as_node)):
        return as_node, None
    if not any((task.name, task.send_index) == (found[1], int(found[2])) for task in base.tasks):
        raise BadInput(f"This step has no task {as_node}. Its tasks are: {', '.join(map(label_of_task, base.tasks))}.")
    return found[1], int(found[2])


def _replaced(reader: Reader, root: Step, base: Step, as_node: str, send_index: int | None) -> Step:
    """Returns the checkpoint whose place the repair takes. Raises `Conflict` where no sound repair can take it."""
    thread_id, ns = root.header.ref.thread_id, base.header.ref.ns
    subgraphs = Subgraphs(reader, thread_id)
    if ns and ns not in [*(step.header.ref.ns for step in subgraphs.live(root)), *subgraphs.lasting]:
        raise Conflict(
            "That step is in a run of the subgraph that has ended or was abandoned, so the thread would never read it."
            " Choose the step in the run that is under way, or rewind the thread to before the subgraph."
        )
    replaced = reader.head(thread_id, ns) if ns else root
    if replaced.id >= _id_after(reader, replaced):
        raise Conflict("This thread's checkpoint ids are not LangGraph's own, so a new one would not become its head.")
    runs_again = base.id != replaced.id and was_completed(reader, base.header.ref)
    for task in () if runs_again else base.tasks:
        stood_in_for = task.name == as_node and send_index in (None, task.send_index)
        for inner in () if stood_in_for else subgraphs.live(Step(base.header, [task]))[:1]:
            raise Conflict(
                f"The thread is part-way through the subgraph {label_of_task(task)!r}. A new checkpoint would start it"
                f" again and repeat its effects. Repair it inside the subgraph, at {inner.id}, or set the state as"
                f" {label_of_task(task)!r} to skip the rest of it."
            )
    return replaced


def _id_after(reader: Reader, step: Step) -> str:
    return repair_id(step.id) if log_of(reader.rows, step.header.ref.thread_id) else id_after(step.id)


def was_completed(reader: Reader, ref: Ref) -> bool:
    """Tells whether the step ran to its end. A rewind runs such a step again, and keeps the work of any other."""
    children = [
        ref._replace(id=id_) for id_, parent in reader.rows.links(ref.thread_id, ref.ns).items() if parent == ref.id
    ]
    return any(header.source == "loop" for header in reader.rows.headers(children))
