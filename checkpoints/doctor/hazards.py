"""Checks for what would go wrong when a thread is resumed, or may have gone wrong when it was."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import calls_of, messages_in, text_of
from checkpoints.history.queries.summaries import call_line, question_line
from checkpoints.history.steps import RESUME


def stale_answers(case: Case) -> Iterator[Finding]:
    """Finds a stored answer to an earlier question, which a plain resume would give to the present one."""
    waiting = [task for task in case.head.tasks if task.planned and task.state == "waiting"]
    for write in case.head.loose_writes if waiting else ():
        if write.channel == RESUME:
            at, node = case.innermost(case.head, waiting[0])
            answer = case.shown(case.reader.decoder.value(write.blob))
            yield Finding(
                "stale-answer",
                "problem",
                at,
                f"The answer {answer} to an earlier question is still stored. A plain resume would give it"
                f" to the question that `{node}` is asking now.",
                "Answer by interrupt id. Do not resume with None.",
                node,
                [case.shown(question.value, render=question_line) for question in waiting[0].questions],
                group=f"An old answer is still stored, and a plain resume would give it to the question of `{node}`.",
            )


def shared_interrupts(case: Case) -> Iterator[Finding]:
    """Finds tasks that hold several tool calls and asked a question.

    Such calls run again together, and take the task's answers in whatever order they ask.
    """
    advice = "Give each call a task of its own, with Send. Until then, check which call gets each answer."
    for step in case.lineage:
        for task in step.tasks:
            if not task.questions or task.send_index is not None:
                continue
            asked = [f"stored question: {case.shown(q.value, render=question_line)}" for q in task.questions]
            written = [m for key, value in case.outputs(task).items() for m in messages_in(key, value) or ()]
            results = [message for message in written if message["$message"] == "tool"]
            if len(results) > 1 and "tool" in task.name.lower():
                message = (
                    f"`{task.name}` ran {len(results)} tool calls in one task that asked for approval, so an answer"
                    " may have reached the wrong call. The store keeps only one of the questions."
                )
                outcomes = [f"{result.get('name')}: {case.said(text_of(result))}" for result in results]
                yield Finding("shared-interrupt", "note", step.header.ref, message, advice, task.name, asked + outcomes)
            elif step is case.head and task.state == "waiting" and "tool" in task.name.lower():
                calls = [call for messages in case.conversations.values() for call in calls_of(messages[-1])]
                if len(calls) > 1:
                    message = (
                        f"`{task.name}` holds {len(calls)} tool calls in one task. All of them run again on resume,"
                        " and the answer goes to whichever asks first."
                    )
                    listed = [case.shown(call, render=call_line) for call in calls]
                    yield Finding(
                        "shared-interrupt", "note", step.header.ref, message, advice, task.name, asked + listed
                    )


def reruns(case: Case) -> Iterator[Finding]:
    """Notes the last node that asked a question, since it runs again from its start when it is answered.

    The rows cannot show what the node does before it asks.
    """
    asking = [(step, task) for step in case.lineage for task in step.tasks if task.planned and task.questions]
    for step, task in asking[-1:]:
        waiting = step is case.head and task.state == "waiting"
        if (waiting or task.state == "finished") and "Middleware" not in task.name:
            at, node = case.innermost(step, task)
            verb = (
                "will run again from its start when it is answered"
                if waiting
                else "ran again from its start when it was answered"
            )
            yield Finding(
                "reruns-on-resume",
                "note",
                at,
                f"`{node}` {verb}. Any side effect before its interrupt() happens twice.",
                "Move effects behind the interrupt, or guard them with the ledger.",
                node,
            )


def finished_siblings(case: Case) -> Iterator[Finding]:
    """Finds finished tasks beside a failed or waiting one, whose results an edit would discard."""
    for task in case.head.tasks if case.status in ("failed", "interrupted") else ():
        if task.planned and task.state == "finished" and task.error is None and (outputs := case.outputs(task)):
            yield Finding(
                "finished-sibling",
                "note",
                case.head.header.ref,
                f"`{task.name}` has finished, but its result is only a pending write. An edit with update_state"
                " would discard it, or run the node again.",
                "A repair made here keeps it, and so does a plain resume.",
                task.name,
                [f"{key} = {case.shown(value, (key,))}" for key, value in outputs.items()],
            )


CHECKS = [stale_answers, shared_interrupts, reruns, finished_siblings]
