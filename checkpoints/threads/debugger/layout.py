"""Chooses the part of a timeline to show, and folds what repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from django.utils.safestring import SafeString

from agentdebug.masking import mask
from agentdebug.web.filters import visible
from checkpoints.doctor.case import WRITE_BYTES
from checkpoints.history import lineage
from checkpoints.history.queries.search import search
from checkpoints.history.reader import Page, Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Extent, Ref
from checkpoints.history.subgraphs import enclosing
from checkpoints.threads.debugger.timeline import Row, Timeline
from checkpoints.threads.debugger.view import View

PAGE = 50
_MAX_SCANNED = 2_000
_MIN_TURNS = 4
_CURRENT = ' aria-current="step"'


@dataclass
class TimelinePage:
    """The part of a timeline that one page shows."""

    rows: list[Row]
    older: str | None = None
    newer: str | None = None
    note: str = ""
    steps: Page = field(default_factory=lambda: Page([], {}, None))


def stretch(
    reader: Reader, timeline: Timeline, view: View, extent: Extent, selected: Ref | None, latest: Sequence[Step] = ()
) -> TimelinePage:
    """Chooses the rows to show. `latest` holds the newest steps, if they have been read already."""
    if view.q:
        return _found(reader, timeline, view)
    start = view.start or None
    near_the_top = selected and not extent.skewed and any(step.id == selected.id for step in latest[: PAGE // 2 + 1])
    if selected and selected.ns == view.ns and not (start or view.filter or near_the_top):
        start = reader.newer(selected, PAGE // 2, skewed=extent.skewed)
    result = TimelinePage([])
    if start and start != (top := reader.ordered(view.id, view.ns, None, 1, skewed=extent.skewed)[0].ref.id):
        result.newer = reader.newer(Ref(view.id, view.ns, start), PAGE, skewed=extent.skewed) or top
    scanned = 0
    while True:
        page = _page(reader, view, extent, start, 5 * PAGE if view.filter else PAGE, () if start else latest)
        rows = timeline.rows(page, _continued(reader, page, extent))
        _mark_abandoned(reader, rows, page, extent)
        result.rows[:0] = [row for row in rows if not view.filter or view.filter in row.kinds]
        result.steps = result.steps if scanned else page
        start, scanned = page.older, scanned + len(page.steps)
        if not view.filter or not start or len(result.rows) >= PAGE or scanned >= _MAX_SCANNED:
            break
    result.older = start
    if view.filter and not result.rows:
        result.note = f"No such step among {'these' if start else 'its'} {scanned:,} checkpoints."
    return result


def _page(reader: Reader, view: View, extent: Extent, start: str | None, limit: int, known: Sequence[Step]) -> Page:
    shown, ids = list(known[:limit]), {step.id for step in known}
    if (len(known) > limit or len(known) == extent.checkpoints) and {s.header.parent_id for s in shown} <= {*ids, None}:
        older = known[limit].id if len(known) > limit else None
        return Page(shown, {step.id: step for step in known[limit:]}, older)
    return reader.page(view.id, view.ns, start=start, limit=limit, skewed=extent.skewed, max_bytes=WRITE_BYTES)


def _continued(reader: Reader, page: Page, extent: Extent) -> set[str]:
    """Returns the ids of the checkpoints that the steps just above this page continue from."""
    if not page.steps or (page.steps[0].id == extent.head_id and not extent.skewed):
        return set()
    top = page.steps[0].header.ref
    above = reader.rows.headers([top._replace(id=id_) for id_ in reader.rows.ids_after(top, 5)])
    return {header.parent_id or "" for header in above if header.source == "loop"}


def _mark_abandoned(reader: Reader, rows: list[Row], page: Page, extent: Extent) -> None:
    """Marks the rows that are off the way to the head. Only a page that branches pays for reading the whole tree."""
    links = [(step.header.parent_id, older.id) for step, older in zip(page.steps, page.steps[1:], strict=False)]
    if extent.skewed or any(parent != older for parent, older in links):
        current = set(_way_to_the_tip(reader, page.steps[0].header.ref._replace(id=extent.head_id)))
        oldest = min(current)  # what lies before a gap in the history is no branch
        for row in rows:
            row.abandoned = row.step.id not in current and (row.step.id > oldest or extent.skewed)
    replayed = {step.header.parent_id for step in page.steps if step.header.source == "fork"}
    all_of_it = bool(page.steps) and _is_abandoned_run(reader, page.steps[0].header.ref._replace(id=extent.head_id))
    for row in rows:
        row.abandoned |= all_of_it or (row.due and row.step.id in replayed)


def _way_to_the_tip(reader: Reader, head: Ref) -> list[str]:
    """Returns the ids from the tip back. Where clocks disagreed, the tip descends from LangGraph's head."""
    links = reader.rows.links(head.thread_id, head.ns)
    return lineage.ancestry(links, [head.id, *lineage.descent(links, head.id)][-1])


def _is_abandoned_run(reader: Reader, head: Ref) -> bool:
    """Tells whether the thread went on without this run of a subgraph: on another branch, or with a replay."""
    callers = enclosing(reader.header(head)) if head.ns else []
    if not callers or callers[0].ns or not reader.rows.headers(callers[:1]):
        return False
    caller = callers[0]
    way = _way_to_the_tip(reader, caller._replace(id=reader.extent(head.thread_id).head_id))
    if caller.id not in way:
        return caller.id > min(way)
    return caller.id != way[0] and reader.header(caller._replace(id=way[way.index(caller.id) - 1])).source == "fork"


def _found(reader: Reader, timeline: Timeline, view: View) -> TimelinePage:
    hits, more = search(reader, view.id, view.q, mask, PAGE)
    rows = []
    for hit in reversed(hits):
        row = timeline.made(hit.step, hit.parent) if hit.parent else Row(hit.step, ", ".join(hit.step.next), due=True)
        row.summary, row.subgraphs = visible(hit.excerpt), []
        rows.append(row)
    note = f"These are the latest {len(rows)} steps that wrote it." if more else ""
    return TimelinePage(rows, note=note if rows else "No step wrote that text. Secrets are not searched.")


def blocks(rows: list[Row], view: View, selected: Row | None) -> list[dict[str, Any]]:
    """Splits the rows into plain blocks and folded loops."""
    longest = max((row.seconds or 0 for row in rows if not row.tone), default=0) or 1
    links = view.only("start", "filter", "q")

    def shown(row: Row) -> dict[str, Any]:
        ref = row.step.header.ref
        return {
            "link": _link(row, links.url(ns=ref.ns, at=ref.id, due=row.due and 1), row is selected, longest),
            "current": row is selected,
            "after_gap": row.after_gap,
            "subgraphs": [(view.only().url(ns=ns), label) for ns, label in row.subgraphs],
        }

    found: list[dict[str, Any]] = []
    position = plain_from = 0
    while position < len(rows) and not view.filter and not view.q:
        period, turns = _loop_at(rows, position)
        if turns < _MIN_TURNS:
            position += 1
            continue
        first, last = position + period, position + period * (turns - 1)
        names = " → ".join(row.title for row in rows[position:first])
        hidden = [shown(row) for row in rows[first:last]]
        found.append({"rows": [shown(row) for row in rows[plain_from:first]]})
        found.append(
            {"rows": hidden, "fold": f"{turns - 2} more turns of {names}", "open": any(r["current"] for r in hidden)}
        )
        plain_from, position = last, last + period
    return [*found, {"rows": [shown(row) for row in rows[plain_from:]]}]


def _link(row: Row, url: str, current: bool, longest: float) -> SafeString:
    """Returns one row as HTML. A template would spend a tenth of the page's time on these rows."""
    classes = " ".join([row.tone, "due" * row.due, "abandoned" * row.abandoned, "erred" * ("errors" in row.kinds)])
    tags = "".join(
        f'<span class="tag {tone}">{escape(text)}</span>'
        for tone, text in row.tags + [("", "abandoned branch")] * row.abandoned
    )
    cost = f"{row.duration}\n{row.used.tokens:,} tok".strip() if row.used.calls else row.duration
    return SafeString(
        f'<a class="step {classes}" href="{escape(url)}" hx-boost="true"{_CURRENT * current}>'
        f'<span class="number">{row.number}</span><i class="dot"></i><span class="what">'
        f'<span><b>{escape(row.title)}</b>{tags}</span><span class="summary">{escape(row.summary)}</span></span>'
        f'<span class="cost">{cost}<i class="w{min(8, round(8 * (row.seconds or 0) / longest))}"></i></span></a>'
    )


def _loop_at(rows: list[Row], position: int) -> tuple[int, int]:
    """Returns the length and the number of turns of the loop that starts here. New input ends a loop."""
    for period in (1, 2, 3, 4):
        length = 0
        for row in rows[position:]:
            notable = row.tags or row.tone or row.after_gap or row.title == "input"
            if notable or row.title != rows[position + length % period].title:
                break
            length += 1
        if length // period >= _MIN_TURNS:
            return period, length // period
    return 1, 0
