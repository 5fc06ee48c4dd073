"""Checks for work that was under way and will never be finished."""

from collections.abc import Iterator
from itertools import islice, takewhile

from checkpoints.doctor.case import Case, named
from checkpoints.doctor.findings import Finding
from checkpoints.history.due_tasks import join_sources
from checkpoints.history.queries.summaries import question_line
from checkpoints.history.steps import Step, Task
from checkpoints.history.values import Value, form_of, same


def _questions(case: Case, tasks: list[Task]) -> list[str]:
    return [case.shown(question.value, render=question_line) for task in tasks for question in task.questions]


def abandoned_questions(case: Case) -> Iterator[Finding]:
    """Finds questions that were dropped because new input arrived before their answer."""
    for position, (step, child) in enumerate(case.moves()):
        for task in step.tasks if child.header.source == "input" else ():
            if task.planned and task.state == "waiting" and not _answered_by_message(case, task, position + 1):
                later = (q.value for after in case.lineage[position + 1 :] for t in after.tasks for q in t.questions)
                again = any(same(task.questions[0].value, value) for value in later)
                yield Finding(
                    "abandoned-question",
                    "note" if again else "problem",
                    step.header.ref,
                    f"`{task.name}` was waiting for an answer when new input arrived, which dropped the question."
                    + (" It was asked again later." if again else ""),
                    "Have the application answer or refuse open questions before it sends new input.",
                    task.name,
                    _questions(case, [task]),
                )


def _answered_by_message(case: Case, asking: Task, position: int) -> bool:
    """Tells whether the input at this place in the lineage was the user's answer, as in a form that reads messages.

    The next run then gets past the node without a resume, or asks the next question. A question about a tool call
    cannot be answered that way.
    """
    run = [
        case.lineage[position],
        *takewhile(lambda s: s.header.source != "input", islice(case.lineage, position + 1, None)),
    ]
    transcript, began = case.transcripts[0], run[0].id
    if not any(arrival.from_user and arrival.step.header.parent_id == began for arrival in transcript.arrivals):
        return False
    made = (exchange for exchange in transcript.exchanges if exchange.asked.step.id < began)
    if any(not exchange.results or exchange.results[0].step.id > began for exchange in made):
        return False
    tasks = [task for step in run[1:] for task in step.tasks]
    questions = [question.value for task in tasks for question in task.questions]
    if any(same(asking.questions[0].value, question) for question in questions):
        return False
    return bool(questions) or any(task.name == asking.name and task.state == "finished" for task in tasks)


def dead_joins(case: Case) -> Iterator[Finding]:
    """Finds joins that still wait for a node, in a thread that looks finished."""
    fed = any(write.channel.startswith("join:") for step in case.lineage for t in step.tasks for write in t.output)
    unrecorded = not any(task.output for step in case.lineage for task in step.tasks)
    if case.status != "done" or not (fed or unrecorded or case.head.header.source == "update"):
        return
    ref = case.head.header.ref
    for channel, blob in case.reader.outlines([ref])[ref].cells.items():
        value: Value = case.reader.decoder.value(blob) if channel.startswith("join:") else None
        if type(value) is list and len(value) == 2 and type(value[1]) is bool:
            value = value[0]
        arrived = value["$set"] if form_of(value) == "$set" else value
        if type(arrived) is list and arrived and (missing := join_sources(channel) - set(map(str, arrived))):
            node = channel.rpartition(":")[2]
            yield Finding(
                "dead-join",
                "problem",
                ref,
                f"The thread looks finished, but `{node}` never ran: its join still waits for"
                f" {named(sorted(missing))}.",
                f"Repair the thread as {named(sorted(missing))}, or change the graph so the join need not wait for it.",
                node,
                [f"arrived: {', '.join(map(str, arrived))}"],
                facts={"missing": sorted(missing)},
            )


def edits(case: Case) -> Iterator[Finding]:
    """Finds edits with `update_state` that discarded a finished task's result, or that left nothing to run."""
    for step, child in case.moves():
        # An edit of an older step is a deliberate branch, and leaves the first one whole.
        if child.header.source == "update" and not any(c.header.source == "loop" for c in case.root.children[step.id]):
            yield from _lost_results(case, step, child)

    before = next((step for step in reversed(case.lineage) if step.header.source != "update" or step.next), None)
    if case.status != "done" or before is None or before is case.head:
        return
    cut = [task for task in before.tasks if task.planned and task.state in ("waiting", "failed", "due")]
    if cut and not any(child.header.source == "loop" for child in case.root.children[before.id]):
        names = [task.name for task in cut]
        asked = " Its question was never answered." if any(task.questions for task in cut) else ""
        yield Finding(
            "edit-ended-thread",
            "problem",
            case.head.header.ref,
            f"An edit left nothing to run, although {named(names)} had not finished.{asked}",
            "Repair the thread as a node that routes there. A resume does nothing as it is.",
            names[0],
            _questions(case, cut),
            facts={"before": before.id},
        )


def _lost_results(case: Case, step: Step, edit: Step) -> Iterator[Finding]:
    carried = {(t.name, t.send_index) for t in edit.tasks if t.output and "agentdebug_repair" in edit.header.metadata}
    finished = [t for t in step.tasks if t.planned and t.state == "finished" and (t.name, t.send_index) not in carried]
    if not finished or all(task.state == "finished" for task in step.tasks):
        return
    changed = {
        change.path[0] for change in case.reader.states.between(step.header.ref, edit.header.ref).changes if change.path
    }
    for task in finished:
        outputs = case.outputs(task)
        if outputs and not outputs.keys() & changed:
            rerun = task.name in edit.next
            yield Finding(
                "edit-lost-result",
                "problem",
                edit.header.ref,
                f"An edit discarded the result of `{task.name}`, which had finished beside a sibling"
                + (", so it runs a second time." if rerun else "."),
                "Check whether its side effect was repeated, and write its result back if it is missing.",
                task.name,
                [f"{key} = {case.shown(value, (key,))}" for key, value in outputs.items()],
                facts={"before": step.id},
            )


CHECKS = [abandoned_questions, dead_joins, edits]
