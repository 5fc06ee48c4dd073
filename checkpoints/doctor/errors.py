"""Checks the errors that a thread's tasks stored."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.due_tasks import SENDS, TRIGGER_PREFIXES
from checkpoints.history.steps import Task
from checkpoints.history.values import form_of, walk


def failed_tasks(case: Case) -> Iterator[Finding]:
    """Finds the head's tasks that raised, apart from those that were only cancelled because another did."""
    failed = [task for task in case.head.tasks if task.planned and task.state == "failed"]
    # When one task fails, an async graph cancels its siblings.
    causes = [task for task in failed if not task.error_text.startswith("CancelledError")] or failed
    for task in {(task.name, task.error_text): task for task in causes}.values():
        at, node = case.innermost(case.head, task)
        advice = "Fork this step to see the traceback and try a fix. Then repair the state or the code, and resume."
        yield Finding("failed", "problem", at, f"`{node}` raised {case.said(task.error_text)}", advice, node)


def did_not_route(task: Task) -> bool:
    """Returns whether a task has both an output and an error, and scheduled nothing after itself."""
    routes = any(write.channel.startswith((*TRIGGER_PREFIXES, SENDS)) for write in task.output)
    return task.error is not None and task.state == "finished" and not routes


def routers(case: Case) -> Iterator[Finding]:
    """Finds routers that raised. A router runs after its node, so its error is stored beside the node's output."""
    for step in case.lineage[-2:] if case.head.header.source == "loop" else [case.head]:
        for task in filter(did_not_route, step.tasks):
            at_head = step is case.head
            # Otherwise it may be a last node that failed once and then succeeded.
            if not case.reader.rows.erred_last(step.header.ref, task.id) and not (at_head and len(step.tasks) == 1):
                continue
            sequel = "A plain resume would skip" if at_head else "The thread was then resumed, which skipped"
            yield Finding(
                "router-raised",
                "problem",
                step.header.ref,
                f"`{task.name}` finished, but the router after it raised {case.said(task.error_text)}."
                f" {sequel} the routing and whatever came next.",
                f"Repair the thread as the node `{task.name}`, which runs the router again. Then resume.",
                task.name,
                [f"{key} = {case.shown(value, (key,))}" for key, value in case.outputs(task).items()],
            )


def classes_loaded_as_dicts(case: Case) -> Iterator[Finding]:
    """Finds a stored object that a node got as a plain dict, as when its class has moved."""
    if not any("'dict' object has no attribute" in task.error_text for task in case.head.tasks):
        return
    attributes = " ".join(task.error_text for task in case.head.tasks)
    for key, value in case.state.channels.items():
        for item in walk(value):
            if form_of(item) == "$object" and any(f"'{field}'" in attributes for field in item["fields"] or ()):
                name = f"{item['module']}.{item['$object']}"
                yield Finding(
                    "class-loaded-as-dict",
                    "problem",
                    case.where_written(item["$object"]),
                    f"`{key}` is stored as `{name}`, but the node got a plain dict. The class has probably moved.",
                    "Restore the class under its old name, or repair the value to the new class.",
                    evidence=[f"{key} = {case.shown(value, (key,))}"],
                    facts={"class": (item["module"], item["$object"])},
                )
                break


CHECKS = [failed_tasks, routers, classes_loaded_as_dicts]
