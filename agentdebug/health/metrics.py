"""Writes the figures in Prometheus's format. Labels come from the config and the graph, never from a thread."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from agentdebug.health.source_stats import AGES, FAILURE_OUTCOMES, Figures
from agentdebug.web.filters import visible

_AGED = {
    "stalled": ("stalled_threads", "Threads with a node due and no activity for 15 minutes"),
    "waiting": ("waiting_threads", "Threads that wait for an answer"),
    "unknown_operations": ("unknown_operations", "Operations whose outcome is unknown"),
    "held_calls": ("held_calls", "Calls that the ledger holds for a person"),
}
_HELP = {
    "threads": "Threads by status",
    **dict(_AGED.values()),
    **{f"{name}_oldest_seconds": f"{text}: the age of the oldest" for name, text in _AGED.values()},
    **{f"{name}_within": f"{text}: those no older than `age`" for name, text in _AGED.values()},
    "failed_threads": "Threads that are failed now, by node",
    "failure_outcomes": "What became of failed threads in the last 30 days, by node",
    "recoveries": "How repairs and resumes ended in the last 30 days, by node",
    "conflicts": "Threads with conflicting writes now; repairs and resumes that met another writer in 30 days",
    "source_up": "Whether the index's last read of the source succeeded",
    "read_errors_total": "Reads by the index that failed",
    "undecodable_threads": "Threads whose latest state holds a value that cannot be decoded",
    "index_lag_seconds": "Time since the index last caught up with the source",
    "index_backlog": "Threads that a pass of the index has yet to reach",
    "storage_bytes": "Room that the source's checkpoints take",
    "storage_growth_bytes_a_day": "Growth over the last week",
    "largest_thread_bytes": "The largest threads. The health page names them",
    "largest_channel_bytes": "The largest channels, over all threads",
    "workers": "Worker processes by state",
    "broker_up": "Whether every live worker reaches the broker",
    "queue_workers": "Workers that take runs from the queue",
    "queue_runs": "Runs that are queued or running, or that failed in the last day",
    "queue_longest_wait_seconds": "Age of the oldest queued run",
    "alerts": "Alerts in the outbox by state",
}


class _Scrape(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        for name, text in _HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(f"agentdebug_{name.removesuffix('_total')}", f"{text}.", kind)

    def add(self, name: str, value: float | None, /, **labels: str) -> None:
        if value is not None:
            shown = {label: visible(text) for label, text in labels.items()}
            self._families[name].add_sample(f"agentdebug_{name}", shown, float(value))

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def exposition(report: Figures) -> bytes:
    scrape = _Scrape()
    for source in report["sources"]:
        _add_threads(scrape, source)
        _add_upkeep(scrape, source)
    if "workers" in report:
        _add_workload(scrape, report)
    registry = CollectorRegistry()
    registry.register(scrape)
    return generate_latest(registry)


def _add_threads(scrape: _Scrape, figures: Figures) -> None:
    add = partial(scrape.add, source=figures["name"])
    for status, count in figures["threads"].items():
        add("threads", count, status=status)
    for key, (name, _) in _AGED.items():
        add(name, figures[key]["count"])
        add(f"{name}_oldest_seconds", figures[key]["oldest_seconds"])
        for age in AGES:
            add(f"{name}_within", figures[key]["within"][age], age=age)
    for row in figures["nodes"]:
        add("failed_threads", row["failed"], node=row["node"])
        for outcome in FAILURE_OUTCOMES:
            add("failure_outcomes", row[outcome], node=row["node"], outcome=outcome)
        for kind in ("repair", "resume"):
            for outcome, count in row[f"{kind}s"].items():
                add("recoveries", count, node=row["node"], kind=kind, outcome=outcome)
    for kind, count in figures["conflicts"].items():
        add("conflicts", count, kind=kind)


def _add_upkeep(scrape: _Scrape, figures: Figures) -> None:
    add = partial(scrape.add, source=figures["name"])
    errors, index, storage = figures["errors"], figures["index"], figures["storage"]
    add("source_up", not errors["source"] and index["lag_seconds"] is not None)
    for part in ("source", "ledger"):
        add("read_errors_total", errors[f"{part}_reads"], of=part)
    add("undecodable_threads", errors["undecodable_threads"])
    add("index_lag_seconds", index["lag_seconds"])
    add("index_backlog", index["unsearched"], work="search")
    add("index_backlog", index["unexamined"], work="examine")
    add("storage_bytes", storage["bytes"])
    add("storage_growth_bytes_a_day", storage["growth_bytes_a_day"])
    for rank, thread in enumerate(storage["largest_threads"], 1):
        add("largest_thread_bytes", thread["bytes"], rank=str(rank))
    channels: Counter[str] = Counter()
    for channel in storage["largest_channels"]:  # masking may have given two the same name
        channels[channel["channel"]] += channel["bytes"]
    for name, size in channels.items():
        add("largest_channel_bytes", size, channel=name)


def _add_workload(scrape: _Scrape, report: Figures) -> None:
    for state in ("serving", "draining", "lost"):
        scrape.add("workers", sum(worker["state"] == state for worker in report["workers"]), state=state)
    if reached := [worker["broker_up"] for worker in report["workers"] if worker["state"] != "lost"]:
        scrape.add("broker_up", all(reached))
    for queue in report["queues"]:
        scrape.add("queue_workers", queue["workers"], queue=queue["name"])
        scrape.add("queue_longest_wait_seconds", queue["longest_wait_seconds"], queue=queue["name"])
        for state in ("queued", "running", "failed"):
            scrape.add("queue_runs", queue[state], queue=queue["name"], state=state)
    for state in ("waiting", "delivered", "dropped"):
        scrape.add("alerts", report["alerts"][state], state=state)
