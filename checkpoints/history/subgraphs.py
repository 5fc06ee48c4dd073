"""Works out which subgraph's namespace belongs to which task."""

from collections.abc import Iterator

from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.rows import Header, Ref


def node_path(ns: str) -> list[str]:
    """Returns the nodes that a namespace is nested in, outermost first.

    For example, `a:id|1|b:id` gives a and b. It is the subgraph of node b, inside the second subgraph that node a
    called.
    """
    return [part.partition(":")[0] for part in ns.split("|") if part and not part.isdigit()]


def task_ids(ns: str) -> list[str]:
    """Returns the ids of the tasks that a namespace is nested in.

    A subgraph with a checkpointer of its own has none, because it spans runs.
    """
    return [part.rpartition(":")[2] for part in ns.split("|") if ":" in part]


def enclosing(header: Header) -> list[Ref]:
    """Returns the checkpoints that a subgraph's checkpoint was reached through, outermost first."""
    parents = header.metadata.get("parents")
    items = parents.items() if type(parents) is dict else ()
    refs = [Ref(header.ref.thread_id, ns, id_) for ns, id_ in items if type(id_) is str and ns != header.ref.ns]
    return sorted(refs, key=lambda ref: len(ref.ns))


class Subgraphs:
    """The subgraph namespaces of one thread."""

    def __init__(self, reader: Reader, thread_id: str, sizes: dict[str, int] | None = None) -> None:
        """Reads the number of checkpoints in each namespace, unless `sizes` has them already."""
        self._reader, self._thread_id = reader, thread_id
        self.sizes = reader.rows.subgraphs(thread_id) if sizes is None else sizes
        self._by_task: dict[str, list[str]] = {}
        for ns in sorted(self.sizes):
            last = next((part for part in reversed(ns.split("|")) if not part.isdigit()), "")
            self._by_task.setdefault(last.rpartition(":")[2] if ":" in last else ns, []).append(ns)

    def of(self, step: Step, task: Task) -> list[str]:
        """Returns the namespaces of the subgraphs that a task ran."""
        lasting = "|".join([*node_path(step.header.ref.ns), task.name])
        return self._by_task.get(task.id) or self._by_task.get(lasting, [])

    @property
    def lasting(self) -> list[str]:
        """Returns the namespaces of the subgraphs that have a checkpointer of their own."""
        return [ns for ns in self.sizes if not task_ids(ns)]

    def live(self, step: Step) -> list[Step]:
        """Returns the heads of the subgraphs that this step's unfinished tasks are inside, at any depth."""
        found = []
        for task in step.tasks:
            for ns in (*self.of(step, task), *self._under_calls(step, task)) if task.state != "finished" else ():
                if len(ns) > len(step.header.ref.ns):
                    inner = self._reader.head(self._thread_id, ns)
                    found += [inner, *self.live(inner)]
        return found

    def _under_calls(self, step: Step, task: Task) -> Iterator[str]:
        """Yields the subgraphs that were called by those of a task's `@task` calls which were cut off without a row."""
        for ns in sorted(ns for ns in self.sizes if task.id in ns):
            ids = task_ids(ns)
            *callers, last = ids[ids.index(task.id) :] if task.id in ids else [""]
            has_rows = any(other.id in (*callers[1:], last) for other in step.tasks)
            if callers and not has_rows and not any(caller in self._by_task for caller in callers):
                yield ns

    def innermost(self, step: Step, task: Task) -> tuple[Step, Task]:
        """Returns the step and the task in which a task's error or question arose.

        LangGraph repeats either on the calling task at each level.
        """
        for ns in reversed(self.of(step, task)):
            inner = self._reader.head(self._thread_id, ns)
            deciding = inner.verdict()[1]
            if deciding and len(ns) > len(step.header.ref.ns) and task.state in (deciding.state, "due"):
                return self.innermost(inner, deciding)
        return step, task
