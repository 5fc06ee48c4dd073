"""Prepares the figures for the health page's template."""

import time
from collections.abc import Iterator
from typing import Any

from agentdebug.health import charts, source_stats
from agentdebug.health.source_stats import Figures
from agentdebug.health.surveys import SAMPLE_SECONDS
from agentdebug.web.filters import number, span
from agentdebug.web.shortcuts import link

PERIODS = {1: "24 hours", 7: "7 days", 30: "30 days", 90: "90 days"}
_LATE_SECONDS = 60


def in_bytes(count: float) -> str:
    unit = next((n for n in range(4) if abs(count) < 999.5 * 1000**n), 4)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def of_source(source: Figures, days: int) -> dict[str, Any]:
    name, storage, lag = source["name"], source["storage"], source["index"]["lag_seconds"]
    now = {"at": time.time(), "threads": source["threads"], "bytes": storage["bytes"]}
    samples = [*source_stats.history(name, days), now] if lag is not None else []
    gap = 3 * (SAMPLE_SECONDS if days == 1 else 3600)
    unfinished = [
        charts.Series(status, [(sample["at"], sample["threads"].get(status, 0)) for sample in samples])
        for status in source_stats.STATUSES[:-1]
    ]
    stored = charts.Series("stored", [(s["at"], s["bytes"]) for s in samples if s["bytes"] is not None])
    growth = storage["growth_bytes_a_day"]
    return {
        "source": source,
        "lag": "not built" if lag is None else span(lag),
        "statuses": charts.bars(list(source["threads"].items())),
        "threads_chart": charts.over_time(unfinished, gap, number),
        "storage_chart": charts.over_time([stored], gap, in_bytes),
        "growth": "" if growth is None else f"{'−' if growth < 0 else '+'}{in_bytes(abs(growth))}",
        "ages": list(_ages(source)),
        "nodes": list(_nodes(source)),
        "largest": list(_largest(source)),
    }


def _ages(source: Figures) -> Iterator[dict[str, Any]]:
    for key, title, tone, url in (
        ("stalled", "Stalled", "info", link("threads", source["name"], status="pending", until="15m")),
        ("waiting", "Waiting for an answer", "warn", link("threads", source["name"], status="interrupted")),
        ("unknown_operations", "Unknown operations", "bad", link("ledger", source["name"], state="unsettled")),
    ):
        ages = source[key]
        shown = {"count": ages["count"], "oldest": span(ages["oldest_seconds"]), "bars": charts.age_bars(ages)}
        yield {"title": title, "tone": tone, "url": url, **shown}


def _nodes(source: Figures) -> Iterator[tuple[Figures, charts.Bar, str]]:
    rows = source["nodes"]
    for row, bar in zip(rows, charts.bars([(row["node"], row["failed"]) for row in rows]), strict=True):
        named = row["node"] not in ("", source_stats.OTHER_NODES)
        yield row, bar, link("threads", source["name"], status="failed", node=row["node"]) if named else ""


def _largest(source: Figures) -> Iterator[tuple[str, list[tuple[charts.Bar, str, str]]]]:
    storage = source["storage"]
    threads = charts.bars([(thread["thread_id"], thread["bytes"]) for thread in storage["largest_threads"]])
    channels = charts.bars([(channel["channel"], channel["bytes"]) for channel in storage["largest_channels"]])
    yield (
        "Largest threads",
        [(bar, link("thread", source["name"], id=bar.label), in_bytes(bar.value)) for bar in threads],
    )
    yield "Largest channels", [(bar, "", in_bytes(bar.value)) for bar in channels]


def of_workload(workload: Figures) -> dict[str, Any]:
    queues = [(queue, span(queue["longest_wait_seconds"]) if queue["queued"] else "–") for queue in workload["queues"]]
    return {"workload": workload, "queues": queues}


def warnings(source: Figures | None, workload: Figures | None) -> Iterator[tuple[str, str]]:
    """Yields a title and an explanation for each problem that needs a person."""
    if source:
        errors, lag = source["errors"], source["index"]["lag_seconds"] or 0
        if errors["source"]:
            yield "The source cannot be read", errors["source"]
        elif lag > _LATE_SECONDS:
            yield "The index is behind", f"It last caught up {span(lag)} ago, so these figures may be old."
        if errors["ledger"]:
            yield "The ledger cannot be read", errors["ledger"]
        if source["storage"]["error"]:
            yield "Storage could not be measured", source["storage"]["error"]
    if workload:
        for queue in workload["queues"]:
            if not queue["workers"] and (queue["queued"] or queue["name"] == "index"):
                advice = f"Its work is kept until one starts: `agentdebug worker --queues {queue['name']}`"
                yield f"No worker serves the {queue['name']} queue", advice
        if any(not worker["broker_up"] and worker["state"] != "lost" for worker in workload["workers"]):
            yield "Redis does not answer", "Workers still find their work in the database, a moment later."
        if workload["alerts"]["error"]:
            yield "Alerts are not getting through", f"{workload['alerts']['error']} They will be sent again."
