"""Adds up tokens and money. One thread is read from its source, and a whole source from the index."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.db.models import Sum

from agentdebug.core.errors import BadInput
from agentdebug.masking import mask_text
from checkpoints.doctor.case import Case
from checkpoints.history.subgraphs import node_path, task_ids
from checkpoints.history.usage import Usage, model_calls
from checkpoints.threads.index.heads import graph_name
from checkpoints.threads.models import SourceIndex, Spending
from checkpoints.threads.usage.prices import cost_of

UNKNOWN = "unknown"
_COLUMNS = {"thread": "thread__thread_id", "model": "model", "node": "node", "graph": "thread__graph", "day": "day"}
GROUPINGS = (*_COLUMNS, "step")


@dataclass(frozen=True)
class Total:
    """What some model calls used. `cached_tokens` are part of `input_tokens`."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    known_cost_usd: float = 0
    unpriced_calls: int = 0

    def __add__(self, other: "Total") -> "Total":
        return Total(*(getattr(self, name) + getattr(other, name) for name in FIGURES))

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost_usd(self) -> float | None:
        """Returns the cost, or None if any call has no price. A sum without those would pass them off as free."""
        return None if self.unpriced_calls or not self.calls else round(self.known_cost_usd, 9)

    @property
    def cost(self) -> str:
        """Returns the cost as a person reads it."""
        if self.unpriced_calls == self.calls:
            return "no price" if self.calls else ""
        return ("at least " if self.unpriced_calls else "") + dollars(self.known_cost_usd)

    @classmethod
    def from_json(cls, figures: dict[str, Any] | None) -> "Total":
        return cls(*(figures[name] for name in FIGURES)) if figures else cls()

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "known_cost_usd": round(self.known_cost_usd, 9), "cost_usd": self.cost_usd}


FIGURES = [field.name for field in fields(Total)]


class Spent(NamedTuple):
    """One model call, with the key that it has in each grouping."""

    thread: str
    model: str
    node: str
    graph: str
    day: str
    step: str
    total: Total


def dollars(amount: float) -> str:
    if 0 < amount < 0.0001:
        return "under $0.0001"
    return f"${amount:,.{2 if amount >= 1 or not amount else 4}f}"


def total_of(usage: Usage, when: datetime | None) -> Total:
    cost = cost_of(usage, when)
    return Total(1, usage.input_tokens, usage.output_tokens, usage.cached_tokens, cost or 0, int(cost is None))


def spent_in(case: Case) -> Iterator[Spent]:
    """Yields each model call of a thread, oldest first. The names in it are masked."""
    graph = mask_text(graph_name(case.head.header))
    for call in sorted(model_calls(case.all_transcripts), key=lambda call: call.step.id):
        model, node = (mask_text(name, is_name=True) for name in (call.usage.model, call.node))
        day = call.step.time.astimezone(UTC).date().isoformat() if call.step.time else ""
        header = call.step.header
        step = " > ".join([*map(mask_text, node_path(header.ref.ns)), str(header.step)])
        yield Spent(case.thread_id, model, node, graph, day, step, total_of(call.usage, call.step.time))


def by_checkpoint(case: Case, ns: str) -> dict[str, Total]:
    """Returns what each step of one namespace used, with the subgraphs that ran inside it."""
    track = next(track for track in case.tracks if track.ns == ns)
    made_by: dict[str, str] = {}
    for step in track.steps.values():
        after = (child.id for child in track.children.get(step.id, ()) if child.header.source == "loop")
        made_by |= dict.fromkeys((task.id for task in step.tasks), next(after, step.id))
    totals: dict[str, Total] = {}
    for call in model_calls(case.all_transcripts):
        ref = call.step.header.ref
        if at := ref.id if ref.ns == ns else next(filter(None, map(made_by.get, task_ids(ref.ns))), None):
            totals[at] = totals.get(at, Total()) + total_of(call.usage, call.step.time)
    return totals


def grouped(spent: Iterable[Spent], by: str) -> list[tuple[str, Total]]:
    """Returns the totals by one of `GROUPINGS`. Days and steps are in order, and otherwise the dearest comes first."""
    totals: dict[str, Total] = {}
    for item in spent:
        key = getattr(item, by) or ("" if by == "thread" else UNKNOWN)
        totals[key] = totals.get(key, Total()) + item.total
    if by in ("day", "step"):
        return sorted(totals.items(), key=lambda pair: pair[0] if by == "day" else "")
    return sorted(totals.items(), key=lambda pair: (-pair[1].known_cost_usd, -pair[1].tokens, pair[0]))


def of_source(index: SourceIndex, by: str, since: datetime | None, limit: int) -> list[tuple[str, Total]]:
    """Returns the totals of the indexed threads, from the day of `since` on. Of days, the latest are kept."""
    if by not in _COLUMNS:
        raise BadInput(f"A whole source is grouped by one of: {', '.join(_COLUMNS)}. To see steps, name a thread.")
    rows = Spending.objects.filter(index=index.pk, day__gte=since.astimezone(UTC).date().isoformat() if since else "")
    sums = rows.values_list(_COLUMNS[by]).annotate(*(Sum(name) for name in FIGURES))
    order = ["-day"] if by == "day" else ["-known_cost_usd__sum", "-input_tokens__sum", _COLUMNS[by]]
    found = [
        (key or ("" if by == "thread" else UNKNOWN), Total(*figures)) for key, *figures in sums.order_by(*order)[:limit]
    ]
    return found[::-1] if by == "day" else found


def rows_for(spent: Iterable[Spent]) -> list[tuple[Any, ...]]:
    """Returns a thread's day, model, node and figures, as the index keeps them."""
    totals: dict[tuple[str, str, str], Total] = {}
    for item in spent:
        key = item.day, item.model, item.node
        totals[key] = totals[key] + item.total if key in totals else item.total
    return [(*key, *astuple(total)) for key, total in totals.items()]


def as_json(totals: Iterable[tuple[str, Total]]) -> list[dict[str, Any]]:
    return [{"key": key, **total.as_json()} for key, total in totals]
